"""Times torch_glow beside its peers: one process per engine, in interleaved rounds.

A time is the median over the rounds of each round's median. A gain is the fastest peer's time over
ours. "Of peak" is the direct algorithm's products in our best time, over the measured peak, so a
fast convolution algorithm can pass 100%.
"""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

from tools.bench.case import Case
from tools.bench.chart import draw
from tools.bench.engines import ENGINES, OURS, PEERS, READ_ONNX
from tools.bench.peak import peak_flops
from tools.bench.report import Result, Row, Table
from tools.bench.worker import Worker


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_method_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-t", "--threads", type=count, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=count, default=5)
    add("--seconds", type=float, default=0.2, help="the length of one engine's round")
    add("--json", type=Path, help="also write every measurement to this file")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add(
        "-w",
        "--workloads",
        nargs="+",
        default=["models", "graphs"],
        help="suites (models, graphs, odd_models, odd_graphs, operators), workloads, or patterns "
        "such as 'resnet*'",
    )
    add(
        "-e",
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=[*PEERS, "lower", "pass"],
        help="`compile` is our backend of torch.compile, `dynamo` one that does nothing, "
        "`dynamo_pass` one that calls the pass, "
        "and `loaded` the pass on a model that was saved and loaded",
    )
    add_method_options(parser)
    add("--mapped-weights", action="store_true", help="map them from a file, as a model hub does")
    add("--chart", type=Path, help="also draw the gains in this SVG or PNG file")
    return parser


def measure(case: Case, workers: list[Worker], rounds: int, seconds: float) -> dict[str, Result]:
    results = {worker.engine: Result() for worker in workers}
    for step in range(rounds + 1):
        # Rotating the order gives no engine the same place in every round.
        shift = step % len(workers)
        for worker in workers[shift:] + workers[:shift]:
            result = results[worker.engine]
            try:
                if step == 0:
                    result.first_result, result.distance = worker.load(case)
                elif not result.failure:
                    result.rounds.append(worker.time(seconds))
            except Exception as error:  # One engine's failure leaves the rest of the table valid.
                result.failure = f"{type(error).__name__}: {error}"
    return results


def report_failures(rows: list[Row]) -> set[str]:
    """Prints them, and returns the engines that failed."""
    failed = [(row, e) for row in rows for e, result in row.results.items() if result.failure]
    for row, engine in failed:
        print(f"\n{engine} on {row.workload}: {row.results[engine].failure}", file=sys.stderr)
    return {engine for _, engine in failed}


def main() -> int:
    # Each worker imports this module again, and not all of them want PyTorch.
    from tools.bench import catalog

    parser = make_parser()
    options = parser.parse_args()
    try:
        workloads = catalog.select(options.workloads)
    except ValueError as error:
        parser.error(str(error))
    engines = list(dict.fromkeys(options.engines))
    if options.chart and not (OURS.keys() & engines and PEERS.keys() & engines):
        parser.error("--chart needs one of our engines and a peer")
    onnx = not READ_ONNX.isdisjoint(engines)
    cases = [catalog.prepare(w, options.threads, onnx, options.mapped_weights) for w in workloads]

    peak = peak_flops(options.threads)
    print(f"{options.threads} threads; fp32 peak {peak / 1e9:.0f} GFLOP/s\n")
    table = Table([case.name for case in cases], engines, peak)
    os.environ.pop("OMP_WAIT_POLICY", None)  # A passive one would slow the engines that use OpenMP.
    workers = [Worker(engine) for engine in engines]
    rows = []
    for workload, case in zip(workloads, cases, strict=True):
        results = measure(case, workers, options.rounds, options.seconds)
        rows.append(Row(case.name, workload.suite, case.reference().flops, results))
        table.add(rows[-1])
    for worker in workers:
        worker.close()
    for suite in dict.fromkeys(row.suite for row in rows):
        table.add_geomean(suite, [row for row in rows if row.suite == suite])

    if options.chart:
        draw(rows, table.ours, options.chart)
    if options.json:
        measured = [dataclasses.asdict(row) for row in rows]
        summary = {"threads": options.threads, "peak_flops": peak, "rows": measured}
        options.json.write_text(json.dumps(summary, indent=1))
    return int(not report_failures(rows).isdisjoint(OURS))


if __name__ == "__main__":
    sys.exit(main())
