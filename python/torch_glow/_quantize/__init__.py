"""Post-training quantization to int8, in the form of PyTorch's fake-quantize operators."""

import collections
import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import nn

from torch_glow._lowered import LoweredModule
from torch_glow._quantize.attention import expose_projections
from torch_glow._quantize.batches import Call, as_batches, calls_of
from torch_glow._quantize.conversion import ConvertedLayer, Precision, SharedInput
from torch_glow._quantize.dataflow import Dataflow
from torch_glow._quantize.layers import Layer, is_layer, obstacle
from torch_glow._quantize.modules import Quantizer
from torch_glow._quantize.norms import fold_norm
from torch_glow._quantize.progress import Progress
from torch_glow._quantize.report import LayerReport, QuantizationReport
from torch_glow._quantize.search import Search, ladder_of
from torch_glow._quantize.statistics import Recorder, Statistics
from torch_glow._snapshot import snapshot

_Module = TypeVar("_Module", bound=nn.Module)
_RANKING_BATCHES = 2  # Layers are ranked by what they do to the results of so many.


def quantize(
    model: _Module,
    calibration_batches: Iterable[Any] | None = None,
    metric: Callable[[_Module], SupportsFloat] | None = None,
    max_drop: float | None = None,
    *,
    weights_only: bool = False,
    progress: bool = True,
) -> _Module:
    """A copy of `model` in eval mode, whose linear layers and convolutions `lower` runs in int8.

    A batch is a tensor, a tuple or a dict, of tensors or NumPy arrays, and may have labels.
    `metric` scores a module, higher being better. With `max_drop`, the layers that hurt most get
    more precision until the score is within that distance of the model's. `weights_only` keeps
    activations in float, and needs no batches. The copy's `quantization_report` lists each layer.
    """
    _check_arguments(model, calibration_batches, metric, max_drop, weights_only)
    batches = None if calibration_batches is None else as_batches(calibration_batches)
    bar = Progress(progress)
    with torch.inference_mode(False), torch.no_grad():
        twin = _trainable_copy(model)
        score = functools.partial(_score, metric, twin) if metric else None
        float_score = score() if score else None
        if float_score is not None and not math.isfinite(float_score):
            raise ValueError(f"The metric gives {float_score} for the model as it is")

        expose_projections(twin)
        names = {m: name or "the model" for name, m in twin.named_modules() if is_layer(m)}
        reasons = {module: obstacle(module, weights_only) for module in names}
        layers = _prepared([Layer(names[m], m) for m in names if not reasons[m]])
        flow = Dataflow(twin, (layer.module for layer in layers))
        seen: dict[Layer, Statistics] = {}
        calls: list[Call] = []
        if batches is not None and layers:
            seen, calls = _calibrate(twin, layers, flow, bar(batches, "Calibrating", "batch"))
            unseen = (layer.module for layer in layers if layer not in seen)
            reasons |= dict.fromkeys(unseen, "calibration never called it")
            layers = [layer for layer in layers if layer in seen]
        elif layers:
            seen = _probe_output_projection(twin, layers)
        if not layers:
            causes = "; ".join(dict.fromkeys(filter(None, reasons.values())))
            raise ValueError(
                "The model has no layer that can be quantized: "
                + (causes or "it has no nn.Linear or convolution module")
            )

        folded = set() if weights_only else _fold_norms(layers, flow, seen)
        converted = []
        for readers in bar(_by_input(layers, flow), "Quantizing", "tensor"):
            for layer in SharedInput(readers, seen, flow, weights_only).layers:
                layer.set_precision(Precision.FINE if weights_only else Precision.FAST)
                converted.append(layer)

        reached = score() if score else None
        if score and float_score is not None and reached is not None and max_drop is not None:
            reached = _within(max_drop, float_score, reached, twin, converted, calls, score, bar)

    reports = {
        x.layer.module: x.report(["batch norm folded"] * (x.layer in folded)) for x in converted
    }
    rows = (
        reports.get(m) or LayerReport(n, "float", note=reasons[m] or "") for m, n in names.items()
    )
    vars(twin)["quantization_report"] = QuantizationReport(tuple(rows), float_score, reached)
    return twin


