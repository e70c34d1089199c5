"""Graphs for inference that are traced with their writes left as they are.

AOTAutograd spells a write to part of an input as a new value of all of it, copied back at the end.
That costs the whole tensor as soon as the value leaves a group.
"""

import re

import torch
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node, map_arg

from torch_glow._fx import nodes
from torch_glow._fx.direct import views_of_inputs

_PARTIAL = re.compile("scatter|index_|put")


def copies_an_input(graph: Graph, metadata: ViewAndMutationMeta) -> bool:
    """Whether this plain, functional graph makes a whole value where eager would not."""
    views = views_of_inputs(graph, metadata)
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return any(nodes.memory_of(view) != nodes.memory_of(base) for view, base in views) or any(
        _keeps_old_elements(copy.args[1]) for copy in copies
    )


def _keeps_old_elements(value: Node) -> bool:
    while nodes.is_item(value) or nodes.is_view(value):
        value = value.all_input_nodes[0]
    # A custom operator that writes is wrapped in one that copies its operand first.
    return isinstance(value.target, HigherOrderOperator) or bool(_PARTIAL.search(str(value.target)))


def writes_with_changing_float(dynamos: Graph) -> bool:
    """Only a functional graph keeps such a number out, so Dynamo would trace for each value."""
    for node in dynamos.nodes:
        result = node.meta.get("example_value")
        operands = [x.meta.get("example_value") for x in node.all_input_nodes]
        is_in_place = (result is None and node.op != "output") or any(result is x for x in operands)
        if is_in_place and any(isinstance(x, torch.SymFloat) for x in operands):
            return True
    return False


def make_views_late(graph: Graph) -> None:
    """Has each operator in a group make its own views of written memory.

    A group that writes cannot take a tensor and a view of it as two inputs.
    """
    operators = [node.target for node in graph.nodes if isinstance(node.target, OpOverload)]
    # A view that is made again after one of these would be another view.
    if any(torch.Tag.inplace_view in operator.tags for operator in operators):
        return
    written = set()
    for node in filter(nodes.writes, graph.nodes):
        target = node.args[0]
        if isinstance(target, Node):
            written.add(nodes.base_of(target))
            if _returns_first_operand(node):
                node.replace_all_uses_with(target)

    def fresh(node: Node) -> Node:
        if not nodes.is_view(node) or nodes.base_of(node) not in written:
            return node
        twin = graph.node_copy(node, fresh)
        twin.meta[nodes.LATE] = True
        return twin

    for node in list(graph.nodes):
        if not nodes.is_view(node) and not nodes.why_unsupported(node):
            with graph.inserting_before(node):
                node.args, node.kwargs = map_arg((node.args, node.kwargs), fresh)
    for node in reversed(graph.nodes):
        if nodes.is_view(node) and not node.users:
            graph.erase_node(node)


def _returns_first_operand(write: Node) -> bool:
    schema = write.target._schema  # type: ignore[union-attr]
    return len(schema.returns) == 1 and schema.returns[0].is_write and schema.arguments[0].is_write
