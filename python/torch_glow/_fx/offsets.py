"""Finds the inputs whose place in their storage has become a constant of the graph.

`fill_diagonal_`, for one, is traced as an `as_strided` at the example's storage offset, and Dynamo
has no guard on that.
"""

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_glow._fx import nodes


def inputs_at_fixed_offsets(graph: Graph) -> set[Node]:
    found = set()
    for node in graph.nodes:
        is_operator = isinstance(node.target, OpOverload) and node.all_input_nodes
        offset = nodes.arguments_of(node).get("storage_offset") if is_operator else None
        if offset is None or (source := _offset_source(node)).op != "placeholder":
            continue
        is_symbol = any(
            isinstance(x.storage_offset(), torch.SymInt) for x in nodes.tensors_in(source)
        )
        if not (is_symbol and isinstance(offset, Node)):
            found.add(source)
    return found


def _offset_source(node: Node) -> Node:
    node = node.all_input_nodes[0]
    while nodes.is_view(node) or nodes.writes(node) or _stands_for_a_write(node):
        node = node.all_input_nodes[0]
    return node


def _stands_for_a_write(node: Node) -> bool:
    """In a functional graph, such an operator's result keeps its first operand's offset."""
    name = node.target._schema.name if isinstance(node.target, OpOverload) else ""
    return name == "aten::copy" or name.endswith("_scatter")
