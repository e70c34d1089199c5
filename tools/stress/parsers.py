"""Gives mutated device names and saved files to the code that reads them.

Each must be accepted, or be refused with an ordinary exception. The parsers that need no PyTorch
are fuzzed in tests/cpp/parsers_test.cpp.
"""

import argparse
import io
import pickle
import pickletools
import random
import sys
import zipfile
from collections.abc import Iterator

import torch
from torch import nn

import torch_glow
from tools.stress.child import Failed, in_child

DEVICE_PARTS = ["cpu", "CPU", "cuda", "all", ":", ":", ",", ",", "-", "+", " ", "\n", "\0", "é"]
DEVICE_PARTS += ["0", "0", "1", "2", "3", "2147483648", "9" * 20, "0x1", "1.0", "\udc80"]
LEAVES = [None, True, False, 0, 1, 2, -1, 99, 2**31 - 1, -(2**31), 0.5, "", "CUDA", "forward", ()]
LEAF_OPCODES = {"NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "LONG1", "BINUNICODE"}


def device_names(seed: int) -> bool:
    """Whether they were accepted."""
    chance = random.Random(seed)
    count = chance.randint(1, 2)
    names = ["".join(chance.choices(DEVICE_PARTS, k=chance.randint(0, 4))) for _ in range(count)]
    with torch_glow.settings(backend="Interpreter", num_devices=3):
        before = torch_glow.get_settings()
        try:
            torch_glow.set_available_devices(names)
        except ValueError:
            assert torch_glow.get_settings() == before, names
            return False
        settled = torch_glow.get_settings()
        torch_glow.set_available_devices(settled.available_devices)
        assert torch_glow.get_settings() == settled, names
    return True


class Stateful(nn.Linear):
    def __init__(self) -> None:
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, scale: int = 2):
        self.calls.add_(1)
        return super().forward(x).relu() * scale + self.calls


def leaves_of(pickled: bytes) -> Iterator[slice]:
    """The numbers and strings, but for those of tensors, which PyTorch reads on trust."""
    steps = list(pickletools.genops(pickled))
    names = [opcode.name for opcode, _, _ in steps]
    skipped = set()
    for place in (place for place, name in enumerate(names) if name == "BINPERSID"):
        start = place - names[place::-1].index("MARK")
        skipped.update(range(start, names.index("REDUCE", place)))
    for place, name in enumerate(names):
        if name in LEAF_OPCODES and place not in skipped:
            yield slice(steps[place][2], steps[place + 1][2])


def mutated(file: bytes, chance: random.Random) -> io.BytesIO:
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(file)) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            content = bytearray(source.read(name))
            if name.endswith("/data.pkl"):
                leaf = pickletools.optimize(pickle.dumps(chance.choice(LEAVES), 2))[2:-1]
                content[chance.choice(list(leaves_of(content)))] = leaf
            target.writestr(name, content)
    result.seek(0)
    return result


def saved_file(seed: int) -> bool:
    chance, x = random.Random(seed), torch.ones(2, 4)
    model = Stateful() if chance.random() < 0.7 else torch_glow.jit.script(nn.Linear(4, 4))
    file = io.BytesIO()
    torch_glow.jit.save(torch_glow.lower(model, x, "Interpreter", blocklist=["aten::relu"]), file)
    try:
        torch_glow.jit.load(mutated(file.getvalue(), chance))(x)
    except (RuntimeError, ValueError, TypeError, IndexError, torch.jit.Error) as error:
        assert "has a bug" not in str(error) and "INTERNAL ASSERT" not in str(error), error
        return False
    return True


PARSERS = {"devices": device_names, "saved": saved_file}


def try_seeds(parser: str, seeds: range) -> tuple[int, list[str]]:
    accepted, faults = 0, []
    for seed in seeds:
        try:
            accepted += PARSERS[parser](seed)
        except Exception as error:
            faults.append(f"{parser}, seed {seed}: {error!r}")
    return accepted, faults


def fuzz(parser: str, seeds: range) -> tuple[int, list[str]]:
    """How many inputs were accepted, and the faults with their seeds. A crash is bisected."""
    try:
        return in_child(try_seeds, parser, seeds)
    except Failed as failure:
        if len(seeds) == 1:
            return 0, [f"{parser}, seed {seeds[0]}: {failure}"]
    first, second = fuzz(parser, seeds[::2]), fuzz(parser, seeds[1::2])
    return first[0] + second[0], first[1] + second[1]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.stress.parsers", description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--parsers", nargs="+", choices=PARSERS, default=list(PARSERS))
    options = parser.parse_args()
    failed = False
    for name in options.parsers:
        accepted, faults = fuzz(name, range(options.seed, options.seed + options.count))
        print(*faults, f"{name}: {accepted} of {options.count} were accepted", sep="\n")
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
