"""Turns a graph of ATen operators into a function that calls native groups."""

import collections
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from torch_glow import _native
from torch_glow._fx import nodes
from torch_glow._fx.draws import MASKS, free_draws
from torch_glow._fx.groups import Boxed, Part
from torch_glow._fx.partition import partition
from torch_glow._fx.sizes import Sizes, read_sizes_early

# These only call the graphs that they are given, so each of those can have groups of its own.
_CONTROL_FLOW = {"cond", "invoke_subgraph", "map_impl", "scan", "while_loop"}


class Program:
    """Takes a list of the graph's inputs, which it empties, and gives the graph's outputs.

    `overrides` are the settings that it keeps, by name. It reads the others on each call. The
    caller turns gradients off, and marks the weights in their nodes' `meta`.
    """

    def __init__(self, module: GraphModule, overrides: dict[str, Any]) -> None:
        self._graph = Graph()
        self._graph.output(self._graph.graph_copy(module.graph, {}))
        self._attributes = {
            node.target: operator.attrgetter(node.target)(module)
            for node in self._graph.find_nodes(op="get_attr")
        }
        self._overrides = overrides
        sizes = Sizes(self._graph)
        read_sizes_early(self._graph, sizes)
        free_draws(self._graph, sizes)
        self._functions: dict[tuple[str, ...], Boxed] = {}
        self._function_for(_native.blocklist())

    def __call__(self, inputs: list[Any]) -> Any:
        listed = _native.blocklist()
        return (self._functions.get(listed) or self._function_for(listed))(inputs)

    def module(self) -> GraphModule:
        """The groups and what is between them, under the current blocklist."""
        return self._function_for(_native.blocklist()).__self__  # type: ignore[attr-defined,no-any-return]

    def _function_for(self, listed: tuple[str, ...]) -> Boxed:
        if listed not in self._functions:
            blocklist = self._overrides.get("blocklist", listed)
            self._functions[listed] = _assemble(
                self._attributes, self._overrides, blocklist, self._graph, True
            )
        return self._functions[listed]


def has_groups(compiled: GraphModule) -> bool:
    """`compiled` is a program's `module()`."""
    return any(isinstance(x, _native.FxGroup) for x in vars(compiled).values()) or any(
        isinstance(child, _Body) for child in compiled.children()
    )


def entry_of(compiled: GraphModule, keeps_grad_mode: bool = False) -> Callable[..., Any]:
    """A native function of the inputs of a program's `module()`, which turns autocast off."""
    graph: Any = compiled.graph
    calls = [n for n in graph.nodes if n.op.startswith("call") and not nodes.is_item(n)]
    if len(calls) == 1 and calls[0].target == "run":
        group, *operands = calls[0].args
        inputs, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        places = {node: place for place, node in enumerate(inputs)}
        places |= {item: len(inputs) + item.args[1] for item in calls[0].users}
        if all(isinstance(x, Node) and x in places for x in (*operands, *results)):
            return _native.group_entry(
                getattr(compiled, group.target),
                len(inputs),
                [places[x] for x in operands],
                [places[x] for x in results],
                keeps_grad_mode,
            )
    return _native.boxed_entry(compiled.forward, keeps_grad_mode)


def _assemble(
    attributes: dict[str, Any],
    overrides: dict[str, Any],
    blocklist: Collection[str],
    source: Graph,
    with_groups: bool,
) -> Boxed:
    if not with_groups:
        return _function_of(source, attributes)
    assemble = functools.partial(_assemble, attributes, overrides, blocklist)
    stages, reasons = partition(source, blocklist)
    graph, held = Graph(), dict(attributes)
    twins = {node: graph.node_copy(node) for node in source.find_nodes(op="placeholder")}

    def hold(value: object) -> Node:
        held[name := f"glow_{len(held)}"] = value
        return graph.create_node("get_attr", name)

    def twin_of(node: Node) -> Node:
        if node not in twins:
            is_body = isinstance(attributes[str(node.target)], GraphModule) and all(
                getattr(user.target, "__name__", "") in _CONTROL_FLOW for user in node.users
            )
            twins[node] = (
                hold(_Body(attributes[str(node.target)], overrides))
                if is_body
                else graph.node_copy(node)
            )
        return twins[node]

    leftovers = [
        (
            str(node.meta.get(nodes.ORIGIN) or nodes.kind_of(node)),
            reason,
            nodes.source_of(node),
            nodes.module_of(node),
        )
        for node, reason in reasons.items()
        if nodes.is_tensor_operator(node) or node.target in MASKS
    ]
    if leftovers:
        graph.call_method("report", (hold(_native.FxLeftovers(leftovers)),))
    groups: dict[object, Node] = {}
    parts = [None if stage.lane is None else Part(stage.nodes, attributes) for stage in stages]
    likenesses = [part and part.likeness() for part in parts]
    uses = collections.Counter(likenesses)
    for stage, part, likeness in zip(stages, parts, likenesses, strict=True):
        if part is None:
            twins.update((node, graph.node_copy(node, twin_of)) for node in stage.nodes)
            continue
        if not part.is_needed():
            continue
        if likeness not in groups:
            groups[likeness] = hold(part.compile(overrides, assemble, uses[likeness]))
        results = graph.call_method("run", (groups[likeness], *map(twin_of, part.inputs)))
        for place, node in enumerate(part.outputs):
            twins[node] = graph.call_function(operator.getitem, (results, place))
    graph.node_copy(source.output_node(), twin_of)
    return _function_of(graph, held)


def _function_of(graph: Graph, attributes: dict[str, Any]) -> Boxed:
    graph.set_codegen(_BoxedCodeGen())
    return GraphModule(attributes, graph).forward


class _Body(torch.nn.Module):
    """A branch, or the body of a loop."""

    def __init__(self, module: GraphModule, overrides: dict[str, Any]) -> None:
        super().__init__()
        self._program = Program(module, overrides)

    def forward(self, *inputs: Any) -> Any:
        return self._program(list(inputs))
