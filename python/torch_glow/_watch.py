"""Tells whether Python values that a capture depends on have changed since."""

import array
import copy
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from torch_glow import _native
from torch_glow._held import packed_biases, scripted_parts
from torch_glow._memory import differs
from torch_glow._outcome import can_change
from torch_glow._reach import (
    CONTAINERS,
    MAX_NESTING,
    fields_of,
    is_array,
    is_opaque,
    items_of,
    slots_of,
)

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules", *_HOOKS}
_UNSET = object()

# By a module's id, the attributes that its calls assign. Compiled code holds none of those.
Assigned = Mapping[int, set[str]]
_NONE_ASSIGNED: Assigned = {}


class Slot(NamedTuple):
    """A variable or an attribute: of a dict, of a class, or in a closure's cell."""

    holder: Mapping[str, Any] | type | types.CellType
    name: str

    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def getter(self) -> Callable[[], Any]:
        """It runs no Python code. That of an empty cell raises a ValueError."""
        if isinstance(self.holder, types.CellType):
            return functools.partial(getattr, self.holder, "cell_contents")
        table = vars(self.holder) if isinstance(self.holder, type) else self.holder
        return functools.partial(table.get, self.name, _UNSET)

    def get(self) -> Any:
        try:
            return self.getter()()
        except ValueError:
            return _UNSET

    def set(self, value: object) -> None:
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.name, value)
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value

    def has(self, old: object) -> bool:
        now = self.get()
        return now is old or (type(now) is type(old) in (int, float, str) and now == old)


class _Reading:
    """Compares equal to its earlier self while a function gives the same for the holder."""

    def __init__(self, read: Callable[..., Any], holder: object, *rest: object) -> None:
        self._read = functools.partial(read, holder, *rest)

    def __copy__(self) -> Any:
        return self._read()

    def __eq__(self, earlier: object) -> bool:
        return bool(self._read() == earlier)


def _without(table: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: item for name, item in table.copy().items() if name not in names}


class _Elements:
    """Compares equal to its earlier self while a NumPy array holds the same."""

    def __init__(self, values: Any) -> None:
        self._values = values

    def __copy__(self) -> tuple[Any, ...]:
        return self._values.shape, self._values.dtype, bytearray(self._values.tobytes())

    def __eq__(self, earlier: Any) -> bool:
        values, (shape, dtype, memory) = self._values, earlier
        if (values.shape, values.dtype) != (shape, dtype):
            return False
        # The first way copies nothing, but not every array lends its memory.
        return memory.__eq__(values) is True or bool(memory == values.tobytes())


class _Bias:
    """The same for the one part of a quantized layer's packed weights that can be written."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def __copy__(self) -> Tensor:
        return self._bias.detach().clone()

    def __eq__(self, earlier: Any) -> bool:
        return not differs(self._bias, earlier)


class _Entries:
    """Compares equal to its earlier self while a dict or a set has lost or changed nothing."""

    def __init__(self, table: dict[Any, Any] | set[Any]) -> None:
        self._table = table
        self._entries = dict.items(table) if isinstance(table, dict) else table

    def __copy__(self) -> Any:
        return dict(self._entries).items() if isinstance(self._table, dict) else set(self._table)

    def __eq__(self, earlier: Any) -> bool:
        return bool(earlier <= self._entries)


class Watch:
    """It holds for as long as all that was added is as it was then."""

    def __init__(self) -> None:
        self._slots: list[tuple[Slot, Any]] = []
        self._getters: list[Callable[[], Any]] = []  # Of the slots, as are the next.
        self._values: list[Any] = []
        self._tables: list[tuple[Any, Any]] = []  # Containers, each with a copy.
        self._scripts: list[_native.Attributes] = []
        self._marks: list[_native.Marks] = []
        self._seen: set[object] = set()

    def __bool__(self) -> bool:
        return bool(self._slots or self._tables or self._scripts or self._marks)

    def holds(self) -> bool:
        return (
            (self._are_slots_untouched() or all(slot.has(old) for slot, old in self._slots))
            and all(map(_are_equal, self._tables))
            and not any(map(_native.Attributes.have_changed, self._scripts))
            and not any(map(_native.Marks.have_moved, self._marks))
        )

    def _are_slots_untouched(self) -> bool:
        try:
            return all(map(operator.is_, map(operator.call, self._getters), self._values))
        except ValueError:
            return False

    def add_slot(self, slot: Slot) -> None:
        if self._is_new(slot.key()):
            self._slots.append((slot, value := slot.get()))
            self._values.append(value)
            self._getters.append(slot.getter())

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        """That each keeps its memory, and not what it holds there."""
        if new := [tensor for tensor in tensors if self._is_new(id(tensor))]:
            self._marks.append(_native.Marks(new))

    def add_contents(
        self, value: object, may_grow: bool = False, assigned: Assigned = _NONE_ASSIGNED
    ) -> None:
        """What a module, a container or an object holds, but not the elements of its tensors."""
        for key, table in _tables_of(value, assigned).items():
            if self._is_new(key):
                kept = _Entries(table) if may_grow and isinstance(table, dict | set) else table
                twin = dict(dict.items(kept)) if isinstance(kept, dict) else copy.copy(kept)
                self._tables.append((kept, twin))
        for part in scripted_parts(value) if isinstance(value, nn.Module) else ():
            if self._is_new(id(part._c)):
                self._scripts.append(_native.Attributes(part._c, assigned.get(id(part), set())))

    def drop_changed(self) -> list[Slot]:
        """Stops watching the variables and attributes that have changed, and gives those slots."""
        changed = [slot for slot, old in self._slots if not slot.has(old)]
        self._slots = [(slot, old) for slot, old in self._slots if slot.has(old)]
        self._values = [old for _, old in self._slots]
        self._getters = [slot.getter() for slot, _ in self._slots]
        self._tables = list(filter(_are_equal, self._tables))
        for attributes in self._scripts:
            attributes.drop_changed()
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


def _tables_of(value: object, assigned: Assigned) -> dict[int, Any]:
    found: dict[int, Any] = {}
    _find_tables(value, found, MAX_NESTING)
    for module in _eager_modules(value):
        names = assigned.get(id(module))
        for table in vars(module), module._buffers:
            found[id(table)] = _Reading(_without, table, names) if names else table
        for name, attribute in vars(module).items():
            if name not in _UNREAD:
                _find_tables(attribute, found, MAX_NESTING)
    if isinstance(value, nn.Module):
        found |= {id(bias): _Bias(bias) for bias in packed_biases(value)}
    return found


def _eager_modules(value: object) -> Iterator[nn.Module]:
    """A lowered module's attributes are its own business, and a script's are not Python's."""
    for module in value.modules() if isinstance(value, nn.Module) else ():
        if "_runner" not in vars(module) and not isinstance(module, ScriptModule):
            yield module


def _find_tables(value: Any, found: dict[int, Any], depth: int) -> None:
    if depth == 0 or id(value) in found or is_opaque(value):
        return
    if isinstance(value, (*CONTAINERS, bytearray, array.array)):
        found[id(value)] = value
    elif is_array(value):
        if getattr(value, "mode", None) != "r":  # A mapped file, which may be larger than memory.
            found[id(value)] = _Elements(value)
    elif not isinstance(value, tuple):
        if can_change(value):
            found[id(vars(value))] = vars(value)
        if names := slots_of(type(value)):
            found[id(value)] = _Reading(fields_of, value, names)
    for item in items_of(value):
        _find_tables(item, found, depth - 1)
