"""What calibration keeps of each layer's inputs. Its size does not grow with the data."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_glow._quantize.dataflow import Flow
from torch_glow._quantize.layers import Layer, sample
from torch_glow._quantize.rounding import in_blocks

_SAMPLED_ELEMENTS = 1 << 20
_LEAST_SAMPLED_ROWS = 512
_PATCHES_PER_CALL = 2048


@dataclass(frozen=True, eq=False)
class Statistics:
    ranks: frozenset[int]
    low: Tensor  # For each channel, as is the next.
    high: Tensor
    count: int  # Of rows.
    rows: Tensor  # A uniform sample of them: [rows, channels].
    draws: Tensor  # The random number that got each of them into it.
    patches: int
    sums: Tensor  # Of those patches: [channels, taps].
    products: Tensor  # Of their elements with each other, block by block.

    @staticmethod
    def of(layer: Layer, x: Tensor, generator: torch.Generator) -> "Statistics":
        channels_last = layer.channels_last(x)[None]
        axes = tuple(range(x.dim()))
        low, high = channels_last.amin(axes).cpu().float(), channels_last.amax(axes).cpu().float()
        if not (low.isfinite().all() and high.isfinite().all()):
            raise ValueError(
                f"On the calibration data, the input of {layer.name} is not finite: it has NaN or "
                "infinity"
            )
        most = _most_rows(layer.channels)
        count = x.numel() // layer.channels
        draws = torch.rand(count, generator=generator).sort().values[:most]
        rows = sample(channels_last, len(axes), most, generator)
        draws = draws[torch.randperm(len(draws), generator=generator)]
        patches = layer.patches(x, _PATCHES_PER_CALL, generator)
        blocks = in_blocks(torch.unflatten(patches, 1, (layer.groups, -1)).movedim(0, 1))
        moments = len(patches), patches.sum(0), blocks.mT @ blocks
        return Statistics(frozenset([x.dim()]), low, high, count, rows, draws, *moments)

    def __add__(self, other: "Statistics") -> "Statistics":
        draws, kept = torch.cat([self.draws, other.draws]).sort()
        most = _most_rows(len(self.low))
        return Statistics(
            self.ranks | other.ranks,
            self.low.minimum(other.low),
            self.high.maximum(other.high),
            self.count + other.count,
            torch.cat([self.rows, other.rows])[kept[:most]],
            draws[:most],
            self.patches + other.patches,
            self.sums + other.sums,
            self.products + other.products,
        )


def _most_rows(channels: int) -> int:
    return max(_SAMPLED_ELEMENTS // channels, _LEAST_SAMPLED_ROWS)


class Recorder:
    def __init__(self, layers: list[Layer]) -> None:
        self.seen: dict[Layer, Statistics] = {}
        self._layers = {layer.module: layer for layer in layers}
        self._generator = torch.Generator().manual_seed(0)
        self._last: tuple[object, Statistics] | None = None

    def add(self, module: nn.Module, x: Tensor, flow: Flow) -> None:
        layer = self._layers[module]
        if x.numel() == 0:
            return
        # Layers that have read the same all along, such as Q, K and V, share the work.
        earlier = self.seen.get(layer)
        key = (flow, layer.windows, earlier)
        if self._last is None or self._last[0] != key:
            fresh = Statistics.of(layer, x, self._generator)
            self._last = key, (earlier + fresh if earlier else fresh)
        self.seen[layer] = self._last[1]
