"""Writes to a small part of a large input, such as a cache of keys, must not copy the rest."""

import itertools
import mmap
import os
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

import torch_glow
from observing import compiled, counting, scripted, traced
from tests import ways_in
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


def attend_in_layers(cache, new, places):
    for layer in cache:
        layer[0, :, 20], layer[1, :, 20] = new, new * 2
        keys, values = layer[0, :, :21], layer[1, :, :21]
        new = F.scaled_dot_product_attention(new[:, None], keys, values)[:, 0]
    return new


def scatter_in_layers(cache, new, places):
    for i in range(3):
        keys, values = (cache[i, j].index_copy_(1, places[j, None], new[:, None]) for j in (0, 1))
        new = F.scaled_dot_product_attention(new[:, None], keys, values)[:, 0]
    return new


def write_and_return_prefix(cache, new, places):
    cache[1, 1, :, 9] = new
    return cache[1, 1, :, :10]


def write_transposed(cache, new, places):
    cache.transpose(0, 3)[5].add_(1)
    return cache.view(-1)


def write_transposed_and_attend(cache, new, places):
    keys = cache.transpose(0, 3)
    keys[5] += 1
    return keys[:8] @ keys[:8].mT


def read_a_neighbour_afterwards(cache, new, places):
    cache[1, 0, 2].add_(new[0])
    return cache[1, 0, 1].sum(0) + cache[2, 1].amax()


def read_across_the_write(cache, new, places):
    before = cache[:, :, 2, :9].sum()
    cache[1, 0].index_add_(1, places, new[:, None].expand(-1, 2, -1))
    return before + cache[1, 0, :, 7].sum()


def write_diagonal(cache, new, places):
    return cache[2, 1, 0].diagonal().add_(1)


def write_around_pytorch(cache, new, places):
    cache[0, 0, :, 3] = new
    cache[1, 1, :, 4] = torch.special.i0e(cache[0, 0, :, 3])
    return cache[1, 1, :, 4] + 1


def attend_through_one_view(cache, new, places):
    for i in range(3):
        cache[i, 0, :, 20], cache[i, 1, :, 20] = new, new * 2
        keys, values = cache[i, :, :, :21].unbind()
        new = F.scaled_dot_product_attention(new[:, None], keys, values)[:, 0]
    return new


def read_keys_and_then_both(cache, new, places):
    cache[2, 0, :, 20] = new
    cache[2, 1, :, 20] = cache[2, 0, :, :21].amax(1)
    return cache[2, :, :, 2:21:3].sum(2)


def read_across_layers(cache, new, places):
    return attend_through_one_view(cache, new, places) + cache[:, 1, :, 15:21].sum((0, 2))


def append_in_turn(cache, new, places):
    for i in range(20, 23):
        cache[2, 0, :, i], cache[2, 1, :, i] = new, new * 2
        new = cache[2, :, :, : i + 1].mean((0, 2))
    return new


def scatter_and_read_both(cache, new, places):
    for j in (0, 1):
        cache[2, j].index_copy_(1, places[j, None], new[:, None])
    return cache[2, :, :, :9].sum(2)


SPANNING = [attend_through_one_view, read_keys_and_then_both, read_across_layers, append_in_turn]
STACKED = [attend_in_layers, scatter_in_layers, write_and_return_prefix, write_transposed]
STACKED += [write_transposed_and_attend, read_a_neighbour_afterwards, write_diagonal]
STACKED += [*SPANNING, scatter_and_read_both]


def stacked_inputs(skipped=0):
    """A cache of keys and values for three layers."""
    cache = torch.randn(3 + skipped, 2, 4, 128, 32)[skipped:]
    return cache, torch.randn(4, 32), torch.tensor([7, 2])


@pytest.mark.parametrize("way", ["pass", "lower", "compile"])
@pytest.mark.parametrize("function", [*STACKED, read_across_the_write])
@torch.no_grad()
def test_writes_within_a_stacked_cache_are_eagers(backend, fresh_dynamo, function, way):
    fused = ways_in.WAYS[way](Function(function), *stacked_inputs())
    for skipped in (0, 1):
        ours = stacked_inputs(skipped)
        theirs = [x.clone() for x in ours]
        with compiled():
            actual = fused(*ours)
        assert_close([actual, *ours], [function(*theirs), *theirs], atol=1e-3, rtol=1e-4)
        assert ours[0]._version > 0


@pytest.mark.parametrize(
    ("function", "way"),
    [*itertools.product(STACKED, ["lower", "compile"]), (write_around_pytorch, "compile")],
)
@torch.no_grad()
def test_the_rest_of_a_stacked_cache_is_not_written(cpu_backend, fresh_dynamo, function, way):
    """A page of a private mapping follows its file until something is stored to it."""
    cache, *others = stacked_inputs()
    fused = ways_in.WAYS[way](Function(function), cache, *others)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(cache.numpy().tobytes())
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with compiled():
            fused(torch.frombuffer(memory, dtype=cache.dtype).view_as(cache), *others)
        os.pwrite(file.fileno(), b"mark", cache.nbytes - 4)
    assert memory[-4:] == b"mark"


def test_a_bad_index_in_a_later_layer_leaves_the_stacked_cache_to_pytorch(backend):
    def add_in_layers(cache, new, places):
        for i in range(2):
            cache[i, 0].index_add_(1, places[i, None], new[:, None])

    cache, new, places = stacked_inputs()
    torch_glow.enableFusionPass()
    fused = traced(lambda *inputs: add_in_layers(*inputs) or inputs[1] + 1, cache, new, places)
    expected = cache.clone()
    expected[0, 0, :, 7] += new
    with torch.no_grad(), counting() as growth, pytest.raises(RuntimeError, match="out of"):
        fused(cache, new, torch.tensor([7, 128]))
    assert growth["fallback_runs"] == 1
    assert_close(cache, expected)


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
