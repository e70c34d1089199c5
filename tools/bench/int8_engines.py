"""How each engine quantizes a workload into a file, and how it runs that file.

Imports are local, so that a process loads no other engine's libraries or threads. Where a peer
offers 7-bit weights it gets them: they cost it no time, and without VNNI its sums saturate.
"""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from tools.bench import engines
from tools.bench.case import Case
from tools.bench.engines import Call


def calibration(case: Case) -> tuple[list[tuple[Any, ...]], bool]:
    """The inputs, and whether they are text."""
    from tools.bench import pretrained

    return pretrained.calibration(case.name), pretrained.is_text(case.name)


def feeds(case: Case, batches: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
    import onnx

    names = [port.name for port in onnx.load(case.onnx).graph.input]
    return [{n: x.numpy() for n, x in zip(names, batch, strict=True)} for batch in batches]


def timed_inputs(case: Case) -> tuple[Any, ...]:
    import torch

    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    return tuple(map(torch.tensor, case.reference().inputs))


def make_ours(case: Case, file: Path) -> None:
    import torch

    import torch_glow

    model = engines.build(case)[0]
    batches = [tuple(map(torch.cat, zip(*part, strict=True))) for part in by_eights(case)]
    torch.save(torch_glow.quantize(model, batches, progress=False), file)


def by_eights(case: Case) -> list[list[tuple[Any, ...]]]:
    inputs = calibration(case)[0]
    return [inputs[start : start + 8] for start in range(0, len(inputs), 8)]


def run_ours(case: Case, file: Path) -> Call:
    import torch

    import torch_glow

    inputs = timed_inputs(case)
    model = torch.load(file, weights_only=False)
    lowered = torch_glow.lower(model, engines.examples_for(inputs), backend="CPU")
    return engines.compiled_only(partial(lowered, *inputs))


def make_x86(case: Case, file: Path) -> None:
    """Static for convolutions and dynamic for transformers, as PyTorch advises, and frozen."""
    import torch
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    from torch_glow import jit

    torch.backends.quantized.engine = "x86"
    (model, inputs), (batches, is_text) = engines.build(case), calibration(case)
    if is_text:
        layers = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        model = quantization.quantize_dynamic(model, layers)
    else:
        # A ReLU6 would be a pass of its own. As a ReLU it is fused, and the codes end at 6.
        sixes = [module for module in model.modules() if isinstance(module, torch.nn.ReLU6)]
        for module in sixes:
            module.__class__ = torch.nn.ReLU
        mapping = quantization.get_default_qconfig_mapping("x86")
        model = quantize_fx.prepare_fx(model, mapping, inputs)
        relus = [m for m in model.modules() if sixes and isinstance(m, torch.nn.ReLU)]
        hooks = [m.register_forward_hook(lambda _, args, y: y.clamp(max=6)) for m in relus]
        for batch in batches:
            model(*batch)
        for hook in hooks:
            hook.remove()
        model = quantize_fx.convert_fx(model)
    jit.save(jit.freeze(jit.trace(model.eval(), inputs, check_trace=False)), file)


def run_x86(case: Case, file: Path) -> Call:
    import torch

    from torch_glow import jit

    torch.backends.quantized.engine = "x86"
    return partial(jit.load(file), *timed_inputs(case))


def make_onnxruntime(case: Case, file: Path, static: bool) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization

    batches, is_text = calibration(case)
    # Its optimizer would turn a transformer's products into Gemms, which then stay in float.
    quantization.quant_pre_process(
        case.onnx, file, skip_optimization=is_text, skip_symbolic_shape=True
    )
    options: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    if is_text:
        # Only the products with weights, and their results stay in float.
        graph = onnx.load(file).graph
        weights = {tensor.name for tensor in graph.initializer}
        products = [n for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
        options["op_types_to_quantize"] = ["MatMul"]
        options["nodes_to_quantize"] = [node.name for node in products]
        options["extra_options"] = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    elif not static:
        options = {"weight_type": quantization.QuantType.QUInt8}  # Its ConvInteger needs this.
    if not static:
        quantization.quantize_dynamic(file, file, **options)
        return

    class Reader(quantization.CalibrationDataReader):
        left = iter(feeds(case, batches))

        def get_next(self) -> dict[str, Any] | None:
            return next(self.left, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(file, file, Reader(), activation_type=unsigned, **options)


def run_onnxruntime(case: Case, file: Path) -> Call:
    # That rewrite keeps quantized products from being fused, or fails on them.
    return engines.onnxruntime(case, file, disabled_optimizers=["MatMulAddFusion"])


def make_openvino(case: Case, file: Path) -> None:
    sys.modules["openvino_telemetry"] = None  # So that nothing is sent.
    import nncf
    import openvino as ov

    batches, is_text = calibration(case)
    quantized = nncf.quantize(
        ov.Core().read_model(case.onnx),
        nncf.Dataset(feeds(case, batches)),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if is_text else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE
        ),
    )
    ov.save_model(quantized, file, compress_to_fp16=False)


@dataclass(frozen=True)
class Int8Engine:
    file_name: str
    make: Callable[[Case, Path], None]
    run: Callable[[Case, Path], Call]
    packages: tuple[str, ...]

    def recipe(self) -> str:
        """It changes when the file would."""
        parts = [inspect.getsource(getattr(self.make, "func", self.make))]
        if self.make is make_ours:
            package = Path(importlib.util.find_spec("torch_glow").origin).parent
            parts += [source.read_text() for source in sorted(package.glob("_quantize/*.py"))]
        return " ".join([*parts, *map(metadata.version, self.packages)])


INT8_PEERS = {
    "x86": Int8Engine("model.pt", make_x86, run_x86, ()),
    "ort_static": Int8Engine(
        "model.onnx", partial(make_onnxruntime, static=True), run_onnxruntime, ("onnxruntime",)
    ),
    "ort_dynamic": Int8Engine(
        "model.onnx", partial(make_onnxruntime, static=False), run_onnxruntime, ("onnxruntime",)
    ),
    "openvino": Int8Engine("model.xml", make_openvino, engines.openvino, ("openvino", "nncf")),
}
INT8_ENGINES = INT8_PEERS | {"int8": Int8Engine("model.pt", make_ours, run_ours, ())}
