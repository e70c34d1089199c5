"""How the package gets on with the rest of a process. Each program runs in a new one."""

import ctypes.util
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.observing import run_python
from torch_glow import _native

WARM = """
import torch, torch_glow
torch.set_grad_enabled(False)
torch_glow.enableFusionPass()
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
x = torch.randn(2048, 64)
modules = [torch_glow.lower(model, x), torch_glow.jit.trace(model, x, check_trace=False)]

def check(x):
    before = torch_glow.stats()["compiled_runs"]
    results = [module(x)[:1] for module in modules]
    assert all(torch.allclose(result, model(x[:1]), atol=1e-4) for result in results)
    assert torch_glow.stats()["compiled_runs"] >= before + 2

check(x)
"""


def assert_succeeds(program):
    process = run_python(program)
    assert process.returncode == 0, process.stderr
    return process


def test_importing_changes_nothing_and_gradients_are_warned_about_once():
    process = assert_succeeds(
        """
        import warnings, torch
        names = set(vars(torch.jit))
        import torch_glow
        assert set(vars(torch.jit)) == names
        assert torch._C._jit_set_profiling_executor(True) and torch._C._jit_set_profiling_mode(True)
        torch_glow.enableFusionPass()
        torch_glow.setGlowBackend("Interpreter")
        model, x = torch.nn.Conv1d(2, 2, 1), torch.ones(1, 2, 2)
        fused = torch_glow.jit.trace(model, x)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with torch.no_grad():
                fused(x)
            assert not caught
            assert fused(x).grad_fn and fused(x.requires_grad_()).grad_fn
        print(*[warning.message for warning in caught])
        """
    )
    assert process.stdout.count("torch.no_grad") == 1


def test_another_pytorch_is_refused():
    process = run_python("import torch; torch.__version__ = '1.2.3+cpu'; import torch_glow")
    assert "ImportError: torch_glow was built against PyTorch 2." in process.stderr
    assert "1.2.3+cpu" in process.stderr and "pip install" in process.stderr


def test_fork_and_exit_under_a_daemon_thread(cpu_backend):
    assert_succeeds(
        WARM
        + """
import os, signal, threading
if os.fork() == 0:
    signal.alarm(60)
    check(x)
    check(x[:1500])
    os._exit(0)
assert os.wait()[1] == 0
# PyTorch itself aborts if the exit finds a daemon thread slicing or freeing a tensor.
started, row, results = threading.Event(), x[:1], []
def keep_calling():
    while True:
        results.append(modules[0](row))
        started.set()
threading.Thread(target=keep_calling, daemon=True).start()
started.wait()
"""
    )


def test_fork_while_other_threads_call_compile_and_capture(cpu_backend):
    assert_succeeds(
        """
import itertools, os, signal, threading, torch, torch_glow
torch.set_num_threads(2)

class Model(torch.nn.Linear):
    def forward(self, x, shift=0):
        return super().forward(x).relu() + shift

model, x = Model(128, 16).requires_grad_(False), torch.randn(6, 128)
called, compiling, captured, idle = (torch_glow.lower(model, x) for _ in range(4))
done = threading.Event()

def repeat(step):
    for i in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
        step(i)

def check(module, *args):
    before = torch_glow.stats()["compiled_runs"]
    assert torch.allclose(module(*args), model(*args), atol=1e-4)
    assert torch_glow.stats()["compiled_runs"] > before

steps = lambda i: called(x), lambda i: compiling(torch.ones(i % 999, 128)), lambda i: captured(x, i)
threads = [threading.Thread(target=repeat, args=[step], daemon=True) for step in steps]
for thread in threads:
    thread.start()
for _ in range(12):
    if os.fork() == 0:
        signal.alarm(200)
        for module in called, compiling, captured, idle:
            check(module, x)
            check(module, torch.randn(1000, 128))
        check(captured, x, -1)
        os._exit(0)
    assert os.wait()[1] == 0
done.set()
for thread in threads:
    thread.join()
"""
    )


def other_llvms():
    statements = [
        f"import {name}" for name in ("triton", "llvmlite") if importlib.util.find_spec(name)
    ]
    libraries = filter(None, (ctypes.util.find_library(f"LLVM-{v}") for v in range(30, 13, -1)))
    if library := next(libraries, None):
        statements.append(f"import ctypes; ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL)")
    return "\n".join(statements)


@pytest.mark.parametrize("first", [False, True])
def test_another_llvm_and_exit_by_exception(cpu_backend, first):
    others = other_llvms()
    if not others:
        pytest.skip("there is no other LLVM here")
    parts = [others, WARM] if first else [WARM, others]
    process = run_python("\n".join([*parts, "check(x[:7]); raise KeyError('the end')"]))
    assert process.returncode == 1 and process.stderr.endswith("KeyError: 'the end'\n")


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_only_our_own_symbols_are_exported():
    def exported(file):
        command = ["nm", "-D", "--defined-only", "--demangle", "--format=just-symbols", file]
        return subprocess.check_output(command, text=True).splitlines()

    module = Path(_native.__file__)
    assert exported(module) == ["PyInit__native"]
    names = exported(module.parent / "lib" / "libtorch_glow.so")
    assert names and all("glow::" in name and "llvm" not in name for name in names)


def test_memory_levels_off(cpu_backend):
    assert_succeeds(
        """
import ctypes, gc, resource, torch, torch_glow
torch.set_grad_enabled(False)
torch_glow.enableFusionPass()

def megabytes():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() / 2**20

def growth(step, count):
    for i in range(count):
        if i == count // 4:
            before = megabytes()
        step(i)
    return megabytes() - before

fast = torch_glow.lower(torch.nn.Softmax(0), torch.ones(1))
lengths = growth(lambda i: fast(torch.ones(i + 1)), 5000)
assert lengths < 4, lengths

def make_and_drop(i):
    model, x = torch.nn.Linear(512, 512), torch.ones(32, 512)
    torch_glow.lower(model, x)(x)
    torch_glow.jit.trace(model, x, check_trace=False)(x)

# Each pair holds 4 MB of weights while it lives, and PyTorch keeps 0.05 MB of each trace.
modules = growth(make_and_drop, 200)
assert modules < 20, modules
assert torch_glow.stats()["fallback_runs"] == 0
"""
    )
