"""Measures what comes before steady calls: the first result, new shapes, and the memory taken.

Each figure comes from a new process, which has imported PyTorch and holds the model before the
clock starts. `lower` and `pass` start from a traced model, and `module` lowers the Python one.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_glow
from tools.bench.catalog import ALL, folder_of
from tools.bench.command import count

WAYS = ("lower", "pass", "module")
SEEN_LENGTHS = (16, 23, 40, 9, 57)
NEW_LENGTHS = tuple(n for n in range(5, 129) if n not in SEEN_LENGTHS)
COMPARED_LENGTHS = (12, 30, 64, 100)
Inputs = tuple[Tensor, ...]


def traced_file(name: str) -> Path:
    return folder_of(ALL[name]) / "traced.pt"


def save_traced(name: str) -> None:
    module, inputs = ALL[name].build()
    torch.save(inputs, traced_file(name).with_suffix(".inputs"))
    torch_glow.jit.save(torch_glow.jit.trace(module, inputs, check_trace=False), traced_file(name))


def load(name: str, way: str) -> tuple[Any, Inputs]:
    if way == "module":
        return ALL[name].build()
    inputs = torch.load(traced_file(name).with_suffix(".inputs"))
    return torch_glow.jit.load(traced_file(name)), inputs


def compiled(model: Any, inputs: Inputs, way: str) -> Any:
    if way != "pass":
        return torch_glow.lower(model, inputs)
    torch_glow.enableFusionPass()
    return model


def seconds(model: Any, inputs: Inputs) -> float:
    start = time.perf_counter()
    model(*inputs)
    return time.perf_counter() - start


def tokens(length: int) -> Inputs:
    ids = torch.randint(1000, 20000, (1, length))
    return ids, (torch.arange(length) < length - 2).long()[None]


def first_result(name: str, way: str) -> float:
    model, inputs = load(name, way)
    start = time.perf_counter()
    compiled(model, inputs, way)(*inputs)
    return time.perf_counter() - start


def new_lengths(name: str, way: str) -> list[str]:
    """The extra time of a length's first call, and the speed of its later ones."""
    fast = compiled(load(name, way)[0], tokens(SEEN_LENGTHS[0]), way)
    for length in SEEN_LENGTHS:
        fast(*tokens(length))
    extras, with_code = [], 0
    for inputs in map(tokens, NEW_LENGTHS):
        before = torch_glow.stats()["kernels_compiled"]
        extras.append(seconds(fast, inputs) - min(seconds(fast, inputs) for _ in range(2)))
        with_code += torch_glow.stats()["kernels_compiled"] > before
    ratios = []
    for inputs in map(tokens, COMPARED_LENGTHS):
        fixed = compiled(load(name, way)[0], inputs, way)
        # The first call of each pair takes the caches back from the other model.
        pairs = [
            [min(seconds(f, inputs) for _ in range(3)) for f in (fast, fixed)] for _ in range(9)
        ]
        ratios.append(statistics.median(general / own for general, own in pairs))
    return [
        f"{statistics.median(extras) * 1e3:.1f} ms",
        f"{with_code} of {len(extras)}",
        f"{statistics.geometric_mean(ratios):.2f}x",
    ]


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("RssAnon:")[1].split()[0])


def other_shapes(inputs: Inputs) -> Iterator[Inputs]:
    if inputs[0].is_floating_point():
        return ((torch.randn(1, 3, size, size),) for size in range(32, 225, 16))
    return map(tokens, range(8, 129, 4))


def memory(name: str, way: str) -> list[str]:
    """What the process grows by, and the first plan's arena over its largest live set."""
    model, inputs = load(name, way)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    before = resident_bytes()
    with tempfile.TemporaryFile("w+") as dumped:
        os.environ["TORCH_GLOW_DUMP"] = "memory"
        errors = os.dup(2)
        os.dup2(dumped.fileno(), 2)
        try:
            fast = compiled(model, inputs, way)
            fast(*inputs)
        finally:
            os.dup2(errors, 2)
            del os.environ["TORCH_GLOW_DUMP"]
        dumped.seek(0)
        # A plan is made after those of its constants.
        arena, live = map(int, re.findall(r"(\d+) bytes, of which (\d+)", dumped.read())[-1])
    one_shape = resident_bytes() - before
    for other in other_shapes(inputs):
        fast(*other)
    sizes = (weights, one_shape, resident_bytes() - before)
    return [*(f"{size / 2**20:.0f} MB" for size in sizes), f"{arena / live:.2f}x"]


