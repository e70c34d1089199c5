"""Values on which compilers are known to differ from eager."""

import math
import mmap

import pytest
import torch
import torch.nn.functional as F

import torch_glow

T = torch.tensor
NAN, INF = math.nan, math.inf
SPECIAL = [NAN, INF, -INF, 120, -120, -0.0]


@pytest.fixture(params=[1, 133, 100_003])
def tiled(request):
    """Repeats values to a length that reaches the scalar, the tail or the threaded code."""

    def tile(values, dtype=None):
        count = max(request.param, len(values)) if request.param > 1 else 1
        return T(values, dtype=dtype).repeat(count // len(values) + 1)[:count].clone()

    return tile


def starts_with(actual, values):
    count = min(len(actual), len(values))
    expected = T(values[:count], dtype=actual.dtype)
    return torch.allclose(actual[:count], expected, rtol=0, atol=1e-38, equal_nan=True)


def test_nan_and_infinity(like_eager, tiled):
    def function(x, one):
        survive = x.clamp(min=-2), torch.maximum(x, one), torch.maximum(one, x), x.relu()
        return *survive, x.sigmoid(), x * 0, x != x

    *survive, sigmoid, zero, unequal = like_eager(function, tiled(SPECIAL), tiled([1.0]))
    assert all(result[0].isnan() for result in survive)
    assert starts_with(sigmoid, [NAN, 1, 0, 1, 0, 0.5])
    assert starts_with(zero, [NAN, NAN, NAN, 0, 0, 0])
    assert unequal[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(1),
        lambda x: x.argmin(1),
        lambda x: x.cummax(1),
        lambda x: x.sort(dim=1, descending=True, stable=True),
        lambda x: x.logsumexp(1),
        lambda x: x.softmax(1),
        lambda x: F.max_pool2d(x[None], (1, 3), return_indices=True),
    ],
    ids="max argmin cummax sort logsumexp softmax max_pool".split(),  # noqa: SIM905
)
def test_nan_and_infinity_in_rows(like_eager, function):
    like_eager(function, T([[1, NAN, NAN], [INF, 2, INF], [-INF, -INF, -INF], [-INF, 3, 3]]))


@pytest.mark.parametrize(
    ("given", "promoted"), [(torch.half, torch.half), (torch.int32, torch.double)]
)
def test_promotion_by_a_zero_dim_tensor(like_eager, tiled, given, promoted):
    product = like_eager(lambda v, s: v * s, tiled([3, -7], given), T(0.1, dtype=torch.double))
    assert product.dtype == promoted


def test_narrow_integers_wrap(like_eager, tiled):
    assert starts_with(like_eager(lambda x: (x * 3).float(), tiled([100], torch.uint8)), [44])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32])
def test_remainders(like_eager, tiled, dtype):
    remainder, fmod, quotient = like_eager(
        lambda a, b: (a.remainder(b), a.fmod(b), a.div(b, rounding_mode="floor")),
        tiled([7, -7, 7, -7], dtype),
        tiled([4, 4, -4, -4], dtype),
    )
    assert starts_with(remainder, [3, 1, -1, -3])
    assert starts_with(fmod, [3, -3, 3, -3])
    assert starts_with(quotient, [1, -2, -2, 1])


