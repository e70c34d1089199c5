"""A lowered program as a graph to save, with the checks of its calls in front."""

import dataclasses
import math  # noqa: F401  TorchScript looks it up here.
from collections.abc import Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.export._unlift import _get_input_guards_for_graph
from torch.fx import GraphModule, Node
from torch.utils._pytree import MappingKey
from torch.utils._sympy.printers import PythonPrinter

from torch_glow._example import TensorKind
from torch_glow._fx import nodes
from torch_glow._fx.exported.conditions import renamed
from torch_glow._fx.exported.script import Writer
from torch_glow._fx.exported.signature import NOT_COVERED, Promise, typical
from torch_glow._saving.methods import Draft, Variant
from torch_glow._saving.values import AnyInteger, SaveError, stand_ins
from torch_glow._settings import Settings

_BUILT_IN = {f"torch.sym_{name}": name for name in ("int", "float", "max", "min")}


def draft_of(
    module: GraphModule, promise: Promise, orders: dict[int, list[int]], settings: Settings
) -> Draft:
    """`orders` has the axes, outermost first, of the inputs that must lie so in memory."""
    writer = Writer()
    placeholders = module.graph.find_nodes(op="placeholder")
    leaves = [_example_of(nodes.value_of(node)) for node in placeholders]
    operands = [leaf for leaf in leaves if isinstance(leaf, Tensor | AnyInteger)]
    inputs = [writer.add_input(x) if isinstance(x, Tensor | AnyInteger) else x for x in leaves]
    _check(writer, promise, placeholders, inputs)
    for place, order in orders.items():
        inputs[place] = _in_order(writer, inputs[place], order)
    results = writer.inline(module, inputs)
    tensors, values = stand_ins(list(map(writer.value, results)))
    settings = dataclasses.replace(settings, blocklist=_blocklist_for(module, settings.blocklist))
    variant = Variant(writer.graph, settings, None, writer.state, {"no_autocast": True})
    arguments = promise.arguments.unflatten(leaves)
    return Draft(variant, arguments, operands, promise.results.unflatten(tensors), values)


def _example_of(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return AnyInteger(typical(value)) if isinstance(value, torch.SymInt) else value
    if value.layout != torch.strided:
        raise SaveError("it takes a sparse or a nested tensor")
    return TensorKind(tuple(map(typical, value.shape)), value.dtype, value.device).filled(0)


def _blocklist_for(module: GraphModule, blocklist: tuple[str, ...]) -> tuple[str, ...]:
    """TorchScript's nodes cannot say of which operator they are a part."""
    parts = [
        node.target._schema.name
        for body in module.modules()
        if isinstance(body, GraphModule)
        for node in body.graph.nodes
        if hasattr(node.target, "_schema") and nodes.is_blocklisted(node, blocklist)
    ]
    return tuple(dict.fromkeys([*blocklist, *parts]))


def _in_order(writer: Writer, tensor: Any, order: list[int]) -> Any:
    back = [order.index(axis) for axis in range(len(order))]
    axes = [writer.value(item, torch.ListType.ofInts()) for item in (order, back)]
    tensor = writer.graph.insert("aten::permute", [tensor, axes[0]])
    tensor = writer.graph.insert("aten::contiguous", [tensor])
    return writer.graph.insert("aten::permute", [tensor, axes[1]])


def _check(writer: Writer, promise: Promise, placeholders: list[Node], inputs: list[Any]) -> None:
    """The constant arguments need no test, since the native side compares them."""
    paths = promise.paths()
    varying = {path: x for path, x in zip(paths, inputs, strict=True) if isinstance(x, torch.Value)}
    names = {path: f"input{number}" for number, path in enumerate(varying)}
    formals = ", ".join(f"{names[path]}: {value.type()}" for path, value in varying.items())
    given = promise.conditions.tests if promise.conditions else []
    for test in dict.fromkeys([*_size_tests(promise, placeholders, paths), *given]):
        if (text := renamed(test, names)) == renamed(test, {}):
            continue
        source = f"def test({formals}) -> bool:\n return bool({renamed(text, _BUILT_IN)})\n"
        try:
            function = torch.jit.CompilationUnit(source, _frames_up=1).test
        except RuntimeError as error:
            raise SaveError(f"TorchScript cannot test that {test}") from error
        (holds,) = writer.graph.insertGraph(function.graph, list(varying.values()))
        writer.require(holds, f"{NOT_COVERED} It needs {test}")


def _size_tests(promise: Promise, placeholders: list[Node], paths: list[str]) -> Iterator[str]:
    """Static sizes, ranges, and sizes that follow from others."""
    keys: Any = [(MappingKey(place),) for place in range(len(paths))]
    names = {f"L[{place}]": path for place, path in enumerate(paths)}
    for test in _get_input_guards_for_graph(placeholders, promise.ranges, keys):
        yield renamed(test, names)
    sizes = {
        f"{path}.size()[{axis}]": size.node.expr
        for node, path in zip(placeholders, paths, strict=True)
        for axis, size in enumerate(getattr(nodes.value_of(node), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    known = {size: sympy.Symbol(text) for text, size in sizes.items() if size.is_Symbol}
    for text, size in sizes.items():
        if not size.is_Symbol and size.free_symbols <= known.keys():
            yield f"{text} == {PythonPrinter().doprint(size.xreplace(known))}"
