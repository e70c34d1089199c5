"""A classifier with its data, and its accuracy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Batch = tuple[tuple[Tensor, ...], Tensor]  # The arguments, and the labels.


@dataclass(frozen=True)
class Task:
    model: nn.Module
    calibration: list[tuple[Tensor, ...]]
    test: list[Batch]

    @property
    def labels(self) -> Tensor:
        return torch.cat([labels for _, labels in self.test])

    @torch.no_grad()
    def logits(self, model: Callable[..., Any]) -> Tensor:
        results = (model(*arguments) for arguments, _ in self.test)
        return torch.cat([getattr(result, "logits", result) for result in results])
