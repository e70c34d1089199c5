"""Gives a model its quantizers, and sets each layer to a precision as often as a search asks."""

import copy
import enum
import inspect
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_glow._quantize.dataflow import Dataflow
from torch_glow._quantize.layers import Layer
from torch_glow._quantize.modules import Quantizer, quantize_before_pool, quantize_output
from torch_glow._quantize.ranges import Encoding, Ranges, some_of
from torch_glow._quantize.report import LayerReport, decibels
from torch_glow._quantize.rounding import in_blocks, round_filters, scales_of
from torch_glow._quantize.statistics import Statistics

_MAX_POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d}  # By the axes that they pool.
# The most noise, 30 dB, with which a tensor is rounded for all its readers and so not smoothed.
_MOST_SHARED_NOISE = 1e-3
# Its range suits the layers, which may ignore a channel that the other readers need. 20 dB.
_MOST_UNWEIGHTED_NOISE = 1e-2
# Other runtimes add the bias to the integer sums. To get the same answers it is a whole number of
# their steps, and at most so many.
_MOST_BIAS_STEPS = 1 << 22


class Precision(enum.IntEnum):
    FAST = 0  # Codes that the fastest kernels can take.
    FINE = 1  # All 8 bits.
    FLOAT = 2


@dataclass(frozen=True)
class _Rounded:
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    noise: float  # Relative to the signal, in the result.


class SharedInput:
    """A tensor, and the layers that read it."""

    def __init__(
        self, layers: list[Layer], seen: dict[Layer, Statistics], flow: Dataflow, weights_only: bool
    ) -> None:
        first = layers[0]
        shape, device = (first.channels, *[1] * len(first.kernel)), first.weight.device
        self.quantizer = Quantizer(shape).to(device).eval()
        self.encoding, self.noise = Encoding(), 0.0
        self._at_source: Quantizer | None = None
        self._suits_all = False
        if all(x in seen for x in layers):
            is_skipped = any(flow.is_skipped(x.module) for x in layers)
            if first.conv and (source := flow.source({x.module for x in layers})):
                self._at_source = _attach(source, self.quantizer, len(first.kernel), is_skipped)
            ranges = Ranges([seen[x] for x in layers], [x.filters() for x in layers], weights_only)
            plain = ranges.plain() if self._at_source is not None and is_skipped else None
            if (
                plain
                and ranges.noise_of(plain) <= _MOST_SHARED_NOISE
                and ranges.unweighted_noise_of(plain) <= _MOST_UNWEIGHTED_NOISE
            ):
                self.encoding, self._suits_all = plain, True
            else:
                self.encoding, self._suits_all = ranges.best(), not is_skipped
            self.noise = ranges.noise_of(self.encoding)
        self.layers = [ConvertedLayer(x, self, seen.get(x), weights_only) for x in layers]

    @property
    def is_rounded_at_source(self) -> bool:
        return self._at_source is not None and self._at_source.rounds

    def place_quantizer(self) -> None:
        chosen = self.quantizer
        if self._at_source is not None:
            self._at_source.configure()
            self.quantizer.configure()
            if self._suits_all and all(x.precision != Precision.FLOAT for x in self.layers):
                chosen = self._at_source
        chosen.configure(self.encoding.factors, self.encoding.scale, self.encoding.zero_point)


def _pools_codes(module: nn.Module, axes: int) -> bool:
    """Whether it is a max pool that keeps channels apart, and that `lower` runs on codes."""
    is_plain = type(module) is _MAX_POOLS.get(axes) and "forward" not in vars(module)
    return is_plain and module.dilation in (1, (1,) * axes, [1] * axes)


def _attach(source: nn.Module, like: Quantizer, axes: int, is_skipped: bool) -> Quantizer | None:
    """Puts a quantizer where a tensor is made, if that can save storing it in float."""
    is_pool = _pools_codes(source, axes)
    if not (is_pool or is_skipped) or hasattr(source, "result_quantizer"):
        return None
    # TorchScript wants a hook's type to name all of the module's arguments.
    if len(inspect.signature(source.forward).parameters) != 1:
        return None
    source.result_quantizer = quantizer = copy.deepcopy(like)
    if is_pool:
        source.register_forward_pre_hook(quantize_before_pool)
    else:
        source.register_forward_hook(quantize_output)
    return quantizer


