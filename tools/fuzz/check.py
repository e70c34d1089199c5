"""Runs a program on each backend, and compares all that a caller can observe with eager."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import torch_glow
from tools.fuzz.program import Eager, Invalid, Program, Way, storage_of

NOISY_RUNS = 8
NOISE_MARGIN = 4


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    compiled: bool = False  # Whether the backends ran every group of every call.


def script(program: Program) -> torch.jit.ScriptModule:
    # Instances of one class would share their first `forward`.
    class Scripted(torch.jit.ScriptModule):
        def __init__(self) -> None:
            super().__init__()
            for spec in program.inputs:
                if spec.is_weight:
                    self.register_buffer(spec.name, spec.make(0))
            self.define(program.source())

    return Scripted().eval()


def through_dynamo(program: Program, backend: str) -> Callable[..., Any]:
    names = {"torch": torch}
    exec(program.source(), names)
    module = type("Plain", (torch.nn.Module,), {"forward": names["forward"]})()
    for spec in program.inputs:
        if spec.is_weight:
            module.register_parameter(spec.name, torch.nn.Parameter(spec.make(0), False))
    torch.compiler.reset()
    return torch.compile(module, backend=backend)


def describe(tensors: list[Tensor], index: int) -> dict[str, object]:
    """All but the values. Strides that address nothing are left out."""
    tensor = tensors[index]
    facts: dict[str, object] = {"dtype": tensor.dtype, "shape": list(tensor.shape)}
    if tensor.numel():
        extents = zip(tensor.stride(), tensor.shape, strict=True)
        facts["strides"] = [stride if extent > 1 else None for stride, extent in extents]
        shares = [t.numel() > 0 and storage_of(t) == storage_of(tensor) for t in tensors]
        first = shares.index(True)
        facts["alias and offset"] = first, tensor.data_ptr() - tensors[first].data_ptr()
    return facts


class Expectation:
    """Eager's arguments after one call, followed by its results."""

    def __init__(self, program: Program, run: int) -> None:
        self.program, self.run = program, run
        self.names = [*program.arguments, *program.outputs]
        self.eager = Eager.run(program, run)
        self.tensors = [self.eager.values[name] for name in self.names]

    def fresh_arguments(self) -> list[Tensor]:
        return [spec.make(self.run) for spec in self.program.inputs if not spec.is_weight]

    @cached_property
    def noisy_runs(self) -> list[Eager]:
        noise = torch.Generator().manual_seed(0)
        return [Eager.run(self.program, self.run, noise) for _ in range(NOISY_RUNS)]

    def tolerance(self, name: str) -> Tensor:
        """For each element, a few times as far as rounding errors along the way can move it."""
        expected = self.eager.values[name].double()
        moved = torch.stack([(run.values[name] - expected).abs() for run in self.noisy_runs])
        return NOISE_MARGIN * moved.nan_to_num(torch.inf, torch.inf).amax(0)

    def difference(self, tensors: list[Tensor]) -> str | None:
        for index, name in enumerate(self.names):
            facts = describe(tensors, index)
            for key, wanted in describe(self.tensors, index).items():
                if facts[key] != wanted:
                    return f"{name} has {key} {facts[key]}, not {wanted}"
            actual, expected = tensors[index], self.tensors[index]
            wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
            if wrong.any() and not self.eager.is_exact(name):
                distance = (actual.double() - expected.double()).abs()
                wrong &= ~(distance <= self.tolerance(name))
            if wrong.any():
                place = tuple(wrong.nonzero()[0].tolist())
                return (
                    f"{name}{list(place)} is {actual[place].item()}, not {expected[place].item()}"
                    f" ({int(wrong.sum())} of {wrong.numel()} elements differ)"
                )
        return None


def first_difference(
    program: Program, calls: list[Expectation], lower_to: str | None, dynamo_backend: str = "glow"
) -> str | None:
    module = (
        through_dynamo(program, dynamo_backend) if program.way == Way.COMPILE else script(program)
    )
    try:
        if lower_to:
            module = torch_glow.lower(module, calls[0].fresh_arguments(), backend=lower_to)
        for number, call in enumerate(calls):
            arguments = call.fresh_arguments()
            if difference := call.difference([*arguments, *module(*arguments)]):
                return f"call {number}: {difference}"
    except RuntimeError as error:
        return f"raised {error}"
    return None


def front_end_agrees(program: Program, calls: list[Expectation]) -> bool:
    """Its own rewrites, such as dropping `x * 1`, can change what aliases what."""
    with torch_glow.settings(fusion=True, strict=False):
        torch_glow.setMinFusionGroupSize(1_000_000)
        return first_difference(program, calls, None, "aot_eager") is None


@torch.no_grad()
def check(program: Program, backends: Sequence[str], strict: bool = False) -> Verdict:
    """Raises Invalid for a program that decides nothing. With `strict`, a fallback is a fault."""
    calls = [Expectation(program, run) for run in program.runs]
    compiled = True
    for backend in backends:
        before = torch_glow.stats()
        with torch_glow.settings(fusion=program.way == Way.PASS, backend=backend, strict=strict):
            difference = first_difference(
                program, calls, backend if program.way == Way.LOWER else None
            )
        after = torch_glow.stats()
        if difference and not front_end_agrees(program, calls):
            raise Invalid("the front end differs from eager without us")
        if difference:
            return Verdict(f"{backend}, {difference}")
        compiled &= after["compiled_runs"] >= before["compiled_runs"] + len(calls)
        compiled &= after["fallback_runs"] == before["fallback_runs"]
    return Verdict(compiled=compiled)
