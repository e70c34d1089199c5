"""A lowered call that fails puts back what it wrote, and keeps no more than that to do so."""

import random

import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close

import torch_glow
from observing import compiled, counting
from tools.stress.graphs import Function

UNFUSED = torch.special.i0e


def count(counts):
    counts.numpy()[...] += 1
    return counts.sum()


LIBRARY = torch.library.Library("undoing", "DEF")
LIBRARY.define("count(Tensor(a!) counts) -> Tensor")
LIBRARY.impl("count", count, "CPU")
LIBRARY.define("places(Tensor x) -> Tensor")
LIBRARY.impl("places", lambda x: (x[:2] * 2).long() + torch.tensor([0, 3]), "CPU")


def in_groups(cache, new):
    cache[1, :, 5] += new
    cache[1, 2:4] += UNFUSED(cache[1, :, 5])[0]


def in_pytorch(cache, new):
    cache[2, 3].i0_()
    cache[2, 3:5].digamma_()


def through_data(cache, new):
    cache.data[4, 4] += UNFUSED(new[0])


def through_out(cache, new):
    UNFUSED(cache[1, 0], out=cache[1, 0])


def in_a_list(cache, new):
    torch._foreach_lgamma_([cache[0, 1], cache[5, 2]])


def through_repeated_elements(cache, new):
    cache[2, 2] += cache[1, 1]
    cache[1, 1].expand(3, -1).zero_()


def in_a_custom_operator(cache, new):
    new += torch.ops.undoing.count(cache[2]) > 0


def a_part_and_then_all(cache, new):
    cache[0, 0] += 1
    cache += UNFUSED(new[0])


def by_index(cache, new):
    cache.index_add_(1, torch.ops.undoing.places(new) + 7, torch.ones(8, 2, 256))


def by_indices_into_layers(cache, new):
    places = torch.ops.undoing.places(new)
    cache[1][places - 9, :] += 1
    cache[2].index_copy_(1, places[:1], cache[2, :, :1] + cache[2].sum(1, True))
    cache[2].index_add_(1, places + 100, torch.ones(48, 2))


def by_float_indices(cache, new):
    cache.index_add_(2, (new[:2] * 200).long(), torch.ones(8, 48, 2))


WRITERS = [in_groups, in_pytorch, through_data, through_out, in_a_list, through_repeated_elements]
WRITERS += [in_a_custom_operator, a_part_and_then_all]
WRITERS += [by_index, by_indices_into_layers, by_float_indices]


def inputs(flag=True):
    return torch.rand(8, 48, 256), torch.rand(48), torch.tensor(flag)


def lowered_with_branch(write):
    def write_and_branch(cache, new, flag):
        write(cache, new)
        return UNFUSED(new) if flag else new * 2

    model = Function(write_and_branch)
    return model, torch_glow.lower(model, inputs(), torch_glow.getGlowBackendName())


def check_both_branches(write):
    model, lowered = lowered_with_branch(write)
    for flag in (True, False, True):
        ours = inputs(flag)
        theirs = [x.clone() for x in ours]
        assert_close([lowered(*ours), *ours], [model(*theirs), *theirs], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("write", WRITERS)
def test_a_failed_guard_does_not_repeat_a_write(backend, write):
    with counting() as growth:
        check_both_branches(write)
    assert growth["compiled_runs"] > 0


def random_writes(seed):
    def write(cache, new):
        choices = random.Random(seed)
        for _ in range(5):
            part = cache
            for _ in range(choices.randint(1, 4)):
                axis = choices.randrange(3)
                start = choices.randrange(part.size(axis))
                part = part.narrow(axis, start, choices.randint(1, part.size(axis) - start))
                part = part.transpose(axis, choices.randrange(3))
            if choices.random() < 0.3:
                part.clamp_(0, 1).i0_()
            else:
                part += UNFUSED(new[0]) + cache[:, 3:9, :100].mean()

    return write


@pytest.mark.parametrize("seed", range(8))
def test_nor_any_of_several_random_ones(cpu_backend, seed):
    with counting() as growth:
        check_both_branches(random_writes(seed))
    assert growth["compiled_runs"] > 0


@pytest.mark.parametrize(
    "write",
    [in_groups, in_pytorch, in_a_list, in_a_custom_operator, by_index, by_indices_into_layers],
)
def test_only_what_is_written_is_kept(cpu_backend, write):
    lowered, arguments = lowered_with_branch(write)[1], inputs()
    with counting() as growth, profile(record_shapes=True) as profiler:
        lowered(*arguments)
    shapes = [event.input_shapes[0] for event in profiler.events() if event.name == "aten::clone"]
    assert growth["compiled_runs"] > 0
    assert shapes
    assert list(arguments[0].shape) not in shapes


def test_an_assignment_is_captured_once(backend):
    def assign(cache, new, flag):
        cache[0, :, 0] = new
        return new + 1

    with torch_glow.settings(blocklist=["aten::copy_"]):
        lowered = torch_glow.lower(Function(assign), inputs(), torch_glow.getGlowBackendName())
    cache, *others = inputs()
    with compiled():
        lowered(cache, *others)
    assert cache._version == 1


def add_and_branch(target, sign):
    target += 1
    result = UNFUSED(target)
    return result * 2 if (result * sign).sum() > 0 else result * 3


@pytest.mark.parametrize(
    "view_or_copy",
    [
        lambda x: x[:, :4].contiguous(),
        lambda x: x[:, :4].reshape(-1).chunk(2)[1],
        lambda x: torch.dropout(x[:, :4].flatten(), 0.5, False),
        lambda x: x.sum_to_size(1, 8),
    ],
)
def test_a_write_that_reaches_an_input_only_for_other_shapes_is_not_repeated(backend, view_or_copy):
    model = Function(lambda x, sign: add_and_branch(view_or_copy(x), sign))
    lowered = torch_glow.lower(model, (torch.randn(8, 8), torch.ones(1)), backend)
    ours = torch.randn(1, 8)
    theirs = ours.clone()
    with counting() as growth:
        assert_close([lowered(ours, -torch.ones(1)), ours], [model(theirs, -torch.ones(1)), theirs])
    assert growth["compiled_runs"] > 0


def test_nor_one_that_so_reaches_a_buffer(backend):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.zeros(8, 8))

        def forward(self, signs):
            rows = self.sums[: signs.size(0), :4].reshape(-1)
            return add_and_branch(rows, signs[0]) + self.sums.sum()

    model = Model()
    lowered = torch_glow.lower(model, torch.ones(3), backend)
    for signs in -torch.ones(1), torch.ones(1), torch.ones(3):
        with counting() as growth:
            assert_close(lowered(signs), model(signs))
        assert growth["compiled_runs"] > 0


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("own", torch.zeros(4, 1 << 17))

    def forward(self, cache):
        self.own[1] += 1
        cache[2] += self.own[1]
        return torch.special.i0e(cache[2, :3] - 1)


@pytest.mark.parametrize(
    "convert", [lambda m, x: torch.export.export(m, (x,)), lambda m, _: torch_glow.jit.script(m)]
)
@torch.no_grad()
def test_lowering_undoes_what_compiled_code_writes_in_place(backend, convert):
    ours, theirs = torch.zeros(2, 4, 1 << 17).unbind()
    lowered = torch_glow.lower(convert(Cached(), ours.clone()), ours, backend)
    assert not ours.any()
    with counting() as growth:
        assert_close([lowered(ours), ours], [Cached()(theirs), theirs])
    assert growth["compiled_runs"] > 0
