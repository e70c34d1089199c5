"""Times int8 models beside the peers' int8, and beside our own float32.

Each engine quantizes the same trained model from the same inputs, and the result is kept on disk.
Beside a time is the distance of that engine's answer from eager's float32 one, relative to its
length, on an input that was not calibrated with. The method is that of `python -m tools.bench`.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from tools.bench import engines
from tools.bench.case import Case
from tools.bench.command import add_method_options, chosen_workloads, finish, measure
from tools.bench.engines import Call
from tools.bench.int8_engines import INT8_ENGINES, INT8_PEERS
from tools.bench.report import Markdown, Row, duration, ratio
from tools.bench.worker import Worker

ENGINES = [*INT8_PEERS, "fp32", "int8"]
# A peer is timed however far off it is, unless an answer of zeros would be as near.
TOLERANCES = {"int8": 0.3} | dict.fromkeys(INT8_PEERS, 1.0)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.int8", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", default=["*"], help="names or patterns, such as '*bert*'")
    add("-e", "--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add("--prepare", action="store_true", help="only make the quantized models")
    add_method_options(parser)
    return parser


def file_of(engine: str, case: Case) -> Path:
    key = hashlib.sha256(INT8_ENGINES[engine].recipe().encode()).hexdigest()[:16]
    return case.folder / engine / key / INT8_ENGINES[engine].file_name


def make_file(engine: str, case: Case) -> None:
    warnings.simplefilter("ignore")
    file = file_of(engine, case)
    shutil.rmtree(case.folder / engine, ignore_errors=True)
    (case.folder / engine).mkdir()
    scratch = Path(tempfile.mkdtemp(dir=case.folder / engine))
    with contextlib.redirect_stdout(sys.stderr):
        INT8_ENGINES[engine].make(case, scratch / file.name)
    scratch.rename(file.parent)


def prepare(engine: str, case: Case) -> None:
    """In a process of its own. If it fails, the engine then fails on that workload alone."""
    if engine not in INT8_ENGINES or file_of(engine, case).exists():
        return
    print(f"Quantizing {case.name} for {engine}", file=sys.stderr, flush=True)
    process = multiprocessing.get_context("spawn").Process(target=make_file, args=(engine, case))
    process.start()
    process.join()


def start(engine: str, case: Case) -> Call:
    return INT8_ENGINES[engine].run(case, file_of(engine, case))


def worker_for(engine: str) -> Worker:
    if engine == "fp32":
        return Worker(engine, engines.lower)
    return Worker(engine, partial(start, engine), TOLERANCES[engine])


def gains(row: Row) -> list[float | None]:
    """Of our int8, over the fastest peer and over our float32."""
    ours, others = row.best({"int8": None}), (row.best(INT8_PEERS), row.best({"fp32": None}))
    return [other / ours if ours and other else None for other in others]


def cell(row: Row, engine: str) -> str:
    seconds = row.seconds(engine)
    distance = f" ({row.results[engine].distance:.1%})" if seconds and engine != "fp32" else ""
    return duration(seconds) + distance


def main() -> int:
    from tools.bench import catalog, pretrained  # The workers do not all want PyTorch.

    parser = make_parser()
    options = parser.parse_args()
    workloads = chosen_workloads(parser, options.workloads, pretrained.WORKLOADS)
    chosen = list(dict.fromkeys(options.engines))
    onnx = any(engine in INT8_PEERS and engine != "x86" for engine in chosen)
    cases = [catalog.prepare(workload, options.threads, onnx, False) for workload in workloads]
    for case in cases:
        for engine in chosen:
            prepare(engine, case)
    if options.prepare:
        return 0

    print(f"{options.threads} threads\n")
    table = Markdown(["workload", *chosen, "over the peers", "over our fp32"], 20, 15)
    workers, rows = list(map(worker_for, chosen)), []
    for case in cases:
        rows.append(row := measure(case, workers, options, "trained"))
        table.add(case.name, *(cell(row, engine) for engine in chosen), *map(ratio, gains(row)))
    for worker in workers:
        worker.close()
    columns = zip(*map(gains, rows), strict=True)
    means = [statistics.geometric_mean(column) if all(column) else None for column in columns]
    table.add("geomean", *[""] * len(chosen), *map(ratio, means))
    return int(not finish(rows, options) <= INT8_PEERS.keys())


if __name__ == "__main__":
    sys.exit(main())
