"""A straight-line program that is both Python and TorchScript, and its meaning in eager."""

import enum
import re
from dataclasses import dataclass

import torch
from torch import Tensor

NAME = re.compile(r"\b[xvw]\d+\b")  # Inputs, computed values and weights.

# How far a correct result may be from eager's, relative to the sizes of the numbers involved.
NOISE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Invalid(Exception):
    """The program raises in eager, or has no single right answer."""


class Kind(enum.Enum):
    EXACT = enum.auto()  # Equal operands give equal bits in every implementation.
    ROUNDED = enum.auto()  # Implementations differ by rounding.
    JUMPY = enum.auto()  # Exact, but discontinuous: its operands must be exact too.


class Way(enum.StrEnum):
    PASS = "the pass"
    LOWER = "lower"  # Weights are constants.
    COMPILE = "torch.compile"


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    order: tuple[int, ...]  # The axes in memory, outermost first.
    step: int = 1  # The innermost stride. Above 1, the first element is not aligned either.
    below: int | None = None  # For indices, their bound.


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    layouts: tuple[Layout, ...]  # One for each run.
    seed: int
    has_nan: bool = False

    @property
    def is_weight(self) -> bool:
        return self.name.startswith("w")

    def make(self, run: int) -> Tensor:
        layout = self.layouts[run]
        random = torch.Generator().manual_seed(self.seed)
        count = torch.Size(layout.shape).numel() * layout.step + layout.step - 1
        if layout.below is not None:
            data = torch.randint(max(layout.below, 1), (count,), generator=random)
        elif self.dtype.is_floating_point:
            data = torch.randn(count, generator=random, dtype=torch.float64)
            if self.seed % 3 == 0:  # Ties and zeros.
                data = (data * 4).round() / 4
            if self.has_nan:
                data[self.seed % 7 :: 23] = torch.nan
        else:
            low, high = (0, 2) if self.dtype == torch.bool else (-9, 10)
            data = torch.randint(low, high, (count,), generator=random)
        data = data.to(self.dtype)[layout.step - 1 :: layout.step]
        stored = data.view([layout.shape[axis] for axis in layout.order])
        return stored.permute([layout.order.index(axis) for axis in range(len(layout.shape))])


@dataclass(frozen=True)
class Step:
    name: str
    code: str
    kind: Kind

    @property
    def operands(self) -> list[str]:
        return NAME.findall(self.code)

    @property
    def writes(self) -> bool:
        """An in-place step is a method call on its first operand, or on a view of it."""
        return "_(" in self.code


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    runs: tuple[int, ...]  # Which of the inputs' layouts to call it with, in order.
    way: Way

    @property
    def arguments(self) -> list[str]:
        return [spec.name for spec in self.inputs if not spec.is_weight]

    def source(self) -> str:
        lines = [f"{step.name} = {step.code}" for step in self.steps]
        body = "\n    ".join([*lines, f"return ({', '.join(self.outputs)},)"])
        body = re.sub(r"\bw\d+\b", r"self.\g<0>", body)
        return f"def forward({', '.join(['self', *self.arguments])}):\n    {body}\n"

    def __str__(self) -> str:
        lines = [f"# Through {self.way}"]
        for spec in self.inputs:
            tensors = [spec.make(run) for run in self.runs]
            calls = "; ".join(f"{list(t.shape)} strides {list(t.stride())}" for t in tensors)
            lines.append(f"# {spec.name}: {spec.dtype}{' with NaNs' * spec.has_nan} {calls}")
        return "\n".join([*lines, self.source()])


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


def magnitude(tensor: Tensor) -> float:
    finite = tensor.double().nan_to_num(0, 0, 0)
    return finite.square().mean().sqrt().item() if finite.numel() else 0


class Eager:
    """Runs steps one at a time, and knows which tensors depend on the implementation's rounding.

    With `noise`, it disturbs each of those as another implementation might.
    """

    def __init__(self, noise: torch.Generator | None = None) -> None:
        self.values: dict[str, Tensor] = {}
        self._rounded: set[int] = set()
        self._noise = noise

    @classmethod
    def run(cls, program: Program, run: int, noise: torch.Generator | None = None) -> "Eager":
        eager = cls(noise)
        eager.values = {spec.name: spec.make(run) for spec in program.inputs}
        for step in program.steps:
            eager.execute(step)
        return eager

    def is_exact(self, name: str) -> bool:
        return storage_of(self.values[name]) not in self._rounded

    def execute(self, step: Step) -> Tensor:
        operands = [self.values[name] for name in step.operands]
        storages = [storage_of(operand) for operand in operands]
        exact = self._rounded.isdisjoint(storages)
        if step.kind == Kind.JUMPY and not exact:
            raise Invalid("a discontinuity would magnify rounding")
        if step.writes and (overlaps_itself(operands[0]) or storages[0] in storages[1:]):
            raise Invalid("the result depends on the order of the writes")
        try:
            result = eval(step.code, {"torch": torch}, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise Invalid(str(error)) from error
        is_new = step.writes or storage_of(result) not in storages
        if is_new and not result.is_floating_point() and not exact:
            raise Invalid("an integer would depend on rounding")
        if is_new and result.is_floating_point() and (step.kind == Kind.ROUNDED or not exact):
            self._rounded.add(storage_of(result))
            if self._noise:
                # The partial sums of n terms are about sqrt(n) times as large as one.
                terms = operands[0].numel() // max(result.numel(), 1) if ".sum(" in step.code else 1
                sizes = [magnitude(result), *(magnitude(x) * terms**0.5 for x in operands)]
                scale = result.double().abs() + max(sizes)
                shake = torch.randn(result.shape, generator=self._noise) * NOISE[result.dtype]
                result.add_((scale * shake).nan_to_num(0, 0, 0))
        self.values[step.name] = result
        return result
