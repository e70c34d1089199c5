"""Compares eager, the Interpreter and the CPU backend on seeded random programs.

Each program is called with three sets of shapes. Values, dtypes, strides, aliasing and the inputs
afterwards must agree. What fails is shrunk and printed with its seed.
"""

import argparse
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tools.fuzz.campaign import try_seed
from tools.fuzz.check import Verdict
from tools.fuzz.generate import generate

LEAST_COMPILED = 0.9  # Below this share of the programs, agreement would say little.


def new_process() -> ProcessPoolExecutor:
    """The programs run in another process, so that a crash is one more finding."""
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, warnings.simplefilter, ("ignore",))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--backends", nargs="+", default=["Interpreter", "CPU"])
    parser.add_argument("--strict", action="store_true", help="a fallback is a fault too")
    parser.add_argument("--compile", action="store_true", help="go through torch.compile")
    options = parser.parse_args()

    process = new_process()
    faults = compiled = 0
    for done, seed in enumerate(range(options.seed, options.seed + options.count), 1):
        try:
            arguments = (seed, options.backends, options.strict, options.compile)
            verdict = process.submit(try_seed, *arguments).result()
        except BrokenProcessPool:
            verdict = Verdict(f"seed {seed}: the process died\n{generate(seed)}")
            process = new_process()
        compiled += verdict.compiled
        if verdict.fault:
            faults += 1
            print(verdict.fault, flush=True)
        if done % 500 == 0 or done == options.count:
            print(f"{done} programs: {compiled} ran wholly compiled, {faults} failed", flush=True)
    process.shutdown()
    return int(faults > 0 or compiled < LEAST_COMPILED * options.count)


if __name__ == "__main__":
    sys.exit(main())
