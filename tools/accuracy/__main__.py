"""Measures the accuracy that `quantize` loses with its default settings, through `lower`."""

import argparse
import sys
import time
from pathlib import Path

import torch_glow
from tools.accuracy import fashion, sst2
from tools.accuracy.task import Task

MOST_LOST = 0.7  # Points.


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.accuracy", description=__doc__)
    parser.add_argument("--report", action="store_true", help="also print each layer's noise")
    tasks = parser.add_subparsers(required=True)
    text = tasks.add_parser("sst2", help=sst2.__doc__)
    text.add_argument("test", type=Path, help="a sentence, a tab and 0 or 1 on each line")
    text.add_argument("calibration", type=Path, help="other sentences, in the same form")
    text.set_defaults(load=lambda options: sst2.load(options.test, options.calibration))
    images = tasks.add_parser("fashion", help=fashion.__doc__)
    images.add_argument(
        "folder",
        type=Path,
        nargs="?",
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="with the four IDX files (default: that of Debian's dataset-fashion-mnist)",
    )
    images.set_defaults(load=lambda options: fashion.load(options.folder))
    return parser


def measure(task: Task, report: bool) -> float:
    """Prints the figures, and returns the points lost."""
    start = time.perf_counter()
    quantized = torch_glow.quantize(task.model, task.calibration)
    seconds = time.perf_counter() - start
    if report:
        print(quantized.quantization_report)
    with torch_glow.settings(strict=True):
        ours = task.logits(torch_glow.lower(quantized, task.test[0][0], backend="CPU"))
    exact, labels = task.logits(task.model), task.labels
    before, after = (100 * (x.argmax(1) == labels).double().mean().item() for x in (exact, ours))
    print(f"{len(labels)} examples; quantized in {seconds:.1f} s")
    print(f"float32 {before:.2f}%, int8 {after:.2f}%: {before - after:.2f} points lost")
    changed = (exact.argmax(1) != ours.argmax(1)).sum()
    print(
        f"{changed} answers changed; the logits are {(ours - exact).norm() / exact.norm():.2%} off"
    )
    return before - after


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    try:
        task = options.load(options)
    except (OSError, EOFError, ValueError) as error:
        parser.error(str(error))
    return int(measure(task, options.report) > MOST_LOST)


if __name__ == "__main__":
    sys.exit(main())
