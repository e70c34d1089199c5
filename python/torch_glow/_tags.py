"""Guards the attributes that a caller has put on its tensors, as with `x.scale = 2`."""

import operator
from collections.abc import Sequence, Set
from typing import Any

from torch import Tensor

from torch_glow._structure import dispatches_in_python, split


class Tags:
    """Those of one call's tensors, as far as they have these names."""

    def __init__(self, tensors: Sequence[Tensor], names: Set[str]) -> None:
        self._count, self._names = len(tensors), names
        self._values = self._values_of(tensors)
        self._structure, self._tensors = split(self._values)

    def __bool__(self) -> bool:
        return bool(self._values)

    def hold_for(self, operands: Sequence[Tensor]) -> bool:
        """`operands` start with another call's tensors."""
        values = self._values_of(operands[: self._count])
        if not (values and self._values):
            return not (values or self._values)
        structure, tensors = split(values)
        return structure == self._structure and all(map(operator.is_, tensors, self._tensors))

    def _values_of(self, tensors: Sequence[Tensor]) -> dict[tuple[int, str], Any]:
        # The attributes of a subclass that wraps other tensors are its elements.
        return {
            (place, name): value
            for place, tensor in enumerate(tensors)
            for name, value in vars(tensor).items()
            if name in self._names and not dispatches_in_python(tensor)
        }
