"""Threads share a few models, call them on changing shapes, and replace them with new ones.

Meanwhile they change the settings, save, load and copy models, and write to weights. No answer may
be wrong, no thread may stall, and memory must level off.
"""

import argparse
import collections
import copy
import ctypes
import faulthandler
import gc
import io
import pickle
import random
import resource
import statistics
import sys
import threading
import time
import traceback
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import torch_glow
from tools.stress.ways import WAYS

STALL_SECONDS = 240
# PyTorch never frees this much of a model that it has traced, or compiled with aot_eager.
KEPT_MEGABYTES = {"pass": 0.45, "compile": 1.5, "lower": 0}
NOISE_MEGABYTES = 30
# Caches may take this long to fill, so a short run says nothing about memory.
FILLING_SECONDS = 100

SETTINGS = {
    "fusion": [True, True, True, False],
    "backend": ["Auto", "CPU", "CPU", "Interpreter"],
    "num_devices": [1, 2, 3],
    "fp16": [False, False, True],
    "blocklist": [[], [], ["aten::gelu"], ["aten::add", "aten::relu"]],
}


class Perceptron(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 512))

    def forward(self, x):
        return self.layers(x).mul_(2).softmax(-1)


class Convolutions(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.norm = nn.Conv2d(32, width, 3, padding=1), nn.BatchNorm2d(width)
        self.last = nn.Conv2d(width, 32, 1)

    def forward(self, x):
        image = x.transpose(1, 2).unsqueeze(-1) + x[:, :4].transpose(1, 2).unsqueeze(2)
        return self.last(self.norm(self.first(image)).relu()) + image


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Linear(32, 3 * width), nn.LayerNorm(width)

    def forward(self, x):
        heads = self.mix(x).unsqueeze(1).chunk(3, -1)
        return self.norm(nn.functional.scaled_dot_product_attention(*heads))


class Fallbacks(nn.Module):
    """One operator has no rule, and the rule of another declines."""

    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(32, width)

    def forward(self, x):
        y = torch.special.i0e(self.layer(x)).cumsum(1)
        return y[x[..., 0] > 0].sum(0) + y.mean()


def with_own_code(model):
    """Dynamo keeps what it compiles with the function's code, and only so many versions of it."""
    forward = type(model).forward
    twin = types.FunctionType(forward.__code__.replace(), forward.__globals__)
    model.forward = types.MethodType(twin, model)
    return model


def through_a_file(lowered):
    file = io.BytesIO()
    torch_glow.jit.save(lowered, file)
    return torch_glow.jit.load(io.BytesIO(file.getvalue()))


COPIES = [copy.deepcopy, lambda lowered: pickle.loads(pickle.dumps(lowered)), through_a_file]


@dataclass
class Subject:
    way: str
    model: nn.Module
    fast: Callable[[Tensor], Tensor]


class Soak:
    def __init__(self, ways: list[str], seed: int) -> None:
        self.ways, self.counts, self.faults = ways, collections.Counter(), []
        self.kept_megabytes = 0.0
        # PyTorch's tracer keeps the modules' names in a global.
        self._tracing = threading.Lock()
        chance = random.Random(seed)
        self.subjects = [self._new_subject(way, chance) for way in ways * 2]

    def _new_subject(self, way: str, chance: random.Random) -> Subject:
        kind = chance.choice([Perceptron, Convolutions, Attention, Fallbacks])
        model = kind(chance.choice([16, 40, 64])).eval()
        self.kept_megabytes += KEPT_MEGABYTES[way]
        with self._tracing, torch.no_grad():
            example = (self._input(chance),)
            if way == "lower":
                fast = torch_glow.lower(model, example, "CPU", convert_to_fp16=False)
            else:
                fast = WAYS[way](with_own_code(model) if way == "compile" else model, example)
        return Subject(way, model, fast)

    @staticmethod
    def _input(chance: random.Random) -> Tensor:
        return torch.randn(chance.randint(2, 4), chance.randint(4, 40), 32)

    def _check(self, subject: Subject, chance: random.Random) -> None:
        x = self._input(chance)
        actual = subject.fast(x)
        expected = subject.model(x)
        # Only a lowered module is sure not to be converted to fp16.
        error = (1e-4 if subject.way == "lower" else 1e-2) * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=error)

    def call(self, chance: random.Random) -> None:
        self._check(chance.choice(self.subjects), chance)

    def replace(self, chance: random.Random) -> None:
        place = chance.randrange(len(self.subjects))
        subject = self._new_subject(self.subjects[place].way, chance)
        self._check(subject, chance)
        if subject.way != "lower":  # Its weights are live, and no other thread has it yet.
            next(subject.model.parameters()).data.neg_()
            self._check(subject, chance)
        self.subjects[place] = subject

    def copy(self, chance: random.Random) -> None:
        place = chance.randrange(len(self.subjects))
        if (old := self.subjects[place]).way == "lower":
            can_be_saved = not isinstance(old.fast, torch.jit.ScriptModule)
            with self._tracing:
                twin = chance.choice(COPIES if can_be_saved else [through_a_file])(old.fast)
            self._check(subject := Subject(old.way, old.model, twin), chance)
            self.subjects[place] = subject

    def change_settings(self, chance: random.Random) -> None:
        name = chance.choice(list(SETTINGS))
        with torch_glow.settings(**{name: chance.choice(SETTINGS[name])}):
            chosen = torch_glow.get_settings()
        torch_glow.set_settings(chosen)

    @torch.no_grad()
    def work(self, seed: int, end: float, beats: dict[int, float]) -> None:
        chance = random.Random(seed)
        actions = {self.call: 400, self.change_settings: 8, self.copy: 6, self.replace: 6}
        while time.monotonic() < end and not self.faults:
            beats[seed] = time.monotonic()
            [action] = chance.choices(list(actions), list(actions.values()))
            try:
                action(chance)
            except Exception:
                self.faults.append(traceback.format_exc())
            self.counts[action.__name__] += 1


