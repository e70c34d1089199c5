"""What each process of the GPU benchmark does: all the engines on one workload."""

import copy
import gc
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import torch_glow
from tools.bench import workloads
from tools.bench.engines import compiled_only, examples_for
from tools.bench.report import Result

PEERS = ("eager", "compile")
VARIANTS = ("no-tiles", "no-clusters", "no-branches", "no-overlap")
ENGINES = (*PEERS, "lower", "pass", "converted", *VARIANTS)
ROUNDS, ROUND_SECONDS = 5, 0.03
WARM_UP_CALLS = 5  # Both torch.compile and we record a graph on a later call than the first.

# The `graphs` with about a gigabyte of inputs or of outputs in fp32.
HUGE = {
    workloads.bias_gelu: (81920, 3072),
    workloads.residual_norm: (163840, 768),
    workloads.masked_softmax: (64, 16, 512, 512),
    workloads.lstm_gates: (65536, 4096),
    workloads.box_iou: (16000, 16000),
    workloads.rms_rotary: (64, 64, 1024, 64),
}
WORKLOADS = workloads.WORKLOADS | {
    f"{make.__name__}_huge": workloads.Workload(
        f"{make.__name__}_huge", "huge", partial(make, *shape)
    )
    for make, shape in HUGE.items()
}


@dataclass(frozen=True)
class Job:
    name: str
    precision: str
    device: str
    engines: tuple[str, ...]


def engines_for(workload: workloads.Workload, precision: str, chosen: Iterable[str]) -> tuple:
    """Leaves out those that would run the same code as `lower`."""
    idle = {"converted"} if precision == "fp32" else set()
    if workload.suite != "models":
        idle = {"converted", *VARIANTS}
    return tuple(engine for engine in chosen if engine not in idle)


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _batch(call: Callable, calls: int) -> float:
    _wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    _wait()
    return (time.perf_counter() - start) / calls


def _build(name: str, device: str) -> workloads.Built:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    with torch.device(device if WORKLOADS[name].suite == "huge" else "cpu"):
        module, inputs = WORKLOADS[name].build()
    return module.to(device), tuple(x.to(device) for x in inputs)


def describe(device: str) -> tuple[str, float]:
    """The machine, and the bytes read and written in a second by a copy of a gigabyte."""
    source = torch.randn(2**28, device=device)
    call = partial(torch.empty_like(source).copy_, source)
    seconds = min(_batch(call, 5) for _ in range(3))
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU tensors"
    return f"{name}, PyTorch {torch.__version__}", 2 * source.nbytes / seconds


def first_result(name: str, device: str) -> float:
    """From a model on the device, which eager has not run, to its answer through `lower`."""
    module, inputs = _build(name, device)
    with tempfile.TemporaryDirectory() as os.environ["TORCH_GLOW_CACHE_DIR"]:
        return _batch(lambda: torch_glow.lower(module, inputs, "CUDA")(*inputs), 1)


def _prepare(engine: str, module: torch.nn.Module, inputs: tuple) -> Callable:
    if engine == "eager":
        return partial(module, *inputs)
    if engine == "compile":
        return partial(torch.compile(module, mode="reduce-overhead", dynamic=False), *inputs)
    os.environ["TORCH_GLOW_CUDA_OFF"] = engine.removeprefix("no-") if engine in VARIANTS else ""
    examples = examples_for(inputs)
    if engine == "pass":
        fast = torch_glow.jit.trace(module, examples, check_trace=False)
    else:
        fast = torch_glow.lower(module, examples, "CUDA", convert_to_fp16=engine == "converted")
    return compiled_only(partial(fast, *inputs))


def _distance(result: object, exact: list[torch.Tensor]) -> float:
    pairs = zip(tree_leaves(result), exact, strict=True)
    return torch.stack([(a.float() - b).norm() / b.norm() for a, b in pairs]).max().item()


_calls: dict[str, Callable] = {}
_results: dict[str, Result] = {}
_moved = 0


def load(job: Job) -> None:
    """Compiles each engine. Its answer may be a few times as far from the exact one as eager's."""
    global _moved
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(2)
    torch_glow.setGlowBackend("CUDA")
    torch_glow.enableFusionPass()
    module, inputs = single = _build(job.name, job.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = tree_leaves(module(*inputs))
    if job.precision == "fp16":
        module = copy.deepcopy(module).half()
        inputs = tuple(x.half() if x.is_floating_point() else x for x in inputs)
    eager = tree_leaves(module(*inputs))
    _moved = sum(x.nbytes for x in (*inputs, *eager))
    tolerance = max(1e-4, 4 * _distance(eager, exact))
    del eager
    _results.clear()
    for engine in job.engines:
        result = _results[engine] = Result()
        try:
            call = _prepare(engine, *(single if engine == "converted" else (module, inputs)))
            _batch(call, WARM_UP_CALLS)
            result.distance = _distance(call(), exact)
            if not result.distance <= tolerance:
                raise RuntimeError(f"it is off by {result.distance:.1e}, above {tolerance:.1e}")
            _calls[engine] = call
        except Exception as error:  # One engine's failure leaves the rest of the row valid.
            result.failure = f"{type(error).__name__}: {error}"
    del exact
    torch.cuda.empty_cache()


def time_all() -> tuple[dict[str, Result], int]:
    """Each engine's rounds, interleaved, and the bytes of the inputs and outputs."""
    counts = {name: max(3, int(ROUND_SECONDS / _batch(call, 3))) for name, call in _calls.items()}
    for _ in range(ROUNDS):
        for name in _calls:
            _results[name].rounds.append(_batch(_calls[name], counts[name]))
    _calls.clear()
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return _results, _moved
