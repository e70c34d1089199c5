"""Finds the sizes that grow from call to call while the rest of a model stays the same."""

from typing import Any

import torch
from torch.fx import Node

from torch_glow._fx import nodes


def symbols_of(node: Node) -> set[Any]:
    sizes = (size for tensor in nodes.tensors_around(node) for size in tensor.shape)
    return set().union(*map(_symbols_in, sizes))


def _symbols_in(size: int | torch.SymInt) -> set[Any]:
    return size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()


def growing_symbols(body: list[Node], from_data: set[Node]) -> set[Any]:
    """The sizes that never meet a weight, if the graph extends one as it would a key-value cache.

    Each new shape costs a group a new plan. The few nodes that depend on these sizes get small
    groups of their own, which equal layers share, so that the rest keeps its plans.
    """
    everywhere: set[Any] = set()
    at_weights: set[Any] = set()
    weights: set[Node] = set()
    extended: set[Any] = set()
    has_layers = False
    for node in body:
        symbols = symbols_of(node)
        everywhere |= symbols
        if node.target is torch.ops.aten.cat.default:
            extended |= _symbols_in(nodes.value_of(node).shape[nodes.arguments_of(node)["dim"]])
        if not any(
            operand in weights or nodes.is_weight(operand) for operand in node.all_input_nodes
        ):
            continue
        if node in from_data:
            at_weights |= symbols
            has_layers = True
        elif not symbols:
            weights.add(node)
    return everywhere - at_weights if has_layers and extended - at_weights else set()
