"""Prepares an exported graph for the partitioner. Its operators stay at their high level."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from torch_glow._fx import nodes
from torch_glow._fx.decompose import decompositions
from torch_glow._held import storages_of

aten = torch.ops.aten
_Autocast = dict[str, torch.dtype]  # By device type, where it is on.
_KEPT_META = ("val", "stack_trace")
_GIVE_NEW_TENSORS = ("cond", "while_loop", "map_impl", "scan", "associative_scan")


def simplified(module: GraphModule) -> GraphModule:
    """A copy with flat inputs and outputs, no region and no check of the inputs."""
    return _Copier().whole(module, {})


class _Copier:
    def __init__(self) -> None:
        self._graph = Graph()
        self._attributes: dict[str, Any] = {}

    def whole(self, module: GraphModule, autocast: _Autocast) -> GraphModule:
        inputs = [
            self._add(node, "placeholder", node.name, (), {}, None)
            for node in module.graph.find_nodes(op="placeholder")
        ]
        self._graph.output(self._inline(module, inputs, autocast))
        return GraphModule(self._attributes, self._graph)

    def _inline(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        autocast: _Autocast,
        whole: Node | None = None,
    ) -> Any:
        """Returns the module's results. It may be the parts of `whole`."""
        twins: dict[Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                twins[node] = self._attribute(node, module, autocast)
            elif node.op == "call_function":
                twins[node] = self._call(node, twins, autocast, whole)
        return map_arg(module.graph.output_node().args[0], twins.__getitem__)

    def _attribute(self, node: Node, module: GraphModule, autocast: _Autocast) -> Any:
        name, value = str(node.target), operator.attrgetter(str(node.target))(module)
        if isinstance(value, GraphModule):
            if all(_name_of(user).startswith("wrap_with_") for user in node.users):
                return value
            name, value = f"body_{len(self._attributes)}", _Copier().whole(value, autocast)
        elif self._attributes.get(name, value) is not value:
            name = f"constant_{len(self._attributes)}"
        self._attributes[name] = value
        return self._add(node, "get_attr", name, (), {}, None)

    def _call(
        self, node: Node, twins: dict[Node, Any], autocast: _Autocast, whole: Node | None
    ) -> Any:
        args, kwargs = cast(Any, map_arg((node.args, node.kwargs), twins.__getitem__))
        if _name_of(node) == "wrap_with_set_grad_enabled":
            return self._inline(args[1], args[2:], autocast)
        if _name_of(node) == "wrap_with_autocast":
            device, dtype, is_on = args[:3]
            inner = {kind: each for kind, each in autocast.items() if kind != device}
            if is_on:
                inner[device] = dtype or autocast.get(device) or torch.get_autocast_dtype(device)
            return self._inline(args[4], args[5:], inner)
        if nodes.is_item(node) and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        # The inputs' dtypes and devices are checked, and the rest follow from them.
        if node.target is aten._assert_tensor_metadata.default:
            return None
        if node.target is aten.detach_.default:
            return args[0]
        if whole is None and _needs_parts(node, autocast):
            operands = [twins[x] for x in node.all_input_nodes]
            return self._inline(_parts_of(node, autocast), operands, {}, node)
        return self._add(node, "call_function", node.target, args, kwargs, whole)

    def _add(
        self, node: Node, op: str, target: Any, args: Any, kwargs: Any, whole: Node | None
    ) -> Node:
        twin = self._graph.create_node(op, target, args, kwargs)
        twin.meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        if whole is not None:
            twin.meta["stack_trace"] = whole.meta.get("stack_trace")
        twin.meta[nodes.MODULE] = nodes.module_of(whole or node)
        if isinstance(target, OpOverload):
            twin.meta[nodes.ORIGIN] = _origin_of(whole or node)
        return twin


def _name_of(node: Node) -> str:
    return node.target.__name__ if isinstance(node.target, HigherOrderOperator) else ""


def _origin_of(node: Node) -> str:
    """The operator that the model called, which `run_decompositions` may have taken apart."""
    name, sources = str(node.target), node.meta.get("from_node")
    while sources:
        if sources[0].target.count(".") == 2 and not sources[0].target.startswith("<"):
            name = sources[0].target
        sources = sources[0].from_node
    return "::".join(name.split(".")[:2])


def _needs_parts(node: Node, autocast: _Autocast) -> bool:
    if not isinstance(node.target, OpOverload) or not nodes.tensors_in(node):
        return False
    if any(result.alias_info for result in node.target._schema.returns):
        return False
    if torch.Tag.dynamic_output_shape in node.target.tags:
        return False
    return bool(autocast) or (node.target in decompositions() and not nodes.is_random(node))


def _parts_of(node: Node, autocast: _Autocast) -> GraphModule:
    """What the operator does, with autocast's casts spelt out."""
    operands = node.all_input_nodes
    values = list(map(nodes.value_of, operands))

    def call(*given: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: given[operands.index(x)])
        with contextlib.ExitStack() as stack:
            for device, dtype in autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return node.target(*args, **kwargs)  # type: ignore[operator]

    mode = detect_fake_mode([*values, *nodes.tensors_in(node)])
    with mode or contextlib.nullcontext(), torch.no_grad(), torch._C._EnablePythonDispatcher():
        # The tracer knows a tensor by its identity, and two operands may share their example.
        distinct = [x.detach() if isinstance(x, Tensor) else x for x in values]
        return make_fx(call, decompositions())(*distinct)


def _all_nodes(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def refuse_training(module: GraphModule) -> None:
    for node in _all_nodes(module):
        if not isinstance(node.target, OpOverload):
            continue
        arguments = nodes.arguments_of(node)
        drops = nodes.is_random(node) and not {"train", "dropout_p"}.isdisjoint(arguments)
        learns = arguments.get("training") and arguments.get("running_mean") is not None
        if drops or learns:
            raise ValueError(
                f"A lowered module is for inference, but this program's {nodes.kind_of(node)} was "
                "exported in training mode. Call model.eval(), and export it again."
            )


def mark_weights(module: GraphModule, live: Iterable[Tensor]) -> None:
    """All are constants, but for the `live` and those that the graph may write or return."""
    held = {
        node: value
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(value := operator.attrgetter(node.target)(module), Tensor)
    }
    written, returned = (
        storages_of(held[node] for node in sources if node in held)
        for sources in written_and_returned(module)
    )
    exposed = storages_of(live) | returned
    for node, tensor in held.items():
        if tensor.layout == torch.strided and written.isdisjoint(storage := storages_of([tensor])):
            if exposed.isdisjoint(storage):
                node.meta[nodes.WEIGHT] = nodes.Weight.FROZEN
            else:
                node.meta |= {nodes.WEIGHT: nodes.Weight.LIVE, nodes.OWNER: True}


def written_and_returned(module: GraphModule) -> tuple[set[Node], set[Node]]:
    """The placeholders and attributes that the graph may write or return, perhaps as a view.

    It goes by the schemas, since the example values of a loaded program share no memory.
    """
    bodies_write = any(nodes.writes(n) for n in _all_nodes(module) if n.graph is not module.graph)
    viewed: dict[Node, set[Node]] = {}
    written: set[Node] = set()
    for node in module.graph.nodes:
        viewed[node] = {node} if node.op in ("placeholder", "get_attr") else set()
        for operand, is_written in _aliased_operands(node, bodies_write):
            if _name_of(node) not in _GIVE_NEW_TENSORS:
                viewed[node] |= viewed[operand]
            if is_written:
                written |= viewed[operand]
    return written, viewed[module.graph.output_node()]


def _aliased_operands(node: Node, bodies_write: bool) -> Iterator[tuple[Node, bool]]:
    if not isinstance(node.target, OpOverload):
        yield from ((x, bodies_write and bool(_name_of(node))) for x in node.all_input_nodes)
        return
    arguments = nodes.arguments_of(node)
    # Out of training, dropout gives back its operand. So does `type_as`, and no schema says so.
    may_return_it = "train" in arguments or node.target is aten.type_as.default
    for formal, given in zip(node.target._schema.arguments, arguments.values(), strict=True):
        if formal.alias_info or (may_return_it and given is node.args[0]):
            for x in given if isinstance(given, list | tuple) else [given]:
                if isinstance(x, Node):
                    yield x, bool(formal.alias_info and formal.alias_info.is_write)