def resident_megabytes() -> float:
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize() / 2**20


def soak(seconds: float, threads: int, ways: list[str], seed: int = 0) -> Soak:
    torch_glow.enableFusionPass()
    state, beats, samples = Soak(ways, seed), {}, []
    end = time.monotonic() + seconds
    workers = [
        threading.Thread(target=state.work, args=(seed + 1 + i, end, beats), daemon=True)
        for i in range(threads)
    ]
    for worker in workers:
        worker.start()
    while running := [worker for worker in workers if worker.is_alive()]:
        # This needs no GIL, so it also ends a deadlock that holds it.
        left = STALL_SECONDS - (time.monotonic() - min(beats.values(), default=end))
        faulthandler.dump_traceback_later(max(left, 1), exit=True)
        running[0].join(max(seconds / 30, 1))
        samples.append((resident_megabytes(), state.kept_megabytes))
    faulthandler.cancel_dump_traceback_later()

    if seconds >= 3 * FILLING_SECONDS and not state.faults:
        third = len(samples) // 3
        thirds = samples[third : 2 * third], samples[-third:]
        medians = (map(statistics.median, zip(*part, strict=True)) for part in thirds)
        (before, kept_before), (after, kept_after) = medians
        kept = kept_after - kept_before
        print(f"From {before:.0f} MB to {after:.0f} MB, of which PyTorch may keep {kept:.0f} MB")
        if after - before > NOISE_MEGABYTES + kept:
            state.faults.append("Memory keeps growing")
    return state


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.stress.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    state = soak(options.seconds, options.threads, options.ways, options.seed)
    print(dict(state.counts), torch_glow.stats(), *state.faults, sep="\n")
    return int(bool(state.faults))


if __name__ == "__main__":
    sys.exit(main())
