"""From a seed to a verdict."""

import contextlib
import dataclasses
from collections.abc import Sequence

from tools.fuzz.check import Verdict, check
from tools.fuzz.generate import generate
from tools.fuzz.program import Invalid, Way
from tools.fuzz.shrink import shrink


def try_seed(
    seed: int, backends: Sequence[str], strict: bool = False, dynamo: bool = False
) -> Verdict:
    """A fault comes with the smallest program found that shows it."""
    program = generate(seed)
    if dynamo:
        program = dataclasses.replace(program, way=Way.COMPILE)
    try:
        verdict = check(program, backends, strict)
    except Invalid:
        return Verdict()
    if not verdict.fault:
        return verdict
    small = shrink(program, lambda candidate: bool(check(candidate, backends, strict).fault))
    fault = f"{verdict.fault} (not on every try)"
    with contextlib.suppress(Invalid):
        fault = check(small, backends, strict).fault or fault
    return Verdict(f"seed {seed}: {fault}\n{small}")