def _check_arguments(
    model: object, batches: object, metric: object, max_drop: object, weights_only: bool
) -> None:
    if not isinstance(model, nn.Module) or isinstance(
        model, torch.jit.ScriptModule | LoweredModule
    ):
        raise TypeError(
            "quantize takes an nn.Module that has not been scripted, traced or lowered, not "
            f"{type(model).__name__}"
        )
    if any(isinstance(module, Quantizer) for module in model.modules()):
        raise ValueError("The model is already quantized")
    if batches is None and not weights_only:
        raise ValueError("quantize needs calibration batches, unless weights_only is true")
    if metric is not None and not callable(metric):
        raise TypeError(f"metric is a function from a module to a number, not {metric!r}")
    if max_drop is None:
        return
    if not isinstance(max_drop, numbers.Real):
        raise TypeError(f"max_drop is a number, not {type(max_drop).__name__}")
    if metric is None:
        raise ValueError("max_drop needs a metric")
    if not float(max_drop) >= 0:
        raise ValueError(f"max_drop is a distance of 0 or more, so {max_drop} cannot be met")


def _trainable_copy(model: _Module) -> _Module:
    twin = snapshot(model)
    twin.eval()  # A model's own `train` need not return it.
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return twin


def _score(metric: Callable[[_Module], SupportsFloat], model: _Module) -> float:
    value = metric(model)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The metric must give one number, and gave {value!r}") from None


def _prepared(layers: list[Layer]) -> list[Layer]:
    """Each gets a weight that no other of them has. One that is tied to an embedding stays so."""
    owners = collections.Counter(id(layer.weight) for layer in layers)
    for layer in layers:
        weight = layer.weight
        if not weight.isfinite().all():
            raise ValueError(f"The weight of {layer.name} is not finite")
        if owners[id(weight)] > 1:
            layer.module.weight = nn.Parameter(weight.clone(), weight.requires_grad)
    return layers


def _calibrate(
    model: nn.Module, layers: list[Layer], flow: Dataflow, batches: Iterable[Any]
) -> tuple[dict[Layer, Statistics], list[Call]]:
    recorder = Recorder(layers)
    kept: list[Call] = []
    for call in calls_of(model, batches, layers[0].weight.device):
        flow.watch(functools.partial(call.to, model), recorder.add)
        kept = [*kept, call][:_RANKING_BATCHES]
    return recorder.seen, kept


def _probe_output_projection(model: nn.Module, layers: list[Layer]) -> dict[Layer, Statistics]:
    """Calibrates the last layer of a Hugging Face model on the few tokens that the model offers.

    Its input has huge channels whatever the text. Ignoring them changes a fifth of GPT-2's tokens.
    """
    for owner in model.modules():
        if hasattr(type(owner), "dummy_inputs"):
            with contextlib.suppress(Exception):  # Not every model runs on its own example.
                head = owner.get_output_embeddings()  # type: ignore[operator]
                if chosen := [layer for layer in layers if layer.module is head]:
                    flow = Dataflow(owner, [head])
                    return _calibrate(owner, chosen, flow, [owner.dummy_inputs])[0]
    return {}


def _fold_norms(layers: list[Layer], flow: Dataflow, seen: dict[Layer, Statistics]) -> set[Layer]:
    """Gives each layer a bias of its own, and returns those that took in a batch norm."""
    for layer in layers:
        bias = layer.weight.new_zeros(layer.outputs) if layer.bias is None else layer.bias.clone()
        learns = (layer.weight if layer.bias is None else layer.bias).requires_grad
        layer.module.bias = nn.Parameter(bias, learns)
    return {x for x in layers if fold_norm(x, flow.follower(x.module), seen[x].ranks)}


def _by_input(layers: list[Layer], flow: Dataflow) -> list[list[Layer]]:
    readers = collections.defaultdict(list)
    for layer in layers:
        readers[id(flow.siblings(layer.module)), layer.channels, len(layer.kernel)].append(layer)
    return list(readers.values())


def _within(
    max_drop: float,
    float_score: float,
    first_score: float,
    model: nn.Module,
    layers: list[ConvertedLayer],
    calls: list[Call],
    score: Callable[[], float],
    bar: Progress,
) -> float:
    least = float_score - max_drop
    if first_score >= least:
        return first_score
    ladder = ladder_of(model, layers, calls, bar)
    with bar(None, "Searching", "trial") as trials:
        reached = Search(layers, score, least, trials).run(ladder)
    if reached is None:
        raise ValueError(
            f"max_drop={max_drop} cannot be met with any layer quantized. The metric is "
            f"{float_score:.6g} in float, and {first_score:.6g} with every layer quantized."
        )
    return reached
