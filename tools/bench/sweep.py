"""Looks for calls that torch_glow makes slower, and prints the worst first.

Each way in is timed beside what would run without it, in one process and in alternating rounds: the
pass beside the same TorchScript with fusion off, `lower` beside the module, and `torch.compile`
beside Dynamo with its eager backend. A gain is their time over ours. A row notes how many groups
PyTorch ran, if any.
"""

import argparse
import statistics
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torch_glow
from tools.bench import awkward, catalog, odd, operators
from tools.bench.command import chosen_workloads, count
from tools.bench.report import duration, ratio
from tools.bench.worker import WARM_UP_CALLS, median_time
from tools.bench.workloads import Built, Workload

SWEPT = operators.WORKLOADS | odd.WORKLOADS | awkward.WORKLOADS
SLOWEST_ALLOWED = 1 / 1.05
# The relative L2 distance from PyTorch's answer. Quantized codes may differ by one at a tie.
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.quint8: 1e-2, torch.float32: 1e-4}
DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]


@dataclass
class Side:
    call: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


def script_of(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """A function that no executor has seen, since copies of a module share their plans."""
    if not isinstance(module, torch.jit.ScriptModule):
        return torch_glow.jit.trace(module, inputs, check_trace=False)
    return partial(torch._C._create_function_from_graph("f", module.graph.copy()), module._c)


def through_pass(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Side, Side]:
    off, on = (partial(script_of(module, inputs), *inputs) for _ in range(2))
    return Side(off), Side(on, partial(torch_glow.settings, fusion=True))


def through_lower(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Side, Side]:
    lowered = torch_glow.lower(module, inputs, torch_glow.getGlowBackendName())
    return Side(partial(module, *inputs)), Side(partial(lowered, *inputs))


def through_compile(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Side, Side]:
    torch.compiler.reset()
    off, on = (torch.compile(module, backend=name, dynamic=False) for name in ("eager", "glow"))
    return Side(partial(off, *inputs)), Side(partial(on, *inputs))


WAYS = {"pass": through_pass, "lower": through_lower, "compile": through_compile}


def converted(workload: Workload, dtype: torch.dtype) -> Built | None:
    """With this dtype in place of float32. None if that changes nothing, or PyTorch lacks it."""
    module, inputs = workload.build()
    if dtype == torch.float32:
        return module, inputs
    has_weights = bool(module.state_dict())
    if dtype.is_floating_point and has_weights:
        module.to(dtype)
    elif has_weights or not any(x.dtype == torch.float32 for x in inputs):
        return None

    def convert(x: Tensor) -> Tensor:
        return x.to(dtype) if dtype.is_floating_point else (x.abs() * 30 + 1).to(dtype)

    inputs = tuple(convert(x) if x.dtype == torch.float32 else x for x in inputs)
    try:
        module(*inputs)
    except (RuntimeError, TypeError):
        return None
    return module, inputs


def check(ours: Any, theirs: Any, tolerance: float) -> None:
    for pair in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        actual, expected = (
            (x.dequantize() if x.is_quantized else x).double().nan_to_num(0, 0, 0) for x in pair
        )
        allowed = max(tolerance, TOLERANCES.get(pair[1].dtype, 0))
        error, size = (actual - expected).norm(), expected.norm()
        if actual.shape != expected.shape or not error <= allowed * size:
            raise RuntimeError(f"the answer is wrong, at a distance of {error / size:.1e}")


def warm_up(off: Side, on: Side, tolerance: float) -> str:
    """Checks the answer, and returns the row's note."""
    answers = []
    for side in (off, on):
        with side.context():
            for _ in range(WARM_UP_CALLS):
                before = torch_glow.stats()
                answer = side.call()
        answers.append(answer)
    check(answers[1], answers[0], tolerance)
    runs, fallbacks = (
        torch_glow.stats()[k] - before[k] for k in ("compiled_runs", "fallback_runs")
    )
    return "" if runs and not fallbacks else f"{runs} groups compiled, {fallbacks} left to PyTorch"


def race(sides: tuple[Side, Side], rounds: int, seconds: float) -> list[float]:
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for side, own in zip(sides, times, strict=True):
            with side.context():
                own.append(median_time(side.call, seconds, least=1))
    return [statistics.median(own) for own in times]


@dataclass(frozen=True)
class Row:
    labels: tuple[str, ...]
    off: float
    on: float
    note: str

    @property
    def gain(self) -> float:
        return self.off / self.on

    def __str__(self) -> str:
        name, dtype, way = self.labels
        figures = f"{duration(self.off):>9} | {duration(self.on):>9} | {ratio(self.gain):>7}"
        return f"| {name:28} | {dtype:8} | {way:7} | {figures} | {self.note} |"


def measure(workload: Workload, dtype: str, way: str, options: argparse.Namespace) -> Row | None:
    if not (built := converted(workload, getattr(torch, dtype))):
        return None
    if way == "compile" and isinstance(built[0], torch.jit.ScriptModule):
        return None  # Dynamo refuses it.
    sides = WAYS[way](*built)
    narrowest = torch.quint8 if workload.suite == "quantized" else getattr(torch, dtype)
    note = warm_up(*sides, TOLERANCES.get(narrowest, 1e-9))
    off, on = race(sides, options.rounds, options.seconds)
    return Row((workload.name, dtype, way), off, on, note)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.sweep", description=__doc__)
    add = parser.add_argument
    suites = list(dict.fromkeys(workload.suite for workload in SWEPT.values()))
    add("-w", "--workloads", nargs="+", default=suites, help=f"names, patterns or suites: {suites}")
    add("-d", "--dtypes", nargs="+", choices=DTYPES, default=DTYPES[:1])
    add("-e", "--ways", nargs="+", choices=WAYS, default=["pass", "lower"])
    add("-b", "--backend", default="CPU")
    add("-t", "--threads", type=count, default=torch.get_num_threads())
    add("--rounds", type=count, default=3)
    add("--seconds", type=float, default=0.01, help="the length of one side's round")
    return parser


@torch.no_grad()
def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    workloads = chosen_workloads(parser, options.workloads, catalog.ALL | SWEPT)
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    torch_glow.setGlowBackend(options.backend)

    rows, failures = [], 0
    for case in [(w, d, way) for w in workloads for d in options.dtypes for way in options.ways]:
        try:
            row = measure(*case, options)
        except Exception as error:  # One failure leaves the rest of the table valid.
            failures += 1
            print(f"{case[0].name} {case[1]} {case[2]} FAILED: {error}", file=sys.stderr)
            continue
        if row:
            rows.append(row)
            print(row, file=sys.stderr, flush=True)
    print("\n| workload | dtype | way in | off | on | gain | |\n" + "| --- " * 7 + "|")
    print(*sorted(rows, key=lambda row: row.gain), sep="\n")
    if rows:
        mean = statistics.geometric_mean(row.gain for row in rows)
        slower = sum(row.gain < SLOWEST_ALLOWED for row in rows)
        print(f"\nGeomean {ratio(mean)}. {slower} of {len(rows)} are over 5% slower.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
