"""Times torch_glow beside its peers: one process per engine, in interleaved rounds.

A time is the median over the rounds of each round's median. A gain is the fastest peer's time over
ours. "Of peak" is the direct algorithm's products in our best time, over the measured peak, so a
fast convolution algorithm can pass 100%.
"""

import argparse
import sys
from pathlib import Path

from tools.bench.chart import draw
from tools.bench.command import add_method_options, chosen_workloads, finish, measure
from tools.bench.engines import ENGINES, OURS, PEERS, READ_ONNX
from tools.bench.peak import peak_flops
from tools.bench.report import Table
from tools.bench.worker import Worker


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


def main() -> int:
    from tools.bench import catalog  # The workers do not all want PyTorch.

    parser = make_parser()
    options = parser.parse_args()
    workloads = chosen_workloads(parser, options.workloads)
    engines = list(dict.fromkeys(options.engines))
    if options.chart and not (OURS.keys() & engines and PEERS.keys() & engines):
        parser.error("--chart needs one of our engines and a peer")
    onnx = not READ_ONNX.isdisjoint(engines)
    cases = [catalog.prepare(w, options.threads, onnx, options.mapped_weights) for w in workloads]

    peak = peak_flops(options.threads)
    print(f"{options.threads} threads; fp32 peak {peak / 1e9:.0f} GFLOP/s\n")
    table = Table([case.name for case in cases], engines, peak)
    workers = [Worker(engine) for engine in engines]
    rows = []
    for workload, case in zip(workloads, cases, strict=True):
        rows.append(measure(case, workers, options, workload.suite))
        table.add(rows[-1])
    for worker in workers:
        worker.close()
    for suite in dict.fromkeys(row.suite for row in rows):
        table.add_geomean(suite, [row for row in rows if row.suite == suite])

    failed = finish(rows, options, peak_flops=peak)
    if options.chart:
        draw(rows, table.ours, options.chart)
    return int(not failed.isdisjoint(OURS))


if __name__ == "__main__":
    sys.exit(main())
