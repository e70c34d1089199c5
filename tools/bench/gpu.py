"""Times the CUDA backend beside eager and torch.compile(mode="reduce-overhead").

A time is that of one call among many made back to back. A gain is the faster peer's time over
ours. In fp16 every engine gets the model and its inputs as half tensors, but for `converted`,
which is `lower` with convert_to_fp16. `no-X` is `lower` with X in TORCH_GLOW_CUDA_OFF. "Of copy"
is the bytes of the inputs and outputs in our time, over the bandwidth of a device-to-device copy.
"""

import argparse
import dataclasses
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tools.bench import gpu_worker
from tools.bench.command import chosen_workloads, count
from tools.bench.gpu_worker import ENGINES, PEERS, WORKLOADS, Job
from tools.bench.report import Markdown, Result, duration, ratio

FIRST_RESULTS = ("resnet50", "bert_base")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "-w",
        "--workloads",
        nargs="+",
        default=["models", "graphs", "huge"],
        help="suites or patterns",
    )
    add("-e", "--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add("-p", "--precisions", nargs="+", choices=("fp32", "fp16"), default=["fp32", "fp16"])
    add("-j", "--jobs", type=count, default=12, help="processes that compile at once")
    add("--tensors", choices=("cuda", "cpu"), default="cuda", help="where the tensors are")
    add("--first-result", action="store_true", help="only time that, with an empty cache")
    add("--json", type=Path, help="also write every measurement to this file, row by row")
    return parser


def new_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [gpu_worker.__name__, "torchvision", "transformers.modeling_utils"]
    )
    return ProcessPoolExecutor(1, context)


def measurements(jobs: list[Job], width: int):
    """Compiles several jobs at once, and then times each while the others sleep."""
    processes = [new_process() for _ in jobs[:width]]
    for start in range(0, len(jobs), width):
        wave = jobs[start : start + width]
        loads = [processes[i].submit(gpu_worker.load, job) for i, job in enumerate(wave)]
        failures = [load.exception() for load in loads]
        for i, job in enumerate(wave):
            timing = loads[i] if failures[i] else processes[i].submit(gpu_worker.time_all)
            results, moved = {}, 0
            if error := timing.exception():
                results = {engine: Result(failure=repr(error)) for engine in job.engines}
            else:
                results, moved = timing.result()
            if any(result.failure for result in results.values()):
                # A fault on the device spoils the process's context.
                processes[i].shutdown()
                processes[i] = new_process()
            yield job, results, moved
    for process in processes:
        process.shutdown()


def seconds_of(result: Result) -> float | None:
    return None if result.failure else statistics.median(result.rounds)


def compare(jobs: list[Job], options: argparse.Namespace) -> int:
    with new_process() as process:
        machine, bandwidth = process.submit(gpu_worker.describe, options.tensors).result()
    print(f"{machine}; a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    table = Markdown(["workload", *options.engines, "lower gain", "of copy"], 30, 12)
    gains, rows, failures = {}, [], []
    for job, results, moved in measurements(jobs, options.jobs):
        times = {engine: seconds_of(result) for engine, result in results.items()}
        peer = min(filter(None, map(times.get, PEERS)), default=None)
        ours, suite = times.get("lower"), WORKLOADS[job.name].suite
        gain = peer / ours if peer and ours else None
        gains.setdefault(f"{suite} {job.precision}", []).append(gain)
        share = f"{moved / ours / bandwidth:.0%}" if ours and suite == "huge" else "-"
        cells = [duration(times[engine]) if engine in times else "-" for engine in options.engines]
        table.add(f"{job.name} {job.precision}", *cells, ratio(gain), share)
        failures += [(job, engine, r.failure) for engine, r in results.items() if r.failure]
        plain = {engine: dataclasses.asdict(result) for engine, result in results.items()}
        rows.append({"workload": job.name, "precision": job.precision, "results": plain})
        if options.json:
            summary = {"machine": machine, "copy_bandwidth": bandwidth, "rows": rows}
            options.json.write_text(json.dumps(summary, indent=1))
    for label, values in gains.items():
        if all(values):
            mean, least = ratio(statistics.geometric_mean(values)), ratio(min(values))
            print(f"{label}: geomean gain {mean}, least {least}")
    for job, engine, failure in failures:
        print(f"{engine} on {job.name} {job.precision}: {failure[:300]}", file=sys.stderr)
    return int(any(engine not in PEERS for _, engine, _ in failures))


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    chosen = chosen_workloads(parser, options.workloads, WORKLOADS)
    if options.first_result:
        for name in [w.name for w in chosen if w.name in FIRST_RESULTS] or [chosen[0].name]:
            with new_process() as process:
                seconds = process.submit(gpu_worker.first_result, name, options.tensors).result()
            print(f"first result of {name}, empty cache: {seconds:.2f} s", flush=True)
        return 0
    jobs = [
        Job(
            w.name,
            precision,
            options.tensors,
            gpu_worker.engines_for(w, precision, options.engines),
        )
        for w in chosen
        for precision in options.precisions
        # Its fill of -1e9 is an error on half tensors.
        if precision == "fp32" or not w.name.startswith("masked_softmax")
    ]
    return compare(jobs, options)


if __name__ == "__main__":
    sys.exit(main())
