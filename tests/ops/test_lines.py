"""Scans, scatters, sorts and resizes, in the sizes and layouts that choose among their kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

from torch_glow.testing import trace_vs_glow

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def numbers(shape, dtype):
    """With many ties, and with sums that are exact in float32."""
    return torch.randint(-3, 4, shape).to(dtype)


def with_edges(x):
    if x.is_floating_point():
        for value in (math.nan, -math.nan, math.inf, -math.inf, -0.0):
            x.view(-1)[torch.randint(x.numel(), (1 + x.numel() // 400,))] = value
    return x


def exactly(function, *inputs, backend):
    return trace_vs_glow(function, *inputs, backend=backend, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(7, 75), (83, 3), (3, 2, 531), (37, 2, 5)], ids=str)
def test_scans_along_each_axis(backend, dtype, shape):
    def scans(x, y):
        axes = range(x.dim())
        extremes = [part for i in axes for part in (*y.cummax(i), *y.cummin(i))]
        return *extremes, *(x.cumsum(i) for i in axes), *y[..., ::2].cummax(-1), x.mT.cumsum(0)

    exactly(scans, numbers(shape, dtype), with_edges(numbers(shape, dtype)), backend=backend)


@pytest.mark.parametrize("shape", [(2, 40), (19, 41), (19, 2)], ids=str)
def test_running_sums_keep_their_order(cpu_backend, shape):
    x = torch.tensor([1e30, -1e30, 1.0], dtype=torch.float64).repeat(shape)
    exactly(lambda x: (x.cumsum(1), x.float().cumsum(1)), x, backend="CPU")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "updates"), [((101,), (1003,)), ((130, 71), (127, 9)), ((3, 5, 7, 300), (2, 5, 3, 2))]
)
def test_scatters_of_elements(backend, dtype, shape, updates):
    def scatters(x, y, i):
        axes = [axis for axis in range(x.dim()) if x.dim() == 1 or axis != 1]
        return *(x.scatter_add(axis, i, y) for axis in axes), x.scatter_reduce(-1, i, y, "amax")

    places = torch.randint(min(shape), updates)
    exactly(scatters, numbers(shape, dtype), numbers(updates, dtype), places, backend=backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("rows", "width", "count"), [(5, 3, 40), (301, 83, 700), (9000, 131, 7)])
@pytest.mark.parametrize("in_place", [False, True])
def test_scatters_of_rows(cpu_backend, dtype, rows, width, count, in_place):
    def add(x, i, y):
        return x.index_add_(0, i, y) if in_place else x.index_add(0, i, y)

    x, y = numbers((rows, width), dtype), numbers((count, width), dtype)
    exactly(add, x, torch.randint(rows, (count,)), y, backend="CPU")


def test_a_half_scatter_rounds_once(backend):
    ones = torch.ones(1000, 5, dtype=torch.bfloat16)
    places = torch.zeros(1000, 1, dtype=torch.int64).expand(-1, 5)
    sums = exactly(lambda y, i: (y[:2] * 0).scatter_add(0, i, y), ones, places, backend=backend)
    assert sums[0].tolist() == [1000] * 5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(19, 2), (1, 9), (8, 33), (11, 64)], ids=str)
def test_short_sorts_are_stable(backend, dtype, shape):
    def sorts(x):
        return *x.sort(dim=1, stable=True), *x.sort(dim=0, descending=True, stable=True)

    exactly(sorts, with_edges(numbers(shape, dtype)), backend=backend)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_long_sorts_of_close_numbers_are_stable(backend, dtype, descending):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    rows = [start + torch.randint(100, (300,)) for start in (low, high - 99, (low + high) // 2)]
    for first in (low, 0, high):
        for step in (-256, -255, -1, 1, 255, 256, 510, 511):
            rows.append(torch.full((300,), first))
            rows[-1][7::9] += step  # Wraps round at the ends.
    x = torch.stack(rows).to(dtype)

    def sorts(x, y):
        order = {"descending": descending, "stable": True}
        return *x.sort(dim=1, **order), *y.sort(dim=0, **order)

    exactly(sorts, x, x.T.contiguous(), backend=backend)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(11, 13), (11, 90), (80, 13), (80, 90), (61, 13)], ids=str)
def test_smoothing_takes_the_axes_in_any_order(backend, mode, size):
    def resize(x):
        return F.interpolate(x, size, mode=mode, antialias=True)

    trace_vs_glow(resize, torch.rand(2, 7, 61, 67), backend=backend)


@pytest.mark.parametrize("planes", [5, 130, 1001])
def test_short_rows_of_results_are_stored_in_blocks(backend, planes):
    def pools(x):
        return F.adaptive_avg_pool2d(x, (3, 11)), F.adaptive_max_pool1d(x[:, 0], 5)

    trace_vs_glow(pools, torch.randn(planes, 9, 67), backend=backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("width", [2, 5, 23, 150])
def test_short_rows_are_moved_whole(backend, dtype, width):
    def moves(x, i):
        return F.embedding(i, x[0, 0]), x[0, 1][i], F.pad(x, [1, 1, 2, 2], "reflect")

    exactly(moves, numbers((2, 3, 37, width), dtype), torch.randint(37, (9, 11)), backend=backend)
