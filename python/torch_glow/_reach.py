"""Finds what a Python value holds, whatever its class."""

import array
import collections
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torch_glow import _native
from torch_glow._frames import is_models
from torch_glow._held import scripted_parts, tensors_in
from torch_glow._outcome import can_change

MAX_NESTING = 3  # Reaches a configuration's own tables, but not all that a tokenizer holds.
CONTAINERS = (list, set, dict, collections.deque)
_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, logging.Logger)
_PLAIN = (bool, int, float, str, type(None))
_UNSET = object()


def fields_of(value: object, names: list[str]) -> list[Any]:
    return [getattr(value, name, _UNSET) for name in names]


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def slots_of(kind: type) -> list[str]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base) and is_models(base))
    members = (item for base in bases for item in vars(base).values())
    return [item.__name__ for item in members if isinstance(item, types.MemberDescriptorType)]


def can_be_watched(value: object) -> bool:
    is_container = isinstance(value, (*CONTAINERS, tuple, bytearray, array.array))
    has_attributes = hasattr(value, "__dict__") or bool(slots_of(type(value)))
    return is_container or has_attributes or is_array(value)


def reachable(value: object) -> list[Any]:
    """What lies in containers and in objects of any class, but for numbers and strings."""
    seen = level = {id(value): value}
    for _ in range(MAX_NESTING + 1):
        items = (item for each in level.values() if not is_opaque(each) for item in items_of(each))
        level = {id(item): item for item in items if id(item) not in seen}
        seen = seen | level
    return list(seen.values())


def reachable_parts(value: object) -> list[Tensor | nn.Module]:
    """The tensors and modules among that, and behind NumPy arrays."""
    return [
        item for item in map(_owner_of, reachable(value)) if isinstance(item, Tensor | nn.Module)
    ]


def _owner_of(value: Any) -> Any:
    return _owner_of(value.base) if is_array(value) else value


def reachable_tensors(value: object) -> Iterator[Tensor]:
    for part in reachable_parts(value):
        yield from tensors_in(part)
        for script in scripted_parts(part) if isinstance(part, nn.Module) else ():
            yield from _native.Attributes(script._c).tensors()


def is_opaque(value: object) -> bool:
    """A function counts as code, but an instance that can be called is an object like any other."""
    return isinstance(value, _OPAQUE) or (callable(value) and not is_models(type(value)))


def items_of(value: Any) -> list[Any]:
    if isinstance(value, (*CONTAINERS, tuple)):
        items = list(dict.values(value) if isinstance(value, dict) else value)
    else:
        items = list(vars(value).values()) if can_change(value) else []
        items += fields_of(value, slots_of(type(value)))
    return [item for item in items if type(item) not in _PLAIN]
