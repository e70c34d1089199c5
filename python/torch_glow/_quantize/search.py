"""Gives the layers that hurt most more precision, until a metric is within its bound."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torch_glow._quantize.batches import Call
from torch_glow._quantize.conversion import ConvertedLayer, Precision
from torch_glow._quantize.progress import Progress

_FINE_NOISE = 1 / 6  # All 8 bits leave about this share of the weights' noise.

_Move = tuple[ConvertedLayer, Precision]


def _results(model: nn.Module, calls: list[Call]) -> list[Tensor]:
    leaves = tree_leaves([call.to(model) for call in calls])
    return [leaf.double() for leaf in leaves if isinstance(leaf, Tensor)]


def _distortion(results: list[Tensor], exact: list[Tensor]) -> float:
    if [x.shape for x in results] != [x.shape for x in exact]:
        return torch.inf
    pairs = zip(results, exact, strict=True)
    return sum(
        float(((x - y).nan_to_num(0).square().sum() / y.square().nansum()).nan_to_num(0))
        for x, y in pairs
    )


def _ladder(
    model: nn.Module, layers: list[ConvertedLayer], calls: list[Call], progress: Progress
) -> list[_Move]:
    """Every step up in precision, in the order of the harm that the layer does before it."""
    starts = [layer.precision for layer in layers]
    for layer in layers:
        layer.set_precision(Precision.FLOAT)
    exact = _results(model, calls)
    harms: list[tuple[float, _Move]] = []
    for layer, start in progress(list(zip(layers, starts, strict=True)), "Ranking", "layer"):
        layer.set_precision(start)
        from_input, from_weight = layer.noises
        harm = _distortion(_results(model, calls), exact) if calls else from_weight
        # A finer weight is of no use where the input makes the noise.
        if start == Precision.FAST and from_weight > from_input / 4:
            harms.append((harm, (layer, Precision.FINE)))
            harm *= (from_input + from_weight * _FINE_NOISE) / (from_input + from_weight)
        harms.append((harm, (layer, Precision.FLOAT)))
        layer.set_precision(Precision.FLOAT)
    return [move for _, move in sorted(harms, key=lambda entry: -entry[0])]


def reach_score(
    model: nn.Module,
    layers: list[ConvertedLayer],
    calls: list[Call],
    score: Callable[[], float],
    least: float,
    progress: Progress,
) -> float | None:
    """Leaves the model with a score of `least` or more and returns that, or None if it cannot."""
    starts = {layer: layer.precision for layer in layers}
    ladder = _ladder(model, layers, calls, progress)

    def take(moves: list[_Move]) -> None:
        for layer, precision in (starts | dict(moves)).items():
            layer.set_precision(precision)

    scores: dict[int, float] = {}
    with progress(None, "Searching", "trial") as bar:

        def suffices(count: int) -> bool:
            take(ladder[:count])
            scores[count] = score()
            bar.update()
            return scores[count] >= least

        # The last step would leave nothing quantized.
        too_few, enough = 0, 1
        while enough < len(ladder) and not suffices(enough):
            too_few, enough = enough, min(2 * enough, len(ladder))
        enough = bisect.bisect_left(range(len(ladder)), True, too_few + 1, enough, key=suffices)
        if enough < len(ladder):
            take(ladder[:enough])
            return scores[enough]

        # The metric does not go with the distortion, so it has to judge each layer itself.
        take(ladder)
        reached = None
        for layer in dict.fromkeys(layer for layer, _ in reversed(ladder)):
            for precision in range(starts[layer], Precision.FLOAT):
                layer.set_precision(Precision(precision))
                bar.update()
                if (trial := score()) >= least:
                    reached = trial
                    break
            else:
                layer.set_precision(Precision.FLOAT)
        return reached
