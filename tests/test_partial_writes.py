"""Writes to a small part of a large input, such as a cache of keys, must not copy the rest."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

import torch_glow
from observing import compiled, counting, scripted, traced
from tools.stress.graphs import Function

SHAPE = (12, 40, 33)


def write_row(cache, new, places):
    return cache[5].copy_(new)


def add_to_columns(cache, new, places):
    return cache[:, :, 3:6].add_(new[0, :3])


def write_next_row(cache, new, places):
    cache[3] = cache[2] * cache[3].flip(0) + new
    return cache.sum(0)


def write_twice(cache, new, places):
    cache[0, 7] = new[0]
    cache[4, 7] = new[1] + cache[0, 7]
    return cache[4] * 2


def write_rows_in_turn(cache, new, places):
    for i in range(1, 9):
        cache[i] = cache[i - 1] * 0.5 + new
    return cache[:9].mean()


def append_and_attend(cache, new, places):
    cache[:, 20] = new[:12]
    known = cache[:, :21]
    return F.scaled_dot_product_attention(new[:12, None], known, known)


def scatter_and_attend(cache, new, places):
    cache.index_copy_(1, places, new[:24].view(12, 2, 33))
    return F.scaled_dot_product_attention(new[:12, None], cache, cache)


def accumulate(cache, new, places):
    return cache.index_add_(0, places, new.expand(2, -1, -1))


def scatter_its_own_rows(cache, new, places):
    return cache.index_copy_(0, places, cache[6:8].clone())


def read_old_row_later(cache, new, places):
    old = cache[5].clone()
    cache[5] = new
    return old @ cache[5].t()


def write_every_third(cache, new, places):
    cache[2:9:3, 1] = new[0]
    cache[5, 1:3] = new[1]
    return cache[4:7].sum(1)


IN_PLACE = [write_row, add_to_columns, write_next_row, write_twice, write_rows_in_turn]
IN_PLACE += [append_and_attend, scatter_and_attend, accumulate]


def inputs():
    return torch.randn(SHAPE), torch.randn(SHAPE[1:]), torch.tensor([7, 2])


def through_pass(function):
    torch_glow.enableFusionPass()
    return traced(function, *inputs())


def through_compile(function):
    return torch.compile(function, backend="glow")


def through_lower(function):
    return torch_glow.lower(Function(function), inputs(), torch_glow.getGlowBackendName())


WAYS = [through_pass, through_lower, through_compile]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "function", [*IN_PLACE, scatter_its_own_rows, read_old_row_later, write_every_third]
)
@torch.no_grad()
def test_results_and_inputs_are_eagers(backend, fresh_dynamo, function, way):
    fused, ours = way(function), inputs()
    theirs = [x.clone() for x in ours]
    for _ in range(2):
        with compiled():
            actual = fused(*ours)
        assert_close([actual, *ours], [function(*theirs), *theirs], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", IN_PLACE)
@torch.no_grad()
def test_the_input_is_not_copied(cpu_backend, fresh_dynamo, function, way):
    fused, arguments = way(function), inputs()
    fused(*arguments)
    with compiled(), profile() as profiler:
        fused(*arguments)
    assert "aten::copy_" not in {event.name for event in profiler.events()}


@pytest.mark.parametrize("function", IN_PLACE)
@torch.no_grad()
def test_an_input_that_cannot_be_written_directly_gets_a_whole_copy(cpu_backend, function):
    fused, ours = through_pass(function), inputs()
    theirs = [x.clone() for x in ours]
    with compiled(), torch_glow.settings(jit_vs_glow_compare=True):
        actual = fused(*ours)
    assert_close([actual, *ours], [function(*theirs), *theirs], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_later_bad_index_leaves_the_input_to_pytorch(backend, threads):
    def add_and_pick(cache, rows, places, picks):
        cache.index_add_(0, places, rows)
        return (cache @ cache[:9].t()).index_select(0, picks + 1)

    torch_glow.enableFusionPass()
    cache, before = torch.zeros(300, 400), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with counting() as growth, pytest.raises(RuntimeError, match="out of range"):
            scripted(add_and_pick)(
                cache, torch.ones(300, 400), torch.arange(300), torch.tensor([299])
            )
    finally:
        torch.set_num_threads(before)
    assert growth["fallback_runs"] == 1
    assert cache.eq(1).all()


@pytest.mark.parametrize("fall_back", [False, True])
def test_a_guard_that_fails_after_a_write_does_not_repeat_it(backend, fall_back):
    def count_and_branch(cache, new, places):
        cache[5] += 1
        return new * 2 if places[0] > 3 else new * 3

    lowered, (cache, new, places) = through_lower(count_and_branch), inputs()
    if fall_back:  # PyTorch runs a call whose written input overlaps another.
        new = cache[0]
    expected = cache[5] + 1
    assert_close(lowered(cache, new, places.flip(0)), new * 3)
    assert_close(cache[5], expected)


def test_an_index_that_depends_on_the_write_is_checked_after_it(backend):
    def count_and_pick(counts, places, table):
        counts.index_add_(0, places, torch.ones_like(places))
        return table.index_select(0, counts)

    torch_glow.enableFusionPass()
    fused, counts = scripted(count_and_pick), torch.zeros(5000, dtype=torch.long)
    with compiled():
        assert fused(counts, torch.tensor([3]), torch.tensor([0, 10])).sum() == 10
    with pytest.raises(RuntimeError, match="out of range"):
        fused(counts, torch.tensor([3]), torch.tensor([0, 10]))
    assert counts.sum() == 2
