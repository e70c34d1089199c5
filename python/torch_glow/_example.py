"""What is remembered of a call: all but its tensors' elements."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_glow._structure import Structure


class TensorKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def filled(self, value: int) -> Tensor:
        """It has memory for one element."""
        if "q" in str(self.dtype):
            one = torch.full((), float(value), device=self.device)
            return torch.quantize_per_tensor(one, 1.0, 0, self.dtype).expand(self.shape)
        return torch.full((), value, dtype=self.dtype, device=self.device).expand(self.shape)


class Example(NamedTuple):
    structure: Structure
    kinds: tuple[TensorKind, ...]

    @staticmethod
    def of(structure: Structure, tensors: Sequence[Tensor]) -> "Example | None":
        """None if a tensor is sparse or nested."""
        if any(t.layout != torch.strided or t.is_nested for t in tensors):
            return None
        kinds = (TensorKind(tuple(t.shape), t.dtype, t.device) for t in tensors)
        return Example(structure, tuple(kinds))

    def tensors(self, value: int = 0) -> list[Tensor]:
        return [kind.filled(value) for kind in self.kinds]

    def arguments(self, value: int) -> Any:
        """For a real call, whose tensors are filled with `value`."""
        dense = [t.clone(memory_format=torch.contiguous_format) for t in self.tensors(value)]
        return self.structure.fill(dense)
