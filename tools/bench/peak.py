"""Measures the machine's peak rate of fp32 multiply-adds."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROUNDS = 20_000_000  # About 40 ms.


def peak_flops(threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/peak.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        multiply_add = ctypes.CDLL(library).multiply_add
    multiply_add.restype = ctypes.c_int64

    def work(_: int) -> int:
        result = ctypes.c_float()
        return multiply_add(ctypes.c_int64(ROUNDS), ctypes.c_float(0.5), ctypes.byref(result))

    def rate(pool: ThreadPoolExecutor) -> float:
        start = time.perf_counter()
        return sum(pool.map(work, range(threads))) / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return max(rate(pool) for _ in range(8))
