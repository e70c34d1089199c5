"""Times narrow and sparse weights beside our own dense float32.

A pruned workload is compared with the same model unpruned. Any other is compared with itself under
fp16 conversion, and a decoder also with int8 weights. A distance is from eager's float32 answer.
The method is that of `python -m tools.bench`.
"""

import argparse
import sys
from functools import partial

from tools.bench import engines
from tools.bench.case import Case
from tools.bench.command import add_method_options, chosen_workloads, finish, measure
from tools.bench.report import Markdown, Row, duration, ratio
from tools.bench.worker import Worker

HEADLINES = ["gpt2_1", "gpt2_1_after_64", "bert_base_sparse80"]
# An untrained network magnifies rounding: fp16 moves ResNet-50's answer by 2e-2.
TOLERANCE = 5e-2


class Baseline(Worker):
    """Runs a case of its own, whichever the others are given."""

    case: Case

    def load(self, case: Case) -> tuple[float, float]:
        return super().load(self.case)


def print_row(table: Markdown, row: Row) -> None:
    before = row.seconds("fp32")
    for form, result in list(row.results.items())[1:]:
        after = row.seconds(form)
        gain = ratio(before / after if before and after else None)
        distance = f"{result.distance:.1e}" if after else "-"
        table.add(row.workload, form, duration(before), duration(after), gain, distance)


def main() -> int:
    from tools.bench import catalog, variants

    parser = argparse.ArgumentParser(prog="python -m tools.bench.narrow", description=__doc__)
    choices = "suites (decoders, sparse, models), workloads, or patterns"
    parser.add_argument("-w", "--workloads", nargs="+", default=HEADLINES, help=choices)
    add_method_options(parser)
    options = parser.parse_args()
    workloads = chosen_workloads(parser, options.workloads)

    table = Markdown(["workload", "weights", "fp32", "time", "gain", "distance"], 24)
    baseline, sparse = Baseline("fp32", engines.lower), Worker("sparse", engines.lower)
    fp16 = Worker("fp16", partial(engines.lower, fp16=True), TOLERANCE)
    int8 = Worker("int8", partial(engines.lower, int8_weights=True), TOLERANCE)
    prepare = partial(catalog.prepare, threads=options.threads, onnx=False, mapped=False)
    rows = []
    for workload in workloads:
        case = baseline.case = prepare(workload)
        if workload.name in variants.PRUNED:
            baseline.case = prepare(catalog.ALL[variants.PRUNED[workload.name][0]])
        others = {"sparse": [sparse], "decoders": [fp16, int8]}.get(workload.suite, [fp16])
        rows.append(measure(case, [baseline, *others], options, workload.suite))
        print_row(table, rows[-1])
    for worker in baseline, sparse, fp16, int8:
        worker.close()
    return int(bool(finish(rows, options)))


if __name__ == "__main__":
    sys.exit(main())
