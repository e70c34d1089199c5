"""One engine in a process of its own, which is asleep whenever another is timed."""

import contextlib
import gc
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np

from tools.bench.case import Case, as_arrays
from tools.bench.engines import ENGINES, PREFER_INFERENCE_MODE, Call

TOLERANCE = 1e-4  # Relative L2 distance from eager.
WARM_UP_CALLS = 3  # TorchScript's profiling executor optimises on the third call.
BATCH_SECONDS = 1e-3  # Short calls are timed in batches this long, to hide the clock's own cost.


class Worker:
    """The parent's handle. A process that crashed is replaced for the next workload."""

    def __init__(
        self, engine: str, make: Callable[[Case], Call] | None = None, tolerance: float = TOLERANCE
    ) -> None:
        self.engine, self._make, self._tolerance = engine, make or ENGINES[engine], tolerance
        self._pool: ProcessPoolExecutor | None = None
        os.environ.pop("OMP_WAIT_POLICY", None)  # A passive one would slow the engines with OpenMP.

    def load(self, case: Case) -> tuple[float, float]:
        """Compiles the case. Returns the seconds to its first result, and its error."""
        return self.ask(_load, self.engine, self._make, case, self._tolerance)

    def time(self, seconds: float) -> float:
        """The median time of a call, over a round of about this length."""
        return self.ask(_time, seconds)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function in the engine's process."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise


# The rest runs in the engine's process.
_call: Call
_mode: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def loaded_call() -> Any:
    return _call


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        raise RuntimeError(f"the result has shape {actual.shape}, not {expected.shape}")
    difference = np.subtract(actual, expected, dtype=np.float64)
    return float(np.sqrt(np.square(difference).sum() / np.square(expected, dtype=np.float64).sum()))


def wait_until_idle() -> None:
    """Thread pools spin for a while after their last task."""
    nap = 0.02
    for _ in range(250):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 20:
            return
    raise RuntimeError("the engine's threads do not go to sleep, and would slow the others")


def _load(
    engine: str, make: Callable[[Case], Call], case: Case, tolerance: float
) -> tuple[float, float]:
    global _call, _mode
    warnings.simplefilter("ignore")
    if engine in PREFER_INFERENCE_MODE:
        import torch

        _mode = torch.inference_mode
    start = time.perf_counter()
    _call = make(case)
    with _mode():
        _call()
        first_result = time.perf_counter() - start
        for _ in range(WARM_UP_CALLS):
            outputs = as_arrays(_call())
    errors = [_distance(*pair) for pair in zip(outputs, case.reference().outputs, strict=True)]
    if not all(error <= tolerance for error in errors):
        raise RuntimeError(f"the answer is wrong: its distances from eager are {errors}")
    gc.collect()
    wait_until_idle()
    return first_result, max(errors)


def _batch(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def median_time(call: Call, seconds: float, least: int = 3) -> float:
    """Of one call, over at least so many batches and about so many seconds."""
    end = time.perf_counter() + seconds
    _batch(call, 1)  # Wakes the threads, and takes the caches back from the last engine.
    times = [_batch(call, 1)]
    while time.perf_counter() < end or len(times) < least:
        times.append(_batch(call, max(1, int(BATCH_SECONDS / times[-1]))))
    return statistics.median(times)


def _time(seconds: float) -> float:
    with _mode():
        median = median_time(_call, seconds)
    wait_until_idle()
    return median
