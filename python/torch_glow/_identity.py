"""A capture sees copies of the objects in a model and its arguments, but not of those outside.

So code that tells an object by its identity would take another branch than in eager PyTorch.
"""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from torch_glow._errors import CaptureError
from torch_glow._frames import compared_names
from torch_glow._reach import CONTAINERS, reachable
from torch_glow._structure import Structure, split
from torch_glow._watch import Slot


def refuse_tests_of_identity(
    codes: Iterable[CodeType], slots: Iterable[Slot], model: nn.Module, arguments: object
) -> None:
    compared = {pair for code in codes for pair in compared_names(code)}
    tested = [(slot.name, value) for slot in slots for value in _tested(slot, compared)]
    if not tested:
        return
    holders = (arguments, *map(vars, model.modules()))
    held = {id(item): item for holder in holders for item in reachable(holder)}
    for name, value in tested:
        if id(value) not in held and any(_may_be_copy(item, value) for item in held.values()):
            raise CaptureError(
                f"it tells an object of class {type(value).__name__} by its identity, through "
                f"`{name}`, and a capture sees only a copy. Use an enum or a bare `object()`"
            )


def _tested(slot: Slot, compared: set[tuple[str, bool]]) -> Iterator[object]:
    """What the variable holds, where `is`, `==`, `in` or a lookup goes by identity."""
    value = slot.get()
    if (slot.name, True) in compared:
        yield value
    if (slot.name, False) in compared or isinstance(value, dict | set | frozenset):
        has_items = isinstance(value, (*CONTAINERS, tuple, frozenset))
        for item in list(value) if has_items else [value]:
            equals: object = type(item).__eq__
            if equals is object.__eq__ and not isinstance(item, nn.Module):
                yield item


def _may_be_copy(item: Any, original: Any) -> bool:
    if type(item) is not type(original) or isinstance(item, enum.Enum):
        return False
    if isinstance(item, Tensor):
        return (item.shape, item.dtype) == (original.shape, original.dtype)
    if isinstance(item, nn.Module):
        return True
    # What cannot be pickled is not copied, nor is what a structure refers to.
    with contextlib.suppress(TypeError):
        ours, theirs = split(item)[0], split(original)[0]
        is_kept = any(part is item for part in ours.references)
        return not is_kept and _contents(ours) == _contents(theirs)
    return False


def _contents(structure: Structure) -> tuple[bytes, list[str]]:
    return structure.pickled, [part for part in structure.references if type(part) is str]
