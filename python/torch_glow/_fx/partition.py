"""Divides a graph into groups and what PyTorch runs between them."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_glow import _native
from torch_glow._fx import nodes
from torch_glow._fx.draws import MASKS, blank
from torch_glow._fx.growing import growing_symbols, symbols_of


@dataclass
class Stage:
    """Nodes in their original order. They are one group, unless `lane` is None."""

    lane: Hashable
    nodes: list[Node] = field(default_factory=list)

    def takes(self, lane: Hashable) -> bool:
        return lane == self.lane and (lane is None or len(self.nodes) < _native.MOST_GROUP_NODES)


def why_left(node: Node, blocklist: Collection[str]) -> str:
    if node.target in MASKS:
        return "it draws random numbers"
    if blocklist and nodes.is_blocklisted(node, blocklist):
        return "it is blocklisted"
    return node.meta.get(nodes.DECLINED) or nodes.why_unsupported(node)


def partition(graph: Graph, blocklist: Collection[str]) -> tuple[list[Stage], dict[Node, str]]:
    """The stages, in which each node takes the first place that it can, and why some are left."""
    body = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    from_data = _from_data(graph)
    growing = growing_symbols(body, from_data)
    stages = [Stage(None)]
    place: dict[Node, int] = {}
    reasons: dict[Node, str] = {}
    last_write = last_effect = last_data = 0
    for node in body:
        first = max((place.get(operand, 0) for operand in node.all_input_nodes), default=0)
        if not (nodes.is_item(node) and node.args[0] in place):
            if reason := why_left(node, blocklist):
                reasons[node] = reason
            lane = None if reason else _lane_of(node, growing)
            has_effect = lane is None and _has_effect(node)
            if has_effect:
                first = max(first, last_effect)
            if _may_write(node) or nodes.LATE in node.meta:
                first = len(stages) - 1
            elif any(map(nodes.tensors_in, node.all_input_nodes)) and node.target not in MASKS:
                first = max(first, last_write)
            # Work on weights, factories and saved tensors stays near its use, where it need not be
            # written out. Checkpointing counts on that to save memory.
            if lane is not None and node not in from_data:
                first = max(first, last_data)
            while first < len(stages) and not stages[first].takes(lane):
                first += 1
            if lane is not None and nodes.writes(node) and _gets_aliases(first, node, place):
                first = len(stages)
            if first == len(stages):
                stages.append(Stage(lane))
            last_effect = first if has_effect else last_effect
            last_write = first if _may_write(node) else last_write
            last_data = first if node in from_data else last_data
        stages[first].nodes.append(node)
        place[node] = first
    return stages, reasons


def _may_write(node: Node) -> bool:
    return nodes.writes(node) or isinstance(node.target, torch._ops.HigherOrderOperator)


def _gets_aliases(stage: int, write: Node, place: dict[Node, int]) -> bool:
    """Whether the stage would take the written memory as two inputs, which no plan allows."""
    aliases, count = [nodes.base_of(write.all_input_nodes[0])], 0
    for alias in aliases:
        if place.get(alias, 0) < stage:
            count += any(user is write or place.get(user) == stage for user in alias.users)
            aliases += filter(nodes.is_view, alias.users)
    return count > 1


def _has_effect(node: Node) -> bool:
    """Whether it has to keep its place among the others that have."""
    if isinstance(node.target, OpOverload):
        return node.target.namespace != "aten" or nodes.is_random(node) or not node.users
    return _may_write(node) or (bool(nodes.tensors_in(node)) and node.target is not blank)


def _from_data(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        is_input = node.op == "placeholder" and not (
            nodes.is_weight(node) or nodes.SAVED in node.meta
        )
        is_fed = is_input or not found.isdisjoint(node.all_input_nodes)
        if is_fed and nodes.tensors_in(node):
            found.add(node)
    return found


def _lane_of(node: Node, growing: set[Any]) -> Hashable:
    device = next((tensor.device for tensor in nodes.tensors_around(node)), None)
    return device, bool(growing and growing & symbols_of(node))
