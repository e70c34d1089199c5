"""Each engine turns a case into a function of no arguments that runs it, as a user would call it.

Imports are local, so that a process loads no other engine's libraries or threads.
"""

import io
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tools.bench.case import CACHE, Case

Call = Callable[[], Any]


def build(case: Case) -> tuple[Any, tuple[Any, ...]]:
    import torch

    from tools.bench.catalog import ALL

    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    module, inputs = ALL[case.name].build()
    if case.mapped_weights:
        module.load_state_dict(torch.load(case.weights, mmap=True), assign=True)
    return module, inputs


def examples_for(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Other values to capture with, so that a result which was baked in fails the check."""
    return tuple(x.roll(1) for x in inputs)


def trace(case: Case) -> tuple[Any, tuple[Any, ...]]:
    from torch_glow import jit

    module, inputs = build(case)
    return jit.trace(module, examples_for(inputs), check_trace=False), inputs


def eager(case: Case) -> Call:
    module, inputs = build(case)
    return partial(module, *inputs)


def frozen(case: Case) -> Call:
    from torch_glow import jit

    traced, inputs = trace(case)
    return partial(jit.optimize_for_inference(traced), *inputs)


def prepare_inductor() -> Any:
    """Returns its configuration."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE / "inductor")
    # A pool of compiling processes would still be starting while we time.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    from torch._inductor import config, cpu_vec_isa

    if not cpu_vec_isa.pick_vec_isa():
        raise RuntimeError("Inductor found no vector instruction set, and would run scalar code")
    return config


def inductor(case: Case) -> Call:
    config = prepare_inductor()
    import torch

    config.freezing = config.cpp_wrapper = True
    torch.compiler.reset()
    module, inputs = build(case)
    return partial(torch.compile(module, dynamic=False), *inputs)


def onnxruntime(case: Case, file: Path | None = None, **extra: Any) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = case.threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(
        file or case.onnx, options, providers=["CPUExecutionProvider"], **extra
    )
    names = [port.name for port in session.get_inputs()]
    feed = dict(zip(names, case.reference().inputs, strict=True))
    return partial(session.run, [port.name for port in session.get_outputs()], feed)


def openvino_model(case: Case, hint: str, file: Path | None = None) -> tuple[Any, Any]:
    """The package, and the compiled model."""
    # When this import fails, OpenVINO uses a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None
    import openvino as ov

    options = {
        "PERFORMANCE_HINT": hint,
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": case.threads,
    }
    if hint == "THROUGHPUT":
        options["NUM_STREAMS"] = case.threads
    return ov, ov.Core().compile_model(file or case.onnx, "CPU", options)


def feed_request(request: Any, case: Case) -> Call:
    import openvino as ov

    for index, array in enumerate(case.reference().inputs):
        request.set_input_tensor(index, ov.Tensor(array))
    return partial(request.infer, share_outputs=True)


def openvino(case: Case, file: Path | None = None) -> Call:
    return feed_request(openvino_model(case, "LATENCY", file)[1].create_infer_request(), case)


def compiled_only(call: Call) -> Call:
    """Fails unless our backend runs the call, with no group falling back to PyTorch."""
    import torch_glow

    before = torch_glow.stats()
    call()
    after = torch_glow.stats()
    runs, fallbacks = (after[key] - before[key] for key in ("compiled_runs", "fallback_runs"))
    if fallbacks or not runs:
        raise RuntimeError(f"{runs} groups ran compiled, and {fallbacks} fell back")
    return call


def lower(case: Case, fp16: bool = False, int8_weights: bool = False) -> Call:
    import torch_glow

    module, inputs = build(case)
    if int8_weights:
        module = torch_glow.quantize(module, weights_only=True, progress=False)
    lowered = torch_glow.lower(module, examples_for(inputs), "CPU", convert_to_fp16=fp16)
    return compiled_only(partial(lowered, *inputs))


def fusion_pass(case: Case, reload: bool = False) -> Call:
    import torch_glow

    torch_glow.setGlowBackend("CPU")
    torch_glow.enableFusionPass()
    traced, inputs = trace(case)
    if reload:
        saved = io.BytesIO()
        torch_glow.jit.save(traced, saved)
        traced = torch_glow.jit.load(io.BytesIO(saved.getvalue()))
    return compiled_only(partial(traced, *inputs))


def through_dynamo(case: Case, backend: Any = "glow") -> Call:
    import torch

    torch.compiler.reset()
    module, inputs = build(case)
    return partial(torch.compile(module, backend=backend, dynamic=False), *inputs)


def compile_glow(case: Case) -> Call:
    return compiled_only(through_dynamo(case))


def dynamo_alone(case: Case) -> Call:
    """Dynamo's own cost: its backend gives the answer that it worked out beforehand."""

    def remember(graph: Any, examples: Any) -> Any:
        answer = graph(*examples)
        return lambda *inputs: answer

    return through_dynamo(case, remember)


def dynamo_and_pass(case: Case) -> Call:
    """Dynamo's guards cost more when a model's run has pushed them out of the caches."""
    fused = fusion_pass(case)
    return through_dynamo(case, lambda graph, examples: lambda *inputs: (fused(),))


PEERS = {
    "eager": eager,
    "frozen": frozen,
    "inductor": inductor,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
}
OURS = {
    "lower": lower,
    "pass": fusion_pass,
    "compile": compile_glow,
    "loaded": partial(fusion_pass, reload=True),
}
CONTROLS = {"dynamo": dynamo_alone, "dynamo_pass": dynamo_and_pass}
ENGINES: dict[str, Callable[[Case], Call]] = PEERS | OURS | CONTROLS
READ_ONNX = {"onnxruntime", "openvino"}
# These skip autograd's bookkeeping on each operator in inference mode.
PREFER_INFERENCE_MODE = {"eager", "frozen", "x86"}