def test_float_floor_division(like_eager, tiled):
    a, b = tiled([2.0, 1, -1], torch.double), tiled([0.2, 0, INF], torch.double)
    assert starts_with(like_eager(lambda a, b: a // b, a, b), [9, INF, -1])


def raises_and_recovers(function, good, bad, message):
    fused = torch_glow.jit.trace(function, good, check_trace=False)
    for _ in range(2):
        before = torch_glow.stats()["compiled_runs"]
        assert torch.equal(fused(*good), function(*good))
        assert torch_glow.stats()["compiled_runs"] == before + 1
        with pytest.raises((RuntimeError, IndexError), match=message):
            fused(*bad)


DIVISIONS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
    "remainder": lambda a, b: a % b,
    "fmod": lambda a, b: a.fmod(b),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_integer_division_by_zero_raises(backend, tiled, name):
    a, b = tiled([7]), tiled([2])
    raises_and_recovers(DIVISIONS[name], (a, b), (a, F.pad(b[1:], (0, 1))), "ZeroDivisionError")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_least_integer_divided_by_minus_one_does_not_trap(backend, tiled, dtype):
    least, ones = torch.iinfo(dtype).min, tiled([1], dtype)
    fused = torch_glow.jit.trace(
        lambda a, b: tuple(f(a, b) for f in DIVISIONS.values()), (ones, ones + 1)
    )
    with torch_glow.settings(strict=True):
        results = fused(ones * least, -ones)
    assert [result[-1] for result in results] == [least, least, 0, 0]


def test_rounding_takes_ties_to_even(like_eager, tiled):
    assert starts_with(like_eager(lambda x: x.round(), tiled([0.5, 1.5, 2.5, -2.5])), [0, 2, 2, -2])


def test_zero_dim_and_empty(like_eager):
    assert like_eager(lambda x: x.sum(-1).softmax(0), T(2.0)) == 1
    total, mean = like_eager(lambda x: (x.sum(1), x.mean(1)), torch.empty(3, 0))
    assert starts_with(total, [0] * 3)
    assert starts_with(mean, [NAN] * 3)


def test_each_operator_rounds_to_half(like_eager, tiled):
    assert like_eager(lambda h: (h * h) / 8, tiled([400], torch.half)).isposinf().all()


def test_long_mean(backend):
    x, threads = T(0.1).expand(2**28 if backend == "CPU" else 2**25), torch.get_num_threads()
    fused = torch_glow.jit.trace(lambda x: x.mean(), x[:2], check_trace=False)
    torch.set_num_threads(1)
    try:
        with torch_glow.settings(strict=True):
            assert fused(x).item() == pytest.approx(0.1, rel=1e-6)
    finally:
        torch.set_num_threads(threads)


def test_variance_far_from_zero(like_eager):
    x = 30_000 + T([0.0, 1.0]).repeat(2048)
    assert like_eager(lambda x: x.var(unbiased=False), x).item() == pytest.approx(0.25, rel=1e-6)


@pytest.mark.parametrize("size", [1e-30, 1e30, 1e38])
def test_spread_of_floats_whose_squares_leave_their_range(like_eager, size):
    x = size * T([1.0, 2.0, 3.0]).repeat(5, 47)
    whole, rows, (columns, _) = like_eager(
        lambda x: (x.std(), x.std(1), torch.std_mean(x.t(), 0)), x
    )
    assert whole.item() / size == pytest.approx(0.817, abs=1e-3)
    assert torch.equal(rows, columns)


def test_large_strides(backend):
    stride = 2**30 + 8
    x = torch.empty(2 * stride + 1, dtype=torch.uint8)[::stride].copy_(T([1, 2, 3]))
    fused = torch_glow.jit.trace(lambda x: (x + 1, x.sum(), x.flip(0)), x.clone())
    with torch_glow.settings(strict=True):
        assert [result.tolist() for result in fused(x)] == [[2, 3, 4], 6, [3, 2, 1]]


def test_more_elements_than_an_int32_counts(cpu_backend):
    # Only the pages that are written take memory.
    x = torch.frombuffer(mmap.mmap(-1, 2**31 + 133, mmap.MAP_PRIVATE), dtype=torch.uint8)
    x[-2] = 7
    fused = torch_glow.jit.trace(lambda x: (x.amax(), x[-3:] + 1), x[:3].clone())
    with torch_glow.settings(strict=True):
        assert [result.tolist() for result in fused(x)] == [7, [1, 8, 1]]


LOOKUPS = {
    "embedding": lambda table, i: F.embedding(i, table),
    "gather": lambda table, i: table[:, 0].gather(0, i),
    "index_add": lambda table, i: table[:, 0].long().index_add(0, i, i),
    "rows": lambda table, i: table.long().index_add(0, i, i[:, None].repeat(1, 3)),
    "unused": lambda table, i: table + table[:, 0].long().scatter_add(0, i, i)[:0].sum(),
    "bags": lambda table, i: F.embedding_bag(i, table.round(), T([0, 1, 1])),
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("count", [4, 100_003])
@pytest.mark.parametrize("index", [-1, 10])
def test_bad_indices_raise(backend, name, count, index):
    table, good = torch.randn(10, 3), torch.randint(10, (count,))
    bad = torch.cat([good[1:], T([index])])
    raises_and_recovers(
        LOOKUPS[name], (table, good), (table, bad), "out of (range|bounds)|valid range"
    )


def test_a_rewrite_leaves_the_value_for_its_other_user(like_eager):
    def function(x, w):
        y = F.conv2d(x, w)
        return y.relu(), y - 1

    _, shifted = like_eager(function, torch.randn(1, 3, 9, 9), torch.randn(8, 3, 3, 3))
    assert (shifted < -1).any()


def test_padding_is_not_merged_into_a_pool(like_eager):
    def function(x):
        padded = F.pad(x, [1] * 4)
        return F.max_pool2d(padded, 2), F.avg_pool2d(padded, 2, count_include_pad=False)

    greatest, average = like_eager(function, torch.full((1, 1, 2, 2), -3.0))
    assert (greatest == 0).all()
    assert (average == -0.75).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_roots_of_negative_zero_and_infinity(dtype, like_eager, tiled):
    root, inverse = like_eager(lambda x: (x**0.5, x**-0.5), tiled([-INF, -0.0, -4, 4], dtype))
    is_half = dtype == torch.float16
    assert starts_with(root, [INF if is_half else NAN, 0, NAN, 2])
    assert starts_with(inverse, [0, INF, NAN, 0.5] if is_half else [NAN, -INF, NAN, 0.5])
