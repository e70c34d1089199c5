"""What a runner tells the native code, so that calls of the same form need no Python."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torch_glow import _native
from torch_glow._structure import Structure, split


@dataclass(frozen=True)
class Shortcut:
    """How to repeat a call of plain tensors, values and containers without the runner."""

    function: Callable[..., Any]  # It takes the call's tensors, each once, and then the `state`.
    rebuild: Callable[[Any], Any] | None = None
    retry: bool = False  # After an exception, make the call again in the general way.
    veto: dict[int, Any] = field(default_factory=dict)  # It is not taken while this has items.
    layouts: _native.Layouts | None = None  # The only sizes and strides that it is taken for.
    state: tuple[Tensor, ...] = field(default=(), compare=False)
    # Set if the function knows what else the call has. It keeps the classes in that alive.
    structure: Structure | None = field(default=None, compare=False)

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Tensor]) -> bool:
        """Whether the tensors that the native code has found in a call are the function's."""
        if self.structure is None:
            return not kwargs and list(map(id, args)) == list(map(id, found))
        structure, tensors = split((args, kwargs))
        return structure == self.structure and list(map(id, tensors)) == list(map(id, found))
