"""Checks that ten times the nodes, or the elements, cost about ten times the time and memory.

The time is that of the processor, up to the first result, on one thread and with no disk cache. It
includes PyTorch's tracing. The memory is the growth of the process's peak.
"""

import argparse
import os
import resource
import sys
import time

import torch

import torch_glow
from tools.stress.child import Failed, in_child
from tools.stress.graphs import GRAPHS
from tools.stress.tensors import TENSORS
from tools.stress.ways import WAYS

CASES = GRAPHS | TENSORS
# How much faster than the size a cost may grow. Quadratic growth would give 10.
MOST_EXCESS = 2.5
# Smaller costs say more about the clock and the allocator than about us.
LEAST_SECONDS, LEAST_MEGABYTES = 0.05, 16
# With `aot_eager` too, 900 views take 1.8 s and 3,000 take 9.6 s. Dynamo does not capture an LSTM.
LEFT_OUT = {("views", "compile"), ("steps", "compile")}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def cost(way: str, case: str, size: int) -> tuple[float, float]:
    """The seconds and the megabytes. The result must be right, and a backend must have run."""
    model, inputs = CASES[case](size)
    runs, peak, start = torch_glow.stats()["compiled_runs"], peak_megabytes(), time.process_time()
    result = WAYS[way](model, inputs)(*inputs)
    spent = time.process_time() - start, peak_megabytes() - peak
    assert torch_glow.stats()["compiled_runs"] > runs
    torch.testing.assert_close(result, model(*inputs), atol=1e-3, rtol=1e-3)
    return spent


def warm_cost(way: str, case: str, size: int) -> tuple[float, float]:
    os.environ["TORCH_GLOW_CACHE_DIR"] = os.devnull
    torch.set_num_threads(1)
    cost(way, "layers", 2)
    return cost(way, case, size)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.stress.scale", description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--size", type=int, default=1000, help="the smaller of the two")
    options = parser.parse_args()

    faults = 0
    sizes = options.size, 10 * options.size
    for case in options.cases:
        for way in options.ways:
            if (case, way) in LEFT_OUT:
                continue
            try:
                small, large = (in_child(warm_cost, way, case, size) for size in sizes)
            except Failed as failure:
                faults += 1
                print(f"{case:15}{way:8} FAILED: {failure}", flush=True)
                continue
            floors = zip(small, large, (LEAST_SECONDS, LEAST_MEGABYTES), strict=True)
            is_steep = any(b > 10 * MOST_EXCESS * max(a, least) for a, b, least in floors)
            faults += is_steep
            print(
                f"{case:15}{way:8}{small[0]:6.2f} ->{large[0]:6.2f} s"
                f"{small[1]:6.0f} ->{large[1]:5.0f} MB{'  TOO STEEP' * is_steep}",
                flush=True,
            )
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
