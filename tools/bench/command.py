"""What the benchmark commands share: their options, their rounds and what they leave behind."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from tools.bench.case import Case
from tools.bench.report import Result, Row
from tools.bench.worker import Worker


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_method_options(
    parser: argparse.ArgumentParser, rounds: int = 5, seconds: float | None = 0.2
) -> None:
    """Without `seconds`, a round is one call."""
    add = parser.add_argument
    add("-t", "--threads", type=count, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=count, default=rounds)
    if seconds is not None:
        add("--seconds", type=float, default=seconds, help="the length of one engine's round")
    add("--json", type=Path, help="also write every measurement to this file")


def chosen_workloads(
    parser: argparse.ArgumentParser, names: list[str], among: dict[str, Any] | None = None
) -> list[Any]:
    # Each worker imports the command's module again, and not all of them want PyTorch.
    from tools.bench import catalog

    try:
        return catalog.select(names, among or catalog.ALL)
    except ValueError as error:
        parser.error(str(error))


def measure(case: Case, workers: list[Worker], options: argparse.Namespace, suite: str) -> Row:
    results = {worker.engine: Result() for worker in workers}
    for step in range(options.rounds + 1):
        # Rotating the order gives no engine the same place in every round.
        shift = step % len(workers)
        for worker in workers[shift:] + workers[:shift]:
            result = results[worker.engine]
            try:
                if step == 0:
                    result.first_result, result.distance = worker.load(case)
                elif not result.failure:
                    result.rounds.append(worker.time(options.seconds))
            except Exception as error:  # One engine's failure leaves the rest of the table valid.
                result.failure = f"{type(error).__name__}: {error}"
    return Row(case.name, suite, case.reference().flops, results)


def finish(rows: list[Row], options: argparse.Namespace, **facts: object) -> set[str]:
    """Writes the JSON file and prints the failures. Returns the engines that failed."""
    if options.json:
        summary = {"threads": options.threads, **facts, "rows": list(map(dataclasses.asdict, rows))}
        options.json.write_text(json.dumps(summary, indent=1))
    failed = [(row, e) for row in rows for e, result in row.results.items() if result.failure]
    for row, engine in failed:
        print(f"\n{engine} on {row.workload}: {row.results[engine].failure}", file=sys.stderr)
    return {engine for _, engine in failed}
