"""A slice of the random programs that `make fuzz` runs, and tests of the checker itself."""

from dataclasses import replace

import pytest
import torch

from tools.fuzz.campaign import try_seed
from tools.fuzz.check import Expectation, check
from tools.fuzz.generate import generate
from tools.fuzz.program import Input, Kind, Layout, Program, Step, Way
from tools.fuzz.shrink import shrink

SEEDS_PER_TEST = 50


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
def test_backends_agree_with_eager(first, backends):
    verdicts = [try_seed(seed, backends) for seed in range(first, first + SEEDS_PER_TEST)]
    faults = [verdict.fault for verdict in verdicts if verdict.fault]
    assert not faults, "\n".join(faults)
    assert sum(verdict.compiled for verdict in verdicts) >= 0.8 * SEEDS_PER_TEST


def test_torch_compile_agrees_with_eager(backends, fresh_dynamo):
    verdicts = [try_seed(seed, backends[-1:], dynamo=True) for seed in range(20)]
    faults = [verdict.fault for verdict in verdicts if verdict.fault]
    assert not faults, "\n".join(faults)
    assert sum(verdict.compiled for verdict in verdicts) >= 12


@pytest.mark.parametrize(
    ("code", "kind", "dtype", "layout"),
    [
        ("torch.stack([x0, x0], 1)", Kind.EXACT, torch.float32, Layout((8, 5, 7, 2), (0, 2, 3, 1))),
        (
            "torch.ops.aten.scaled_dot_product_attention("
            "x0.nan_to_num(), x0.nan_to_num(), x0.nan_to_num())",
            Kind.ROUNDED,
            torch.float32,
            Layout((8, 2, 1), (2, 1, 0)),
        ),
        (
            "torch.batch_norm(x0, x0.contiguous()[0, :, 0, 0], None, None, None,"
            " True, 0.0, 0.1, False)",
            Kind.ROUNDED,
            torch.float32,
            Layout((1, 6, 3, 3), (2, 3, 0, 1)),
        ),
        ("x0.clamp(-1, 2)", Kind.EXACT, torch.uint8, Layout((33,), (0,))),
    ],
)
def test_shrunk_findings(code, kind, dtype, layout, backends):
    inputs, steps = (Input("x0", dtype, (layout,), seed=1),), (Step("v0", code, kind),)
    assert check(Program(inputs, steps, ("v0",), (0,), way=Way.PASS), backends).fault is None


def test_a_seed_always_gives_the_same_program():
    assert generate(7) == generate(7) != generate(8)


PROGRAM = Program(
    inputs=(Input("x0", torch.float32, (Layout((3, 4), (0, 1)),), seed=1),),
    steps=(
        Step("v0", "x0.relu_()", Kind.EXACT),
        Step("v1", "v0.t()", Kind.EXACT),
        Step("v2", "v1.sin()", Kind.ROUNDED),
    ),
    outputs=("v1", "v2"),
    runs=(0,),
    way=Way.PASS,
)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda x, view, sine: [x, view, sine * (1 + 1e-7)], None),
        (lambda x, view, sine: [x, view, sine * (1 + 1e-4)], "elements differ"),
        (lambda x, view, sine: [x, view, sine * torch.nan], "is nan"),
        (lambda x, view, sine: [x.mul_(1 + 1e-7), view, sine], "x0["),
        (lambda x, view, sine: [x, view, sine.double()], "dtype"),
        (lambda x, view, sine: [x, view, sine.contiguous()], "strides"),
        (lambda x, view, sine: [x, view.clone(), sine], "alias"),
    ],
)
def test_the_checker_sees_each_kind_of_difference(spoil, complaint):
    difference = Expectation(PROGRAM, 0).difference(spoil(*Expectation(PROGRAM, 0).tensors))
    assert complaint in difference if complaint else difference is None


def test_shrinking_keeps_only_the_step_at_fault():
    small = shrink(replace(PROGRAM, way=Way.LOWER), lambda program: "sin" in program.source())
    assert [step.code for step in small.steps] == ["x0.sin()"]
    assert small.outputs == ("v2",)
    assert small.way == Way.PASS
