"""Draws a program from a seed, one step at a time, keeping the steps that eager accepts."""

import math
import random
import re
from collections.abc import Callable, Sequence

import torch

from tools.fuzz.program import Eager, Input, Invalid, Layout, Program, Step, Way
from tools.fuzz.templates import FAMILIES

RUNS = 3  # The second shape turns sizes into run-time arguments, and the third uses them.
MOST_STEPS = 10
MOST_ELEMENTS = 100_000
EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 64, 67, 130, 515]
FLOATS = [torch.float32] * 8 + [torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]

Shape = Sequence[int]


class Generator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.runs = [Eager() for _ in range(RUNS)]
        self.inputs: list[Input] = []
        self.steps: list[Step] = []
        self.pool: list[str] = []  # What a step may read or write.
        self.has_nan = self.chance(0.05)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def shapes(self, name: str) -> list[torch.Size]:
        return [run.values[name].shape for run in self.runs]

    def dtype(self, name: str) -> torch.dtype:
        return self.runs[0].values[name].dtype

    def add_input(
        self,
        shapes: list[Shape],
        dtype: torch.dtype,
        weight: bool = False,
        finite: bool = False,
        bounds: Sequence[int | None] = (None,) * RUNS,
    ) -> str:
        rank = len(shapes[0])
        order = list(range(rank))
        if self.chance(0.15):
            self.random.shuffle(order)
        elif rank == 4 and self.chance(0.2):
            order = [0, 2, 3, 1]
        step = 2 if self.chance(0.1) else 1
        layouts = [
            Layout(tuple(shape), tuple(order), step, bound)
            for shape, bound in zip(shapes, bounds, strict=True)
        ]
        name = f"{'w' if weight and len(set(layouts)) == 1 else 'x'}{len(self.inputs)}"
        seed = self.random.getrandbits(31)
        spec = Input(name, dtype, tuple(layouts), seed, self.has_nan and not (weight or finite))
        self.inputs.append(spec)
        for index, run in enumerate(self.runs):
            run.values[name] = spec.make(index)
        return name

    def first_shapes(self) -> list[Shape]:
        rank = self.random.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5])
        limit = self.random.choice([300, 3_000, 3_000, MOST_ELEMENTS // 2])
        varies = [self.chance(0.15 if axis == 1 else 0.5) for axis in range(rank)]
        while True:
            extents = [*EXTENTS, 0] if self.chance(0.05) else EXTENTS
            fixed = self.random.choices(extents, k=rank)
            shapes = [
                [
                    self.random.choice(extents) if v else n
                    for n, v in zip(fixed, varies, strict=True)
                ]
                for _ in range(RUNS)
            ]
            if all(math.prod(max(n, 1) for n in shape) <= limit for shape in shapes):
                return shapes

    def try_step(self) -> None:
        families, shares = zip(*FAMILIES, strict=True)
        family = self.random.choices(families, shares)[0]
        kind, template = self.random.choice([(k, t) for k in family for t in family[k]])
        x = self.pool[-1] if self.chance(0.6) else self.random.choice(self.pool)
        known_inputs = len(self.inputs)
        try:
            draw = Draw(self, x)
            code = re.sub(r"{(\w+)}", lambda hole: str(getattr(draw, hole[1])()), template)
            step = Step(f"v{len(self.steps)}", code, kind)
            for run in self.runs:
                if run.execute(step).numel() > MOST_ELEMENTS:
                    raise Invalid("too slow")
            if len({len(shape) for shape in self.shapes(step.name)}) > 1:
                raise Invalid("its rank depends on the sizes")
        except (Invalid, IndexError):  # The latter: the operand lacks an axis that is drawn on.
            del self.inputs[known_inputs:]
            return
        self.steps.append(step)
        self.pool.append(step.name)

    def program(self) -> Program:
        self.pool.append(self.add_input(self.first_shapes(), self.random.choice(DTYPES + FLOATS)))
        length = self.random.randint(1, MOST_STEPS)
        while len(self.steps) < length:
            self.try_step()
        used = {name for step in self.steps for name in step.operands}
        outputs = [s.name for s in self.steps if s.name not in used or self.chance(0.1)]
        runs = tuple(range(RUNS))
        return Program(
            tuple(self.inputs),
            tuple(self.steps),
            tuple(outputs),
            runs,
            Way.LOWER if self.chance(0.3) else Way.PASS,
        )


class Draw:
    """Each public method fills the placeholder of its name, for a step on the value `x`."""

    def __init__(self, generator: Generator, x: str) -> None:
        self._generator = generator
        self._random = generator.random
        self._choice = generator.random.choice
        self._x = x
        self._shapes = generator.shapes(x)
        self._rank = len(self._shapes[0])
        self._dim = self._random.randrange(max(self._rank, 1))

    def _fresh(
        self, shape: Callable[[Shape], Shape], dtype: torch.dtype | None = None, **options: object
    ) -> str:
        shapes = [shape(own) for own in self._shapes]
        if max(map(math.prod, shapes)) > MOST_ELEMENTS:
            raise Invalid("too slow")
        return self._generator.add_input(shapes, dtype or self._generator.dtype(self._x), **options)

    def _weight(self, shape: Callable[[Shape], Shape], finite: bool = False) -> str:
        return self._fresh(shape, weight=self._generator.chance(0.75), finite=finite)

    def _filters(self, shape: Callable[[Shape], Shape]) -> str:
        # Eager's own convolutions disagree about a NaN weight that lies over the padding.
        return self._weight(shape, finite=True)

    def _indices(self, shape: Callable[[Shape], Shape]) -> str:
        return self._fresh(shape, torch.int64, bounds=[own[self._dim] for own in self._shapes])

    def _broadcastable(self) -> Callable[[Shape], Shape]:
        first = self._choice([0, self._random.randint(0, self._rank)])
        ones = [self._generator.chance(0.3) for _ in range(self._rank)]
        return lambda own: [1 if ones[axis] else own[axis] for axis in range(first, self._rank)]

    # Tensors.

    def x(self) -> str:
        return self._x

    def y(self) -> str:
        """Any value, or a new input that broadcasts with x."""
        if self._generator.chance(0.5):
            return self._choice(self._generator.pool)
        dtype = self._choice(DTYPES) if self._generator.chance(0.25) else None
        return self._fresh(self._broadcastable(), dtype, weight=self._generator.chance(0.4))

    def constant(self) -> str:
        """A weight that broadcasts with x, unless its shape would vary."""
        return self._fresh(self._broadcastable(), weight=True)

    def like(self) -> str:
        """A value of x's shape and dtype."""
        shapes, dtype = self._generator.shapes, self._generator.dtype
        same = [
            name
            for name in self._generator.pool
            if shapes(name) == self._shapes and dtype(name) == dtype(self._x)
        ]
        return self._choice(same) if self._generator.chance(0.5) else self._fresh(list)

    def mask(self) -> str:
        return self._fresh(self._broadcastable(), torch.bool)

    def places(self) -> str:
        """Indices into `dim`, of x's shape."""
        return self._indices(list)

    def rows(self) -> str:
        """A vector of indices into `dim`."""
        count = self._choice(EXTENTS[:12])
        return self._indices(lambda own: [count])

    def table(self) -> str:
        width = self._choice(EXTENTS)
        return self._weight(lambda own: [own[self._dim], width])

    def row(self) -> str:
        return self._weight(lambda own: [own[-1]])

    def channel(self) -> str:
        return self._weight(lambda own: [own[1]])

    def variance(self) -> str:
        return f"{self.channel()}.abs()"

    def matrix(self) -> str:
        width = self._choice(EXTENTS)
        return self._weight(lambda own: [own[-1], width])

    # Lists of arguments.

    def linear(self) -> str:
        width = self._choice(EXTENTS)
        weight = self._weight(lambda own: [width, own[-1]])
        return f"{weight}, {self._weight(lambda own: [width]) if self.flag() else None}"

    def _groups(self) -> int:
        channels = math.gcd(*(own[1] for own in self._shapes))
        return max(self._choice([1, 1, channels, math.gcd(channels, 2)]), 1)

    def _convolution(self, groups: int, filters: int, window: list[int]) -> str:
        weight = self._filters(lambda own: [filters, own[1] // groups, *window])
        return f"{weight}, {self._weight(lambda own: [filters]) if self.flag() else None}"

    def conv(self) -> str:
        groups, axes = self._groups(), range(self._rank - 2)
        filters = groups * self._choice(EXTENTS[:21] if groups <= 2 else [1, 1, 2])
        size = self._choice([1, 1, 2, 3, 3, 3, 5, 7])
        window = [size if self._generator.chance(0.9) else self.count() for _ in axes]
        stride, dilation = [self.stride() for _ in axes], [self._choice([1, 1, 1, 2]) for _ in axes]
        padding = [self._choice([0, 1, size // 2, size // 2]) for _ in axes]
        operands = self._convolution(groups, filters, window)
        return f"{operands}, {stride}, {padding}, {dilation}, {groups}"

    def same_conv(self) -> str:
        """One that keeps x's shape."""
        groups, size = self._groups(), self._choice([1, 3, 3, 5])
        operands = self._convolution(groups, self._shapes[0][1], [size, size])
        return f"{operands}, 1, {size // 2}, 1, {groups}"

    def transposed_conv(self) -> str:
        shape = [self._choice(EXTENTS[:14]), self.count(), self.count()]
        weight = self._filters(lambda own: [own[1], *shape])
        return f"{weight}, None, {self.stride()}, {self._choice([0, 1])}"

    def pool(self) -> str:
        return f"[{self.count()}, {self.count()}], {self.stride()}, {self._choice([0, 1])}"

    def slices(self) -> str:
        choices = [":", ":", ":", "1:", ":-1", "::2", "1::3", ":3", "-2:"]
        return ", ".join(self._choice(choices) for _ in range(max(self._rank, 1)))

    # Plain values.

    def dim(self) -> int:
        """The same axis each time."""
        return self._dim

    def other_dim(self) -> int:
        return self._random.randint(-max(self._rank, 1), -1)

    def dims(self) -> list[int]:
        return sorted({self._dim, *(a for a in range(self._rank) if self._generator.chance(0.2))})

    def order(self) -> list[int]:
        return self._random.sample(range(self._rank), self._rank)

    def repeats(self) -> list[int]:
        return [self.stride() for _ in range(self._rank)]

    def borders(self) -> list[int]:
        return [self._choice([0, 1, 1, 2, 3, -1]) for _ in range(2 * self.stride())]

    def edge_padding(self) -> str:
        mode, amounts = self._choice(["reflect", "replicate", "circular"]), self.borders()
        # Eager wraps uninitialised memory around an axis that it has cropped too far.
        return f"{[abs(n) for n in amounts] if mode == 'circular' else amounts}, {mode!r}"

    def scalar(self) -> float:
        return self._choice([2, 3, -1, 0.5, -1.25, 0.1])

    def count(self) -> int:
        return self._choice([1, 2, 2, 3, 3])

    def stride(self) -> int:
        return self._choice([1, 1, 2])

    def end(self) -> int:
        return self._choice([0, -1])

    def flag(self) -> bool:
        return self._generator.chance(0.5)

    def floating(self) -> torch.dtype:
        return self._choice(FLOATS[-5:])

    def dtype(self) -> torch.dtype:
        return self._choice(DTYPES[-10:])


def generate(seed: int) -> Program:
    with torch.no_grad():
        return Generator(seed).program()
