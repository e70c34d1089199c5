"""Where a graph calls back into a lowered module, a saved one calls that module's saved form."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.jit._recursive import wrap_cpp_module

from torch_glow import _native
from torch_glow._outcome import Arguments
from torch_glow._saving.methods import Method, Shape, by_name
from torch_glow._saving.values import SaveError, Values, insert, packed, plain

_C: Any = torch._C
_Reader = Callable[[Any, Any], Any]  # Gives a graph a module as a value.


class Savable(Protocol):
    def saved(self, shape: Shape) -> Method: ...


class CallSite:
    """What a graph's Python operator carries if it calls a lowered module."""

    runner: Savable

    def shape(self, result: Any) -> Any:
        """The form in which this site wants a Python model's result."""
        raise NotImplementedError

    def arguments_at(self, node: Any) -> tuple[Arguments, Values]:
        raise NotImplementedError

    def result_from(self, graph: Any, node: Any, returned: Any, is_shaped: bool) -> Any:
        """What the operator gave."""
        raise NotImplementedError


def assembled(methods: Mapping[str, Method]) -> Any:
    """A native ScriptModule. It shares the weights and the state of what the methods describe."""
    graphs = [variant.graph for method in methods.values() for variant in method.variants]
    for graph in graphs:
        _C._jit_pass_inline(graph)
    _replace_sites(graphs, _native.insert_module)
    return _native.assemble(dict(methods))


def has_sites(graph: Any) -> bool:
    return any(_sites_in(graph))


def without_callbacks(module: Any) -> Any:
    """The ScriptModule, or a twin of it whose lowered parts need no Python."""
    if not any(has_sites(graph) for _, graph in methods_in(module)):
        return module
    twin = wrap_cpp_module(_native.clone_types(module._c))  # type: ignore[no-untyped-call]
    # Instances of one class share its graphs.
    owners: dict[Any, list[Any]] = {}
    for part, graph in methods_in(twin):
        owners.setdefault(graph, []).append(part._c)
    names: dict[int, str] = {}

    def read(graph: Any, lowered: Any) -> Any:
        name = names.setdefault(id(lowered), f"_lowered{len(names)}")
        for owner in owners[graph]:
            owner._register_attribute(name, lowered._type(), lowered)
        node = insert(graph, "prim::GetAttr", [next(graph.inputs())], lowered._type())
        return node.s_("name", name).output()

    _replace_sites(owners, read)
    return twin


def methods_in(module: Any) -> Iterator[tuple[Any, Any]]:
    for part in module.modules():
        yield from ((part, part._c._get_method(name).graph) for name in part._c._method_names())


def _sites_in(graph: Any) -> Iterator[tuple[Any, CallSite]]:
    for node in graph.findAllNodes("prim::PythonOp"):
        function = getattr(node.pyobj(), "original_fn", None)
        for item in (getattr(function, "call_site", None), *node.scalar_args()):
            if isinstance(item, CallSite):
                yield node, item


def _replace_sites(graphs: Iterable[Any], read: _Reader) -> None:
    """All the calls of one lowered module go to one saved form, so that they share its state."""
    by_runner: dict[int, list[tuple[Any, Any, CallSite]]] = {}
    for graph in graphs:
        for node, site in _sites_in(graph):
            by_runner.setdefault(id(site.runner), []).append((graph, node, site))
    modules = []
    for sites in by_runner.values():
        methods = {f"call{n}": site.runner.saved(site.shape) for n, (*_, site) in enumerate(sites)}
        modules.append(assembled(methods))
        for (graph, node, site), (name, method) in zip(sites, methods.items(), strict=True):
            with graph.insert_point_guard(node):
                callee = read(graph, modules[-1]), modules[-1]._get_method(name)
                returned = insert_call(graph, *callee, method, *site.arguments_at(node))
                is_shaped = "pattern" in method.variants[0].conditions
                result = site.result_from(graph, node, returned, is_shaped)
                node.output().replaceAllUsesWith(_as_type(graph, result, node.output().type()))
            node.destroy()


def insert_call(
    graph: Any, module: Any, callee: Any, method: Method, arguments: Arguments, values: Values
) -> Any:
    named = by_name(method.signature, arguments)
    if unknown := named.keys() - {parameter.name for parameter in method.parameters}:
        raise SaveError(f"it has not been called with `{min(unknown)}` yet")
    operands = [module]
    for formal in callee.schema.arguments[1:]:
        value = packed(graph, plain(named.get(formal.name, formal.default_value)), values)
        operands.append(_as_type(graph, value, formal.type))
    call = insert(graph, "prim::CallMethod", operands, callee.schema.returns[0].type)
    return call.s_("name", callee.name).output()


def _as_type(graph: Any, value: Any, wanted: Any) -> Any:
    given = value.type()
    if given.isSubtypeOf(wanted) or given.annotation_str == wanted.annotation_str:
        return value
    if isinstance(given, _C.IntType) and _C.FloatType.get().isSubtypeOf(wanted):
        return graph.insert("aten::Float", [value])
    raise SaveError(
        f"the model around it needs {wanted.annotation_str} where its calls so far have had "
        f"{given.annotation_str}"
    )
