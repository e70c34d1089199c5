"""Gives the layers that hurt most more precision, until a metric is within its bound."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torch_glow._quantize.batches import Call
from torch_glow._quantize.conversion import ConvertedLayer, Precision
from torch_glow._quantize.progress import Progress

_FINE_NOISE = 1 / 6  # All 8 bits leave about this share of the weights' noise.
_MOST_REVIEWS = 12  # Trials that may be spent on taking moves back.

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


def ladder_of(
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
    for layer, start in zip(layers, starts, strict=True):
        layer.set_precision(start)
    return [move for _, move in sorted(harms, key=lambda entry: -entry[0])]


class Search:
    """Each trial costs a call of the metric."""

    def __init__(
        self, layers: list[ConvertedLayer], score: Callable[[], float], least: float, bar: Any
    ) -> None:
        self._starts = {layer: layer.precision for layer in layers}
        self._score, self._least, self._bar = score, least, bar
        self._moves: dict[ConvertedLayer, Precision] = {}
        self._reached: float | None = None  # With those moves, unless they leave all in float.

    def run(self, ladder: list[_Move]) -> float | None:
        """Leaves the layers at a score of `least` or more. Returns it, or None if it cannot."""
        self._moves = dict(ladder)
        too_few, enough = 0, 1
        while enough < len(ladder) and not self._try(dict(ladder[:enough])):
            too_few, enough = enough, min(2 * enough, len(ladder))
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if self._try(dict(ladder[:middle])):
                enough = middle
            else:
                too_few = middle
        self._take_back()
        self._set(self._moves)
        return self._reached

    def _take_back(self) -> None:
        """The metric need not go with the ranking, so it may not need all of the moves."""
        queue = collections.deque([list(reversed(self._moves))])
        trials = 0
        while queue and (trials < _MOST_REVIEWS or self._reached is None):
            layers = queue.popleft()
            rest = {layer: to for layer, to in self._moves.items() if layer not in layers}
            trials += bool(rest)
            if rest and self._try(rest):
                continue
            if len(layers) > 1:
                queue += [layers[: len(layers) // 2], layers[len(layers) // 2 :]]
            elif self._starts[layers[0]] < Precision.FINE < self._moves[layers[0]]:
                trials += 1
                self._try(rest | {layers[0]: Precision.FINE})

    def _try(self, moves: dict[ConvertedLayer, Precision]) -> bool:
        self._set(moves)
        score = self._score()
        self._bar.update()
        if score >= self._least:
            self._moves, self._reached = moves, score
        return score >= self._least

    def _set(self, moves: dict[ConvertedLayer, Precision]) -> None:
        for layer, precision in (self._starts | moves).items():
            layer.set_precision(precision)
