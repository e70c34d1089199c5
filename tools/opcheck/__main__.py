"""Checks every sample and error input of PyTorch's op_db for the operators that have rules."""

import argparse
import random
import re
import sys
from collections import Counter, defaultdict

import torch

import torch_glow
from tools.opcheck.calls import Call, check
from tools.opcheck.samples import (
    DTYPES,
    entries,
    error_calls,
    gradient_calls,
    sample_calls,
    variants,
)

VERDICTS = ("compiled", "declined", "rejected", "wrong")
LEAST_COMPILED = 0.95


def batches(options: argparse.Namespace, rng: random.Random):
    def thinned(calls: list[Call]) -> list[Call]:
        return rng.sample(calls, min(len(calls), options.most or len(calls)))

    for entry in entries():
        if not re.search(options.pattern, entry.full_name):
            continue
        yield "error inputs", error_calls(entry)
        for name in options.dtype or DTYPES:
            calls = thinned(sample_calls(entry, DTYPES[name], options.extremes))
            yield name, calls
            if options.gradients:
                gradients = thinned(gradient_calls(entry, DTYPES[name]))
                yield "gradients", gradients
                calls = calls + gradients
            if options.variants:
                yield "variants", [variant for call in calls for variant in variants(call, rng)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.opcheck", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only op_db entries that match")
    parser.add_argument("--backend", default="CPU")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: all")
    parser.add_argument("--most", type=int, help="calls for each entry and dtype (default: all)")
    parser.add_argument(
        "--variants", action="store_true", help="also in place and in other layouts"
    )
    parser.add_argument("--gradients", action="store_true", help="also the calls of autograd")
    parser.add_argument("--extremes", action="store_true", help="use the larger reference inputs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    counts: dict[str, Counter] = defaultdict(Counter)
    reasons: Counter = Counter()
    with torch_glow.settings(fusion=True, backend=options.backend):
        for label, calls in batches(options, random.Random(options.seed)):
            for call in calls:
                outcome = check(call)
                counts[label][outcome.verdict] += 1
                if outcome.verdict == "wrong":
                    print(f"WRONG {call}: {outcome.reason}", flush=True)
                elif outcome.verdict == "declined":
                    reasons[f"{call.op}: {re.sub(r'-?[0-9]+', 'N', outcome.reason)}"] += 1

    if not counts:
        parser.error(f"no entry of op_db with a rule matches {options.pattern!r}")
    for reason, count in sorted(reasons.items()):
        print(f"declined {count:5} {reason}")
    print(f"\n{'':14}" + "".join(f"{verdict:>10}" for verdict in VERDICTS))
    for label, count in counts.items():
        print(f"{label:14}" + "".join(f"{count[verdict]:10}" for verdict in VERDICTS))
    single = counts["float32"]
    enough = single["compiled"] >= LEAST_COMPILED * (single["compiled"] + single["declined"])
    return 0 if enough and not any(count["wrong"] for count in counts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
