"""After a fault there is a clear error or the right answer, and the next call works."""

import contextlib
import os
import random
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_glow
from tests.observing import compiled
from tools.stress.child import Failed, in_child
from tools.stress.graphs import Function
from tools.stress.parsers import PARSERS, fuzz
from tools.stress.soak import soak
from tools.stress.ways import WAYS

pytestmark = pytest.mark.usefixtures("cpu_backend")


def many_kernels(count):
    choices = random.Random(0).choices
    chains = [choices([torch.sin, torch.tanh, torch.erf, torch.sigmoid], k=6) for _ in range(count)]

    def forward(x):
        for axis, chain in enumerate(chains):
            y = x
            for function in chain:
                y = function(y)
            x = x * 0.5 + y.softmax(axis % 2)
        return x

    return Function(forward), torch.randn(24, 40)


def check(fast, model, x):
    with compiled():
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


@contextlib.contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def signal_once_compiling(number, kernels=1):
    def send():
        while torch_glow.stats()["kernels_compiled"] < kernels:
            time.sleep(0.0001)
        os.kill(os.getpid(), number)

    threading.Thread(target=send, daemon=True).start()


def kernels_compiled(cache, file_bytes=None):
    os.environ["TORCH_GLOW_CACHE_DIR"] = str(cache)
    model, x = many_kernels(8)
    with limit(resource.RLIMIT_FSIZE, file_bytes) if file_bytes else contextlib.nullcontext():
        check(torch_glow.lower(model, x), model, x)
    return torch_glow.stats()["kernels_compiled"]


def die_while_compiling(cache):
    signal_once_compiling(signal.SIGKILL, 3)
    kernels_compiled(cache)
    signal.pause()


def test_a_process_killed_while_filling_the_cache(tmp_path):
    with pytest.raises(Failed, match="SIGKILL"):
        in_child(die_while_compiling, tmp_path)
    in_child(kernels_compiled, tmp_path)
    assert in_child(kernels_compiled, tmp_path) == 0


def test_a_full_disk(tmp_path):
    cold = in_child(kernels_compiled, tmp_path, 1000)
    assert not list(tmp_path.glob("*/*.code"))
    assert in_child(kernels_compiled, tmp_path) == cold


def test_four_processes_on_one_cache(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        counts = list(threads.map(in_child, [kernels_compiled] * 4, [tmp_path] * 4))
    assert max(counts) <= len(list(tmp_path.glob("*/*.code"))) <= sum(counts)
    assert in_child(kernels_compiled, tmp_path) == 0


def errors_with_little_memory(way):
    os.environ["TORCH_GLOW_CACHE_DIR"] = os.devnull
    torch.set_num_threads(2)
    layers = nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 4096), nn.Softmax(-1)
    model, x = nn.Sequential(*layers), torch.randn(2000, 1024)
    fast = WAYS[way](model, (x[:2],))
    for rows in 2, 3:  # Dynamo has then seen that the size varies.
        fast(x[:rows])
    expected, errors = model(x), []
    for megabytes in range(0, 1000, 4):
        with open("/proc/self/statm") as pages:
            used = int(pages.read().split()[0]) * resource.getpagesize()
        try:
            with limit(resource.RLIMIT_AS, used + (megabytes << 20)):
                result = fast(x)
            break
        except (MemoryError, RuntimeError) as error:
            errors.append(f"{type(error).__name__}: {error}")
    torch.testing.assert_close(result, expected)
    check(fast, model, x[:700])
    return errors


@pytest.mark.parametrize("way", WAYS)
def test_failed_allocations(way):
    errors = in_child(errors_with_little_memory, way)
    # After an error, a lowered module captures its model again, and so meets eager's.
    assert way == "lower" or "torch_glow ran out of memory while compiling" in errors[0]
    assert errors and all("memory" in error.lower() for error in errors), errors


def interrupt_a_compilation(way, raises):
    os.environ["TORCH_GLOW_CACHE_DIR"] = os.devnull
    torch.set_num_threads(2)
    model, x = many_kernels(80)
    calls = []
    signal.signal(
        signal.SIGINT, signal.default_int_handler if raises else lambda *_: calls.append(1)
    )
    signal_once_compiling(signal.SIGINT)
    fast = None
    with pytest.raises(KeyboardInterrupt) if raises else contextlib.nullcontext():
        fast = WAYS[way](model, (x,))
        torch.testing.assert_close(fast(x), model(x))
    assert calls == ([] if raises else [1])
    assert torch_glow.stats()["plans_compiled"] == 0
    check(WAYS[way](model, (x,)) if fast is None else fast, model, x)


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_ends_a_compilation(way):
    in_child(interrupt_a_compilation, way, True)


def test_a_handler_that_does_not_raise_is_called_once():
    in_child(interrupt_a_compilation, "pass", False)


@pytest.mark.parametrize("parser", PARSERS)
def test_mutated_inputs_are_accepted_or_refused(parser):
    accepted, faults = fuzz(parser, range(200))
    assert not faults and 0 < accepted < 200


def short_soak():
    torch.set_num_threads(1)
    # Without a GPU, PyTorch 2.11's Dynamo crashes in these threads, with its own backends too.
    ways = [way for way in WAYS if way != "compile" or torch.__version__ >= "2.12"]
    state = soak(seconds=5, threads=8, ways=ways)
    assert not state.faults, "\n".join(state.faults)
    assert state.counts["call"] > 0


def test_threads_share_models_while_the_settings_change():
    in_child(short_soak)
