"""fp16 conversion: what is rounded, what is not, and clipping."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_glow


@torch.no_grad()
def converted(model, *inputs, clip=False):
    """The result through the pass, which is the same on a second call and made by the backend."""
    traced = torch_glow.jit.trace(model, inputs, check_trace=False)
    with torch_glow.settings(fusion=True, strict=True):
        torch_glow.enable_convert_to_fp16()
        if clip:
            torch_glow.enable_clip_fp16()
        runs = torch_glow.stats()["compiled_runs"]
        first, second = traced(*inputs), traced(*inputs)
        assert torch_glow.stats()["compiled_runs"] == runs + 2
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    return first


def rounded(x):
    return x.detach().half().float()


def distance(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.matmul, [(7, 133), (133, 19)]),
        (torch.bmm, [(3, 7, 33), (3, 33, 19)]),
        (lambda x, w: F.conv2d(x, w, padding=1), [(1, 32, 14, 14), (32, 32, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, groups=16), [(1, 16, 9, 9), (16, 1, 3, 3)]),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), [(1, 2, 9, 16)] * 3),
    ],
    ids=["matmul", "bmm", "conv", "depthwise", "attention"],
)
def test_operands_are_rounded_and_sums_are_not(function, shapes, backend):
    inputs = [torch.randn(shape) for shape in shapes]
    actual = converted(function, *inputs)
    assert actual.dtype == torch.float32
    assert distance(actual, function(*map(rounded, inputs))) < 1e-5
    assert distance(actual, function(*inputs)) > 1e-4


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(133, 19), (7, 133)), (lambda: nn.Conv2d(32, 32, 3), (1, 32, 16, 16))],
    ids=["linear", "conv"],
)
@pytest.mark.parametrize("way", ["pass", "lower"])
@torch.no_grad()
def test_weights_are_rounded_and_biases_are_not(make, shape, way, backend):
    layer, x = make().eval(), torch.randn(shape)
    if way == "pass":
        actual = converted(layer, x)
    else:
        actual = torch_glow.lower(layer, (x,), backend=backend, convert_to_fp16=True)(x)
    assert not torch.equal(layer.weight, rounded(layer.weight))
    layer.weight.copy_(rounded(layer.weight))
    assert distance(actual, layer(rounded(x))) < 1e-5


def test_tables_are_rounded(backend):
    table, rows = nn.Embedding(50, 19), torch.randint(50, (3, 7))
    assert torch.equal(converted(table, rows), rounded(table(rows)))


def test_a_sum_may_pass_the_largest_half(backend):
    x = torch.full((2, 133), 300.0)
    assert converted(lambda x: x @ x.t(), x).eq(133 * 300 * 300).all()


@pytest.mark.parametrize(("clip", "largest"), [(False, math.inf), (True, 65504)])
def test_clipping(clip, largest, backend):
    x = torch.tensor([[1e5], [-1e5], [math.inf], [math.nan], [3]])
    actual = converted(torch.matmul, x, torch.ones(1, 1), clip=clip)
    expected = torch.tensor([[largest], [-largest], [largest], [math.nan], [3]])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("clip", "largest"), [(False, math.inf), (True, 65504)])
def test_clipping_of_weights(clip, largest, backend):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 1e6)
    assert converted(layer, torch.ones(1, 1), clip=clip).item() == largest


@pytest.mark.parametrize("length", [1, 133, 100_003])
def test_pointwise_and_reduction_intermediates_stay_fp32(length, backend):
    x = torch.tensor([[500.0], [0.0]]).repeat(1, length)
    normed = converted(lambda x: x * torch.rsqrt((x * x).mean(-1, True) + 1e-12), x)
    torch.testing.assert_close(normed, x / 500)

    mask = torch.ones(2, length, dtype=torch.bool)
    weights = converted(lambda x, mask: x.masked_fill(mask, -1e9).softmax(-1), x, mask)
    torch.testing.assert_close(weights, torch.full_like(x, 1 / length), rtol=1e-6, atol=0)


@torch.no_grad()
def test_the_switch_holds_at_each_call(backend):
    x, one = torch.tensor([[2049.0]]), torch.ones(1, 1)
    traced = torch_glow.jit.trace(torch.matmul, (x, one), check_trace=False)
    for fp16, expected in [(False, 2049), (True, 2048), (False, 2049)]:
        with torch_glow.settings(fusion=True, strict=True, fp16=fp16):
            assert traced(x, one).item() == expected
