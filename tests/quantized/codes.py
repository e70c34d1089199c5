"""Makes quantized tensors, and compares what fused graphs and eager make of them."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_glow
from observing import compiled, kinds, traced

Q = torch.ops.quantized
KINDS = ["quint8", "qint8"]


def random_codes(*shape, scale=0.0473, zero_point=101, kind="quint8", count=256):
    """`zero_point` and the `count` codes in use are counted from the least code."""
    least, dtype = (0, torch.uint8) if kind == "quint8" else (-128, torch.int8)
    codes = torch.randint(least, least + count, shape, dtype=dtype)
    return torch._make_per_tensor_quantized_tensor(codes, scale, least + zero_point)


def parameters(tensor):
    if not tensor.is_quantized:
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return scales.tolist(), zero_points.tolist(), tensor.q_per_channel_axis()


def _layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def expect_same(actual, expected, ties=0.0, tolerance=1e-5):
    """At most the share `ties` of the codes may differ, and then by one."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (_layout(ours), parameters(ours)) == (_layout(theirs), parameters(theirs))
        if not ours.is_quantized:
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
            continue
        distance = (ours.int_repr().int() - theirs.int_repr().int()).abs()
        assert distance.max() <= 1
        assert distance.float().mean() <= ties


def fused_whole(script, *inputs):
    """The result, which one group has to compute."""
    with compiled():
        result = script(*inputs)
    graph = torch.jit.last_executed_optimized_graph()
    assert [kind for kind in kinds(graph) if kind != "prim::TupleConstruct"] == [
        "glow::FusionGroup"
    ]
    return result


def like_eager(function, *inputs, **closeness):
    with torch_glow.settings(fusion=False):
        script = traced(function, *inputs)
    expected = function(*inputs)
    for _ in range(2):
        expect_same(fused_whole(script, *inputs), expected, **closeness)
    return script


class Holding(nn.Module):
    """Calls `function` with a packed object, which a trace can only find in a module."""

    def __init__(self, function, packed):
        super().__init__()
        self.function, self.packed = function, packed

    def forward(self, *inputs):
        return self.function(self.packed, *inputs)
