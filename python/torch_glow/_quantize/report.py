"""What `quantize` did with each layer."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class LayerReport(NamedTuple):
    """The ratios are of signal to noise in the layer's result, in decibels, or None if exact."""

    name: str
    precision: str  # "int8", "int8, fine", "int8 weights" or "float".
    input_snr: float | None = None
    weight_snr: float | None = None
    note: str = ""


def decibels(noise: float) -> float | None:
    return -10 * math.log10(noise) if noise > 0 else None


@dataclass(frozen=True)
class QuantizationReport:
    """Print it, or read its fields. The scores are the metric's, if there was one."""

    layers: tuple[LayerReport, ...]
    float_score: float | None = None
    score: float | None = None

    def __str__(self) -> str:
        quantized = sum(layer.precision != "float" for layer in self.layers)
        lines = [f"{quantized} of {len(self.layers)} layers quantized"]
        if self.score is not None:
            lines[0] += f"; the metric went from {self.float_score:.6g} to {self.score:.6g}"
        width = max(len("layer"), *(len(layer.name) for layer in self.layers))
        rows = [("layer", "precision", "input", "weight", "")]
        for name, precision, *ratios, note in self.layers:
            first, second = ("" if ratio is None else f"{ratio:.0f} dB" for ratio in ratios)
            rows.append((name, precision, first, second, note))
        lines += [f"{a:{width}}  {b:12}  {c:>6}  {d:>6}  {e}".rstrip() for a, b, c, d, e in rows]
        return "\n".join(lines)

    __repr__ = __str__
