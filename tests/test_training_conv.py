"""Training convolutional networks: each gradient rule, then whole models."""

import pytest
import torch
import torch.nn.functional as F

import torch_glow
from tools.opcheck.calls import Call, check

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float64, torch.bfloat16)


def expect_like_eager(op, *arguments):
    torch_glow.enableFusionPass()
    call = Call.of(op.default, arguments, {})
    outcome = check(call)
    assert outcome.verdict == "compiled", f"{call}: {outcome}"


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def convolution_call(x, weight, stride=1, padding=0, dilation=1, groups=1, extra=None):
    """The arguments of `convolution_backward`. With `extra`, the convolution is transposed."""
    geometry = [
        list(value) if isinstance(value, tuple) else [value] * (x.dim() - 2)
        for value in (stride, padding, dilation, extra or 0)
    ]
    geometry.insert(3, extra is not None)
    result = aten.convolution(x, weight, None, *geometry, groups)
    return [torch.randn_like(result), x, weight, [result.size(1)], *geometry, groups, [True] * 3]


CONVOLUTIONS = {
    "1d": ((2, 5, 23), (7, 5, 4), dict(stride=3, padding=2, dilation=2)),
    "stem": ((2, 3, 21, 18), (20, 3, 7, 7), dict(stride=2, padding=3)),
    "patches": ((2, 3, 13, 14), (8, 3, 4, 4), dict(stride=4)),
    "strided": ((3, 17, 9, 8), (70, 17, 3, 3), dict(stride=2, padding=1)),
    "shortcut": ((3, 16, 7, 8), (33, 16, 1, 1), dict(stride=2)),
    "pointwise": ((3, 40, 9, 11), (24, 40, 1, 1), {}),
    "one pixel": ((5, 20, 1, 1), (3, 20, 1, 1), {}),
    "only padding": ((1, 4, 2, 3), (5, 4, 2, 2), dict(padding=(4, 3), stride=(3, 1))),
    "dilated": ((2, 6, 11, 9), (4, 6, 3, 2), dict(stride=(1, 2), padding=(2, 0), dilation=(2, 4))),
    "grouped": ((2, 12, 8, 7), (9, 4, 3, 3), dict(padding=1, groups=3)),
    "depthwise": ((2, 72, 9, 10), (72, 1, 5, 5), dict(stride=2, padding=2, groups=72)),
    "narrow depthwise": ((2, 3, 9, 10), (3, 1, 3, 3), dict(padding=1, groups=3)),
    "multiplied": ((2, 20, 6, 5), (40, 1, 3, 3), dict(groups=20)),
    "3d": ((2, 4, 5, 6, 7), (6, 2, 2, 3, 3), dict(stride=(1, 2, 3), padding=1, groups=2)),
    "transposed": ((2, 6, 5, 4), (6, 5, 4, 3), dict(stride=2, padding=1, groups=2, extra=(1, 0))),
    "transposed dilated": ((2, 3, 6), (3, 4, 3), dict(stride=1, dilation=3, extra=2)),
    "transposed 3d": ((1, 4, 3, 2, 3), (4, 3, 2, 2, 3), dict(stride=(2, 3, 1), extra=0)),
    "empty batch": ((0, 3, 5, 5), (4, 3, 3, 3), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_gradients(name, backend):
    shape, filters, options = CONVOLUTIONS[name]
    for dtype in FLOATS:
        x, weight = torch.randn(shape, dtype=dtype), torch.randn(filters, dtype=dtype)
        expect_like_eager(aten.convolution_backward, *convolution_call(x, weight, **options))
    if len(shape) == 4 and shape[0] > 0:
        x, weight = channels_last(x.float()), channels_last(weight.float())
        expect_like_eager(aten.convolution_backward, *convolution_call(x, weight, **options))


@pytest.mark.parametrize(
    "shape", [(7, 5), (3, 19, 11), (4, 70, 5, 3), (2, 3, 4, 5, 6), (5, 24, 37, 41)]
)
def test_batch_norm_and_its_gradients(shape, backend):
    pairs = [(dtype, dtype) for dtype in FLOATS] + [(torch.bfloat16, torch.float32)]
    for (dtype, held), layout in zip(
        pairs * 2, [torch.clone] * 4 + [channels_last] * 4, strict=True
    ):
        x, gradient = (layout(torch.randn(shape).to(dtype) + 1) for _ in range(2))
        weight, bias, mean, variance = (torch.rand(shape[1]).to(held) + 0.5 for _ in range(4))
        for training, gain in ((True, weight), (True, None), (False, weight)):
            forward = (x, gain, bias, mean, variance, training, 0.3, 1e-3)
            expect_like_eager(aten._native_batch_norm_legit_functional, *forward)
            saved = aten._native_batch_norm_legit_functional(*forward)[1:3]
            wanted = [True, gain is not None, True]
            backward = (gradient, x, gain, mean, variance, *saved, training, 1e-3, wanted)
            expect_like_eager(aten.native_batch_norm_backward, *backward)


def test_batch_statistics_far_from_zero(backend):
    x = channels_last(torch.randn(8, 16, 24, 24))
    x[:, 0] += 1e6
    x[:, 1] = 3e5 + 0.1
    x[0, 2, 0, 0] = 1e8
    x[3, 3, 4, 5] = torch.nan
    torch_glow.enableFusionPass()
    with torch.no_grad():
        normalize = torch_glow.jit.trace(
            lambda x: aten.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1:], x
        )
        before = torch_glow.stats()["compiled_runs"]
        mean, inverse = normalize(x)
    assert torch_glow.stats()["compiled_runs"] > before
    variance, exact_mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    exact = (variance + 1e-5).rsqrt()
    torch.testing.assert_close(mean, exact_mean.float(), equal_nan=True)
    torch.testing.assert_close(inverse, exact.float(), rtol=1e-6, atol=0, equal_nan=True)


# The shape, then the window's size, stride, padding and dilation, and whether its count rounds up.
WINDOWS = [
    ((2, 20, 11, 12), [3, 3], [2, 2], [1, 1], [1, 1], False),
    ((2, 3, 9, 7), [2, 2], [], [0, 0], [1, 1], False),
    ((3, 8, 9), [3, 2], [2, 3], [1, 0], [1, 1], True),
    ((1, 5, 12, 11), [2, 3], [4, 1], [0, 1], [3, 2], True),
    ((1, 4, 14, 15), [9, 9], [1, 1], [4, 4], [1, 1], False),
    ((2, 3, 5, 6, 7), [2, 3, 3], [1, 2, 3], [1, 1, 0], [1, 1, 1], True),
]


def pooled_inputs(shape, spatial):
    """With many ties."""
    inputs = [torch.randn(shape).mul(2).round().to(dtype) for dtype in FLOATS]
    return inputs + [channels_last(inputs[0])] * (len(shape) == spatial + 2)


@pytest.mark.parametrize("case", WINDOWS, ids=str)
def test_pool_gradients(case, backend):
    shape, size, stride, padding, dilation, ceil = case
    n = len(size)
    for x in pooled_inputs(shape, n):
        window = (size, stride, padding, dilation, ceil)
        best, indices = getattr(aten, f"max_pool{n}d_with_indices")(x, *window)
        backward = getattr(aten, f"max_pool{n}d_with_indices_backward")
        expect_like_eager(backward, torch.randn_like(best), x, *window, indices)
        if n == 3 and x.dtype == torch.bfloat16:
            continue
        for counting in ((True, None), (False, None), (False, 5)):
            window = (size, stride, padding, ceil, *counting)
            means = getattr(aten, f"avg_pool{n}d")(x, *window)
            backward = getattr(aten, f"avg_pool{n}d_backward")
            expect_like_eager(backward, torch.randn_like(means), x, *window)


@pytest.mark.parametrize("counts", [(1, 1), (7, 3), (4, 5), (10, 20), (2, 5, 4)], ids=str)
def test_adaptive_pool_gradients(counts, backend):
    n = len(counts)
    for x in pooled_inputs((2, 5, *(3, 7, 9)[-n:]), n):
        best, indices = getattr(F, f"adaptive_max_pool{n}d")(x, counts, return_indices=True)
        gradient = torch.randn_like(best)
        expect_like_eager(getattr(aten, f"adaptive_max_pool{n}d_backward"), gradient, x, indices)
        expect_like_eager(getattr(aten, f"_adaptive_avg_pool{n}d_backward"), gradient, x)
