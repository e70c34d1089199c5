"""Compiled optimizer steps, and other graphs that write to their inputs."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.profiler import profile
from torch.testing import assert_close

import torch_glow
from observing import compiled, counting, scripted, traced
from torch_glow._explain import observe

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

# Under a vector, between whole vectors, and enough for two threads.
SHAPES = [(), (7,), (33, 5), (301, 437)]
OPTIMIZERS = {
    "sgd": partial(optim.SGD, momentum=0.9, weight_decay=0.1, nesterov=True),
    "adam": partial(optim.Adam, amsgrad=True),
    "adamw": optim.AdamW,
    "rmsprop": partial(optim.RMSprop, momentum=0.5),
}


def twins(make, **options):
    """Two optimizers, with equal parameters."""
    values = [torch.randn(shape) for shape in SHAPES]
    return [make([nn.Parameter(value.clone()) for value in values], **options) for _ in range(2)]


def parameters(optimizer):
    return optimizer.param_groups[0]["params"]


def set_gradients(*optimizers):
    for group in zip(*map(parameters, optimizers), strict=True):
        gradient = torch.randn_like(group[0])
        for parameter in group:
            parameter.grad = gradient.clone()


def assert_same_state(ours, theirs):
    assert_close(parameters(ours), parameters(theirs))
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_group_and_follows_eager(backend, name, foreach):
    ours, theirs = twins(OPTIMIZERS[name], lr=0.01, foreach=foreach)
    step = torch.compile(ours.step, backend="glow")
    for _ in range(4):
        set_gradients(ours, theirs)
        with compiled():
            report = observe(step)[1]
        theirs.step()
        assert_same_state(ours, theirs)
    assert len(report.groups) == 1
    assert not report.leftovers
    if backend == "CPU":  # One for each parameter, and one for its count of steps.
        assert len(report.kernels) <= 2 * len(SHAPES)


@pytest.mark.parametrize(
    ("name", "is_tensor", "foreach"),
    [(name, False, foreach) for name in OPTIMIZERS for foreach in (False, True)]
    + [("sgd", True, False), ("adamw", True, False)],
)
def test_a_schedule_needs_no_graph_or_plan_per_step(cpu_backend, name, is_tensor, foreach):
    ours, theirs = twins(OPTIMIZERS[name], lr=0.01, foreach=foreach)
    if is_tensor:
        ours.param_groups[0]["lr"] = torch.tensor(0.01)
    schedules = [optim.lr_scheduler.OneCycleLR(each, 0.01, 20) for each in (ours, theirs)]
    step = torch.compile(ours.step, backend="glow")

    def take_steps(count):
        for _ in range(count):
            set_gradients(ours, theirs)
            step()
            theirs.step()
            for schedule in schedules:
                schedule.step()

    take_steps(3)
    with compiled() as growth, torch.compiler.set_stance("fail_on_recompile"):
        take_steps(4)
    assert growth["plans_compiled"] == 0
    assert_same_state(ours, theirs)


def test_gradients_are_clipped_by_a_backend(backend):
    def clip_and_step(optimizer):
        nn.utils.clip_grad_norm_(parameters(optimizer), 1.0, foreach=True)
        optimizer.step()

    ours, theirs = twins(optim.SGD, lr=1.0)
    set_gradients(ours, theirs)
    with compiled():
        report = observe(lambda: torch.compile(clip_and_step, backend="glow")(ours))[1]
    clip_and_step(theirs)
    assert not report.leftovers
    assert_same_state(ours, theirs)


def test_a_step_allocates_and_copies_nothing(cpu_backend):
    ours, _ = twins(optim.AdamW)
    step = torch.compile(ours.step, backend="glow")
    set_gradients(ours)
    for _ in range(2):
        step()
    with compiled(), profile(profile_memory=True) as profiler:
        step()
    assert "aten::copy_" not in {event.name for event in profiler.events()}
    assert all(event.cpu_memory_usage <= 0 for event in profiler.events())


def test_a_step_between_forward_and_backward_is_noticed(backend):
    ours, _ = twins(optim.Adam)
    set_gradients(ours)
    step = torch.compile(ours.step, backend="glow")
    step()
    loss = parameters(ours)[-1].square().sum()
    with compiled():
        step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def grow(a, b):
    return a.mul_(2).add_(b)


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    return b.copy_(kept)


def reverse(a, b):
    return a.copy_(a.flip(0) + b)


def shift(a, b):
    return a.copy_(a.roll(1) - b)


def centre(a, b):
    return a.sub_(a.mean() + b)


def add_first(a, b):
    return a.add_(a[0].clone() * b)


def read_old_value_later(a, b):
    old = a * 1
    a.add_(b)
    return old * a.sum()


def give_old_value(a, b):
    old = a.clone()
    a.add_(b)
    return old, a * 2


def overwrite(a, b):
    return a.copy_(b * 3)


def write_half(a, b):
    return a[::2].add_(b[::2])


WRITERS = [grow, swap, reverse, shift, centre, add_first, read_old_value_later, give_old_value]


@pytest.mark.parametrize("function", [*WRITERS, overwrite, write_half])
@torch.no_grad()
def test_a_write_never_changes_what_is_still_to_be_read(backend, function):
    torch_glow.enableFusionPass()
    for make in (
        lambda: torch.randn(1),
        lambda: torch.randn(77),
        lambda: torch.randn(200_003),
        lambda: torch.randn(37, 19).t(),
        lambda: torch.randn(40, 21)[:, 2:],
    ):
        ours = make(), torch.randn(make().shape)
        theirs = [x.clone() for x in ours]
        fused = traced(function, make(), theirs[1].clone())
        with compiled():
            actual = fused(*ours)
        assert_close([actual, *ours], [function(*theirs), *theirs], atol=1e-3, rtol=1e-4)


def test_a_failed_check_leaves_inputs_to_pytorch_unchanged(backend):
    def count_and_pick(counts, index):
        return counts.add_(1).index_select(0, index)

    torch_glow.enableFusionPass()
    counts = torch.zeros(100)
    with counting() as growth, pytest.raises(RuntimeError, match="out of range"):
        scripted(count_and_pick)(counts, torch.tensor([100]))
    assert growth["fallback_runs"] == 1
    assert counts.eq(1).all()


def test_memory_that_is_copied_on_write_is_not_shared_by_a_write(backend):
    torch_glow.enableFusionPass()
    original = torch.ones(100)
    lazy = torch._lazy_clone(original)
    with compiled():
        scripted(grow)(lazy, torch.ones(100))
    assert original.eq(1).all()
    assert lazy.eq(3).all()
