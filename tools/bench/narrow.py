"""Times narrow and sparse weights beside our own dense float32.

A pruned workload is compared with the same model unpruned. Any other is compared with itself under
fp16 conversion, and a decoder also with int8 weights. A distance is from eager's float32 answer.
The method is that of `python -m tools.bench`.
"""

import argparse
import dataclasses
import json
import os
import sys
from functools import partial

from tools.bench import engines
from tools.bench.__main__ import add_method_options, measure, report_failures
from tools.bench.case import Case
from tools.bench.report import Row, duration, ratio
from tools.bench.worker import Worker

HEADLINES = ["gpt2_1", "gpt2_1_after_64", "bert_base_sparse80"]
# An untrained network magnifies rounding: fp16 moves ResNet-50's answer by 2e-2.
TOLERANCE = 5e-2


class Baseline(Worker):
    """Runs a case of its own, whichever the others are given."""

    case: Case

    def load(self, case: Case) -> tuple[float, float]:
        return super().load(self.case)


def print_cells(workload: str, weights: str, *rest: str) -> None:
    print(f"| {workload:24} | {weights:7} |", *(f"{text:>8} |" for text in rest), flush=True)


def print_row(row: Row) -> None:
    before = row.seconds("fp32")
    for form, result in list(row.results.items())[1:]:
        after = row.seconds(form)
        gain = ratio(before / after if before and after else None)
        distance = f"{result.distance:.1e}" if after else "-"
        print_cells(row.workload, form, duration(before), duration(after), gain, distance)


def main() -> int:
    from tools.bench import catalog, variants

    parser = argparse.ArgumentParser(prog="python -m tools.bench.narrow", description=__doc__)
    choices = "suites (decoders, sparse, models), workloads, or patterns"
    parser.add_argument("-w", "--workloads", nargs="+", default=HEADLINES, help=choices)
    add_method_options(parser)
    options = parser.parse_args()
    try:
        workloads = catalog.select(options.workloads)
    except ValueError as error:
        parser.error(str(error))

    os.environ.pop("OMP_WAIT_POLICY", None)  # A passive one would slow our threads.
    print_cells("workload", "weights", "fp32", "time", "gain", "distance")
    print_cells("-" * 24, "-" * 7, *["-" * 8] * 4)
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
        results = measure(case, [baseline, *others], options.rounds, options.seconds)
        rows.append(Row(case.name, workload.suite, case.reference().flops, results))
        print_row(rows[-1])
    for worker in baseline, sparse, fp16, int8:
        worker.close()
    if options.json:
        summary = {"threads": options.threads, "rows": list(map(dataclasses.asdict, rows))}
        options.json.write_text(json.dumps(summary, indent=1))
    return int(bool(report_failures(rows)))


if __name__ == "__main__":
    sys.exit(main())
