"""Makes a failing program smaller for as long as it keeps failing."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from tools.fuzz.program import Eager, Input, Invalid, Layout, Program, Step, Way


def without(items: tuple, index: int) -> tuple:
    return items[:index] + items[index + 1 :]


def pruned(program: Program) -> Program:
    """Drops the pure steps and the inputs that nothing reads."""
    used, steps = set(program.outputs), []
    for step in reversed(program.steps):
        if step.writes or step.name in used:
            steps.insert(0, step)
            used.update(step.operands)
    inputs = tuple(spec for spec in program.inputs if spec.name in used)
    return replace(program, inputs=inputs, steps=tuple(steps))


def bypassed(program: Program, gone: Step, name: str) -> Program:
    """Without one step, whose users read `name` instead."""
    steps = [
        replace(step, code=re.sub(rf"\b{gone.name}\b", name, step.code))
        for step in program.steps
        if step != gone
    ]
    outputs = [name if output == gone.name else output for output in program.outputs]
    return replace(program, steps=tuple(steps), outputs=tuple(outputs))


def contiguous(layout: Layout) -> Layout:
    return replace(layout, order=tuple(range(len(layout.shape))), step=1)


def as_input(program: Program, step: Step) -> Input:
    """An input with the shapes and dtype of the step's result."""
    values = {run: Eager.run(program, run).values[step.name] for run in program.runs}
    first = values[program.runs[0]]
    shapes = [tuple(values.get(run, first).shape) for run in range(max(program.runs) + 1)]
    layouts = tuple(contiguous(Layout(shape, ())) for shape in shapes)
    return Input(f"x{1000 + int(step.name[1:])}", first.dtype, layouts, seed=1)


def candidates(program: Program) -> Iterator[Program]:
    for field in ("runs", "outputs"):
        items = getattr(program, field)
        for index in range(len(items) if len(items) > 1 else 0):
            yield replace(program, **{field: without(items, index)})
    for step in reversed(program.steps):
        for name in dict.fromkeys(step.operands):
            if not name.startswith("w"):
                yield bypassed(program, step, name)
        fresh = as_input(program, step)
        yield replace(bypassed(program, step, fresh.name), inputs=(*program.inputs, fresh))
    for spec in program.inputs:
        plain = replace(spec, layouts=tuple(map(contiguous, spec.layouts)))
        for simpler in (plain, replace(spec, has_nan=False)):
            if simpler != spec:
                inputs = tuple(simpler if other == spec else other for other in program.inputs)
                yield replace(program, inputs=inputs)
    if program.way == Way.LOWER:
        yield replace(program, way=Way.PASS)


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    def still_fails(candidate: Program) -> bool:
        try:
            return fails(candidate)
        except Invalid:
            return False

    while smaller := next(filter(still_fails, map(pruned, candidates(program))), None):
        program = smaller
    return program