def _run(cache: str, function: Callable[..., Any], *arguments: str) -> Any:
    os.environ["TORCH_GLOW_CACHE_DIR"] = cache
    warnings.simplefilter("ignore")
    with torch.no_grad(), torch_glow.settings(backend="CPU", strict=True):
        return function(*arguments)


def in_new_process(function: Callable[..., Any], *arguments: str, cache: str = os.devnull) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, cache, function, *arguments).result()


def cold_and_warm(name: str, way: str, rounds: int) -> list[str]:
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            times.append([in_new_process(first_result, name, way, cache=cache) for _ in range(2)])
    return [f"{statistics.median(column):.2f} s" for column in zip(*times, strict=True)]


def time_in_backend(name: str, backend: str) -> float:
    """In the compiler that AOTAutograd calls, and in what its result's first call takes extra."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    from torch_glow._fx import backend as ours

    times: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            times.append(time.perf_counter() - start)
            return result

        return run

    ours._Compiler.forward = timed(ours._Compiler.forward)
    whole = {
        "glow": ours.glow,
        "inductor": partial(compile_fx, inner_compile=timed(compile_fx_inner)),
    }[backend]

    def compiling(graph: Any, examples: Any) -> Callable[..., Any]:
        return timed(whole(graph, examples))

    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        # Imports, and Inductor's probes of the C++ compiler, are paid once and not for each model.
        torch.compile(lambda x: x.sin() + 1, backend=compiling)(torch.ones(64))
        times.clear()
        model, inputs = ALL[name].build()
        fast = torch.compile(model, backend=compiling, fullgraph=True)
        fast(*inputs), fast(*inputs)
    inside, first_call, second_call = times
    return inside + first_call - second_call


def backend_times(name: str) -> list[str]:
    ours, inductor = (in_new_process(time_in_backend, name, each) for each in ("glow", "inductor"))
    return [f"{ours:.2f} s", f"{inductor:.2f} s", f"{ours / inductor:.2f}"]


TABLES = {
    "first": (["resnet50", "bert_base"], ["Empty cache", "Warm cache"]),
    "length": (["minilm"], ["Extra time", "Lengths with new code", "Over a fixed plan"]),
    "memory": (["resnet50", "bert_base"], ["Weights", "One shape", "Many", "Arena over live"]),
    "backend": (
        ["resnet50", "bert_base"],
        ["Our backend", "Inductor", "Ours over Inductor's"],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.startup", description=__doc__)
    add = parser.add_argument
    add("-m", "--measures", nargs="+", choices=TABLES, default=list(TABLES))
    add("-w", "--workloads", nargs="+", choices=ALL, metavar="NAME", help="vision or text models")
    add("-e", "--ways", nargs="+", choices=WAYS, default=WAYS)
    add("--rounds", type=count, default=3, help="of the first result, whose median is printed")
    options = parser.parse_args()
    for measure in options.measures:
        workloads, columns = TABLES[measure]
        print("| Workload | Way in |", " | ".join(columns), "|")
        print("| --- | --- |" + " ---: |" * len(columns))
        for name in options.workloads or workloads:
            if measure == "backend":
                print(f"| {name} | compile |", " | ".join(backend_times(name)), "|", flush=True)
                continue
            if not traced_file(name).exists():
                in_new_process(save_traced, name)
            for way in options.ways:
                if measure == "first":
                    cells = cold_and_warm(name, way, options.rounds)
                else:
                    cells = in_new_process(
                        memory if measure == "memory" else new_lengths, name, way
                    )
                print(f"| {name} | {way} |", " | ".join(cells), "|", flush=True)
        print()


if __name__ == "__main__":
    main()
