"""Tells whether Python values that a capture depends on have changed since."""

import logging
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_glow._outcome import can_change

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules", *_HOOKS}
_MAX_NESTING = 3  # Reaches a configuration's own tables, but not all that a tokenizer holds.
_OPAQUE = (Tensor, types.ModuleType, logging.Logger)
_UNSET = object()


class Slot(NamedTuple):
    """A variable or an attribute: an item of a dict, or the contents of a closure's cell."""

    holder: Mapping[str, Any] | types.CellType
    name: str

    def get(self) -> Any:
        if not isinstance(self.holder, types.CellType):
            return self.holder.get(self.name, _UNSET)
        try:
            return self.holder.cell_contents
        except ValueError:
            return _UNSET

    def set(self, value: object) -> None:
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value

    def has(self, old: object) -> bool:
        now = self.get()
        return now is old or (type(now) is type(old) in (int, float, str) and now == old)


class Watch:
    """It holds for as long as all that was added is as it was then."""

    def __init__(self) -> None:
        self._slots: list[tuple[Slot, Any]] = []
        self._tables: list[tuple[Any, Any]] = []  # Containers, each with a copy.
        self._versions: list[tuple[Tensor, int]] = []
        self._seen: set[object] = set()

    def __bool__(self) -> bool:
        return bool(self._slots or self._tables or self._versions)

    def holds(self) -> bool:
        for slot, old in self._slots:
            if not slot.has(old):
                return False
        for tensor, version in self._versions:
            if tensor._version != version:
                return False
        return all(map(_are_equal, self._tables))

    def add_slot(self, slot: Slot) -> None:
        if self._is_new((id(slot.holder), slot.name)):
            self._slots.append((slot, slot.get()))

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        """It sees the writes that PyTorch counts, which those through `.data` are not."""
        for tensor in tensors:
            if not tensor.is_inference() and self._is_new(id(tensor)):
                self._versions.append((tensor, tensor._version))

    def add_contents(self, value: object) -> None:
        """What a module, a container or an object holds, but not the elements of its tensors."""
        for table in _tables_of(value):
            if self._is_new(id(table)):
                copy = dict(table) if isinstance(table, dict) else table.copy()
                self._tables.append((table, copy))

    def drop_changed(self) -> list[Slot]:
        """Stops watching the slots and the containers that have changed, and gives those slots."""
        changed = [slot for slot, old in self._slots if not slot.has(old)]
        self._slots = [(slot, old) for slot, old in self._slots if slot.has(old)]
        self._tables = list(filter(_are_equal, self._tables))
        return changed

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _are_equal(pair: tuple[Any, Any]) -> bool:
    try:
        return bool(pair[0] == pair[1])
    except (RuntimeError, ValueError):
        # Two tensors or arrays were compared, so one has been replaced.
        return False


def _tables_of(value: object) -> Iterable[Any]:
    found: dict[int, Any] = {}
    if not isinstance(value, nn.Module):
        _find_tables(value, found, _MAX_NESTING)
    for module in _eager_modules(value):
        found[id(module)] = vars(module)
        for name, attribute in vars(module).items():
            if name not in _UNREAD:
                _find_tables(attribute, found, _MAX_NESTING)
    return found.values()


def _eager_modules(value: object) -> Iterator[nn.Module]:
    """A lowered module's attributes are its own business."""
    if isinstance(value, nn.Module):
        yield from (module for module in value.modules() if "_runner" not in vars(module))


def _find_tables(value: object, found: dict[int, Any], depth: int) -> None:
    if depth == 0 or id(value) in found or callable(value) or isinstance(value, _OPAQUE):
        return
    if not isinstance(value, tuple):
        if not can_change(value):
            return
        value = found[id(value)] = value if isinstance(value, list | set | dict) else vars(value)
    for item in value.values() if isinstance(value, dict) else value:
        _find_tables(item, found, depth - 1)
