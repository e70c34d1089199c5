"""Frees random draws from the tensors of which they only need the shape.

Every draw comes from PyTorch's generator, in the program's order, so the numbers are eager's.
Without their operands the draws can all run ahead of the groups, and do not cut them apart.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_glow import _native
from torch_glow._fx.nodes import ORIGIN, arguments_of, kind_of, value_of
from torch_glow._fx.sizes import Sizes

aten = torch.ops.aten
_BY_SHAPE = {
    aten.bernoulli.p,
    aten.cauchy.default,
    aten.exponential.default,
    aten.geometric.default,
    aten.log_normal.default,
    aten.normal_functional.default,
    aten.rand_like.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
    aten.randn_like.default,
    aten.uniform.default,
}


def blank(shape: list[int], strides: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def free_draws(graph: Graph, sizes: Sizes) -> None:
    for node in list(graph.nodes):
        if node.target is aten.native_dropout.default:
            _split_dropout(node, sizes)
        elif node.target is aten.bernoulli.p and _was_in_place(node):
            _draw_in_place(node, sizes)
        elif node.target in _BY_SHAPE and (like := _blank_like(node, sizes)):
            node.update_arg(0, like)


def _blank_like(draw: Node, sizes: Sizes, dtype: torch.dtype | None = None) -> Node | None:
    """A tensor with no values in it, for the first operand."""
    operand = draw.args[0]
    assert isinstance(operand, Node)
    model = torch.empty_like(value_of(operand), dtype=dtype)
    shape, strides = ([sizes.find(size) for size in each] for each in (model.shape, model.stride()))
    if None in shape or None in strides or statically_known_true(model.numel() == 0):
        return None
    with draw.graph.inserting_before(draw):
        like = draw.graph.call_function(blank, (shape, strides, model.dtype, model.device))
    like.meta["val"] = model
    return like


def _add(model: Node, op: Any, value: Any, *arguments: Any, **keywords: Any) -> Node:
    """A part of `model`."""
    with model.graph.inserting_before(model):
        added = model.graph.call_function(op, arguments, keywords)
    added.meta = model.meta | {"val": value, ORIGIN: kind_of(model)}
    return added


def _was_in_place(draw: Node) -> bool:
    return kind_of(draw) != "aten::bernoulli" and value_of(draw).device.type == "cpu"


def _draw_in_place(draw: Node, sizes: Sizes) -> None:
    """Eager draws in the order of its operand's memory, and the functional form in index order."""
    if (like := _blank_like(draw, sizes, torch.bool)) is None:
        return
    kept, result = _add(draw, _keep, value_of(like), like, draw.args[1]), value_of(draw)
    layout = torch.contiguous_format if is_contiguous_or_false(result) else None
    draw.replace_all_uses_with(
        _add(draw, aten._to_copy.default, result, kept, dtype=result.dtype, memory_format=layout)
    )
    draw.graph.erase_node(draw)


def _split_dropout(node: Node, sizes: Sizes) -> None:
    x, rate, is_training = arguments_of(node).values()
    if is_training is False or not isinstance(rate, float):
        return
    drops_all = rate == 1 and kind_of(node) == "aten::dropout"  # Eager then draws nothing.
    if not (drops_all or 0 < rate < 1):
        return
    result, mask = value_of(node)
    on_cpu = result.device.type == "cpu"
    like = _blank_like(node, sizes, torch.bool if on_cpu else None)
    if like is None:
        return
    add = functools.partial(_add, node)
    if drops_all:
        kept = add(aten.zeros_like.default, mask, x, dtype=torch.bool)
    elif on_cpu:
        kept = add(_keep, mask, like, 1 - rate)
    else:
        kept = add(_keep_fused, mask, like, rate)
    scaled = add(aten.mul.Tensor, result, x, kept)
    if not drops_all:
        scaled = add(aten.mul.Tensor, result, scaled, 1 / (1 - rate))
    for item in list(node.users):
        item.replace_all_uses_with(kept if item.args[1] else scaled)
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def _keep(mask: Tensor, share: float) -> Tensor:
    _native.draw_mask(mask, share)
    return mask


def _keep_fused(like: Tensor, rate: float) -> Tensor:
    """On a GPU, only the whole kernel draws as eager does."""
    return torch.native_dropout(like, rate, True)[1]


MASKS = (_keep, _keep_fused)
