"""Chooses how a tensor is smoothed and clipped, by the error that reaches the layers' results."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_glow._quantize.rounding import scales_of
from torch_glow._quantize.statistics import Statistics

_STEPS = 255
_CLIPS = torch.tensor([1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3])
# Clipped errors all have one sign, and other data has longer tails. At face value, clipping added a
# tenth to MobileNetV2's error.
_CLIP_COST = 8
_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
# Smoothing costs a multiplication, and clips channels that calibration saw only quiet. So it is for
# tensors with more noise than this, 38 dB, and has to leave at most this share of it.
_QUIET, _WORTHWHILE = 1.6e-4, 0.8
# Few rows miss the extremes: MobileNetV2's pooled features passed those of 24 images 2.6 times. A
# range grows by this over the root of their number, while its noise stays under 36 dB.
_HEADROOM, _MOST_ROOMY_NOISE = 10, 2.5e-4
_FEEDBACK_GAIN = 0.5  # About the share of the weights' noise that error feedback leaves.
_JUDGED_FILTERS = 256


@dataclass(frozen=True)
class Encoding:
    """The tensor times `factors`, in codes of one scale. Without a scale it stays in float."""

    factors: Tensor | None = None
    scale: Tensor | None = None
    zero_point: int = 0

    def round_trip(self, rows: Tensor) -> Tensor:
        if self.scale is None:
            return rows
        factors = 1 if self.factors is None else self.factors
        scale = self.scale.item()
        rounded = torch.fake_quantize_per_tensor_affine(
            rows * factors, scale, self.zero_point, 0, _STEPS
        )
        return rounded / factors


class Ranges:
    """The choices for a tensor that is multiplied by these filters."""

    def __init__(self, seen: list[Statistics], filters: list[Tensor], weights_only: bool) -> None:
        self._weights_only = weights_only
        self._low = torch.stack([s.low for s in seen]).amin(0).clamp(max=0)
        self._high = torch.stack([s.high for s in seen]).amax(0).clamp(min=0)
        self._rows = torch.cat(list({id(s): s.rows for s in seen}.values()))
        # How much of a channel's noise reaches the results.
        self._gains = sum((f.square().sum((1, 3)).flatten() for f in filters), torch.zeros(()))
        self._nonzero = (self._rows != 0).float().mean(0)
        self._powers = self._rows.square().mean(0)
        if not weights_only:
            self._powers = (self._powers - self._rows.mean(0).square()).clamp(min=0)
        self._signal = float(self._powers @ self._gains)
        self._headroom = 1 + _HEADROOM / max(s.count for s in seen) ** 0.5
        self._filters = filters

    def plain(self) -> Encoding:
        return self._with_headroom(*self._clipped(None))

    def best(self) -> Encoding:
        best = self._clipped(None)
        is_quiet = not self._weights_only and best[0] <= _QUIET * self._signal
        if is_quiet or any(len(filters) > 1 for filters in self._filters):
            return self._with_headroom(*best)
        least = (best[0] + self._weight_noise(torch.ones(1))) * _WORTHWHILE
        reach = self._powers.sqrt() if self._weights_only else self._high.maximum(-self._low)
        for strength in _STRENGTHS:
            factors = _tamed(self._gains.sqrt()) ** (1 - strength) / _tamed(reach) ** strength
            smoothed = self._clipped(factors)
            noise = smoothed[0] + self._weight_noise(factors)
            if noise < least:
                least, best = noise, smoothed
        return self._with_headroom(*best)

    def noise_of(self, encoding: Encoding) -> float:
        """Relative to the signal, as both reach the results."""
        noise = (encoding.round_trip(self._rows) - self._rows).square().mean(0)
        return float((noise @ self._gains / self._signal).nan_to_num(0, 0))

    def unweighted_noise_of(self, encoding: Encoding) -> float:
        """Relative to the tensor itself, for a reader that minds every channel."""
        ratio = torch.dist(encoding.round_trip(self._rows), self._rows) / self._rows.norm()
        return float(ratio.nan_to_num(0)) ** 2

    def _with_headroom(self, noise: float, encoding: Encoding) -> Encoding:
        # Several channels reach the very same top only if something caps them, as ReLU6 does.
        top = self._high.max()
        is_capped = encoding.factors is None and top > 0 and (self._high == top).sum() > 1
        if encoding.scale is None or noise <= 0 or is_capped:
            return encoding
        affordable = max(_MOST_ROOMY_NOISE * self._signal / noise, 1) ** 0.5
        return replace(encoding, scale=encoding.scale * min(self._headroom, affordable))

    def _weight_noise(self, factors: Tensor) -> float:
        noise = 0.0
        for filters in self._filters:
            judged = some_of(filters) / factors[:, None]
            scales = scales_of(judged, fast=not self._weights_only)
            scales = scales * judged.flatten(2).any(2)
            noise += float(scales.square().mean()) * filters.shape[1] * filters.shape[3]
        return noise / 12 * _FEEDBACK_GAIN * float((self._powers * factors**2).sum())

    def _clipped(self, factors: Tensor | None) -> tuple[float, Encoding]:
        if self._weights_only:
            return 0.0, Encoding(factors)
        by = torch.ones_like(self._low) if factors is None else factors
        rows, gains = self._rows * by, self._gains / by**2
        lows, highs = (self._low * by).min() * _CLIPS, (self._high * by).max() * _CLIPS
        scales = (highs - lows[:, None]) / _STEPS
        noise = scales**2 / 12 * (gains @ self._nonzero)
        noise += _CLIP_COST * (_excess(rows, gains, highs) + _excess(-rows, gains, -lows)[:, None])
        below, above = divmod(int(noise.argmin()), len(_CLIPS))
        scale = scales[below, above]
        if scale < torch.finfo(torch.float32).tiny:
            scale = torch.ones(())
        zero_point = int((-lows[below] / scale).round().clamp(0, _STEPS))
        return float(noise[below, above]), Encoding(factors, scale, zero_point)


def some_of(filters: Tensor) -> Tensor:
    """Enough of them to judge the noise by."""
    return filters[:, :: -(-filters.shape[1] // _JUDGED_FILTERS)]


def _tamed(x: Tensor) -> Tensor:
    """Relative to the median. A channel that was quiet in calibration may not stay so."""
    live = x[x > 0]
    return (x / live.median()).clamp(min=0.25) if len(live) else torch.ones_like(x)


def _excess(rows: Tensor, gains: Tensor, limits: Tensor) -> Tensor:
    """The noise from clipping at each of the limits, which fall."""
    row, channel = (rows > limits[-1]).nonzero(as_tuple=True)
    beyond = (rows[row, channel] - limits[:, None]).clamp(min=0)
    return beyond.square() @ gains[channel] / len(rows)