class ConvertedLayer:
    """A layer with its quantizers. It starts in float."""

    def __init__(
        self, layer: Layer, shared: SharedInput, seen: Statistics | None, weights_only: bool
    ) -> None:
        self.layer, self.precision = layer, Precision.FLOAT
        self._input, self._seen, self._weights_only = shared, seen, weights_only
        self._filters = layer.filters()
        self._bias = None if layer.bias is None else layer.bias.to("cpu", copy=True)
        self._rounded: dict[Precision, _Rounded] = {}
        shape = [1] * layer.weight.dim()
        shape[1 - layer.output_axis] = layer.channels // layer.groups
        self._quantizer = Quantizer(shape, layer.output_axis, layer.outputs)
        layer.module.__class__ = layer.quantized_type
        layer.module.input_quantizer = shared.quantizer
        layer.module.weight_quantizer = self._quantizer.to(layer.weight.device).eval()

    @property
    def noises(self) -> tuple[float, float]:
        """From the input and from the weight, relative to the result."""
        if self.precision == Precision.FLOAT:
            return 0.0, 0.0
        return self._input.noise, self._rounded[self.precision].noise

    def set_precision(self, precision: Precision) -> None:
        if precision == self.precision:
            return
        self.precision = precision
        filters, bias = self._filters, self._bias
        if precision == Precision.FLOAT:
            self._quantizer.configure()
        else:
            if precision not in self._rounded:
                self._rounded[precision] = self._round(fast=precision == Precision.FAST)
            rounded, factors = self._rounded[precision], self._input.encoding.factors
            filters, bias = self._values(rounded.codes, rounded.scales), rounded.bias
            self._quantizer.configure(
                None if factors is None else 1 / factors, rounded.scales.flatten()
            )
        self.layer.set_filters(filters)
        if bias is not None and self.layer.bias is not None:
            self.layer.bias.copy_(bias)
        self._input.place_quantizer()

    def report(self, notes: list[str]) -> LayerReport:
        if self.precision == Precision.FLOAT:
            return LayerReport(self.layer.name, "float", note="kept for the metric")
        if self._input.encoding.factors is not None:
            notes = [*notes, "smoothed"]
        if self._input.is_rounded_at_source:
            notes = [*notes, "input rounded at its source"]
        precision = "int8" if self.precision == Precision.FAST else "int8, fine"
        input_snr, weight_snr = map(decibels, self.noises)
        name = "int8 weights" if self._weights_only else precision
        return LayerReport(self.layer.name, name, input_snr, weight_snr, ", ".join(notes))

    @property
    def _factors(self) -> Tensor:
        """Of the input's channels, for the last two axes of the filters."""
        factors = self._input.encoding.factors
        return torch.ones(1, 1) if factors is None else factors[:, None]

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The weight keeps its meaning, for code that reads it without the input's factors."""
        return codes * scales[..., None, None] * self._factors

    def _round(self, fast: bool) -> _Rounded:
        filters, bias, seen = self._filters, self._bias, self._seen
        input_scale = self._input.encoding.scale
        least: Tensor | float = 0
        if bias is not None and input_scale is not None:
            least = bias.abs().view(len(filters), -1) / input_scale / _MOST_BIAS_STEPS
        steps = filters / self._factors
        scales = scales_of(steps, fast, least)
        steps /= scales[..., None, None]
        if seen is None:
            codes = steps.round_()
            noise = torch.dist(self._values(codes, scales), filters) / filters.norm()
            return _Rounded(codes.to(torch.int8), scales, bias, float(noise.nan_to_num(0)) ** 2)

        shape = (len(filters), 1, *filters.shape[2:])
        means, covariance = (seen.sums / seen.patches).view(shape), seen.products / seen.patches
        if not self._weights_only:  # The bias makes up for the mean.
            covariance = covariance - in_blocks(means).mT @ in_blocks(means)
        factors = in_blocks(self._factors.expand(shape))
        codes = round_filters(steps, covariance * factors * factors.mT, seen.patches, fast)
        values = self._values(codes, scales)

        def power(weights: Tensor) -> Tensor:
            blocks = in_blocks(some_of(weights))
            return (blocks @ covariance * blocks).sum()

        noise = float((power(values - filters) / power(filters)).nan_to_num(0, 0, 0))
        if bias is not None and input_scale is not None:
            drift = (self._input.encoding.round_trip(seen.rows) - seen.rows).mean(0)
            shifted = means + drift.view(len(filters), 1, -1, 1)
            bias = bias + (filters * means - values * shifted).sum((2, 3)).flatten()
            step = scales.flatten() * input_scale
            bias = (bias / step).nan_to_num(0).round() * step
        return _Rounded(codes.to(torch.int8), scales, bias, noise)
