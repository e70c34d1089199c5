"""Follows the parts of a private copy that its lowered module has handed out."""

from collections.abc import Container

from torch import Tensor

from torch_glow._snapshot import tensors_in
from torch_glow._watch import Watch


class Exposure:
    """A call pays only for checking what the user has taken hold of."""

    def __init__(self) -> None:
        self._values: dict[str, object] = {}
        self.watch = Watch()

    def is_new(self, name: str, value: object) -> bool:
        can_change = isinstance(value, Tensor | list | tuple | dict | set)
        return (can_change or hasattr(value, "__dict__")) and self._values.get(name) is not value

    def add(self, name: str, value: object, live: Container[int]) -> None:
        """Calls read the tensors whose ids are `live` afresh anyway."""
        is_replaced = name in self._values
        self._values[name] = value
        if is_replaced:
            self.renew(live)
        else:
            _add_to(self.watch, value, live)

    def renew(self, live: Container[int]) -> None:
        """Takes all for unchanged."""
        watch = Watch()
        for value in self._values.values():
            _add_to(watch, value, live)
        self.watch = watch


def _add_to(watch: Watch, value: object, live: Container[int]) -> None:
    watch.add_contents(value)
    watch.add_tensors(tensor for tensor in tensors_in(value) if id(tensor) not in live)
