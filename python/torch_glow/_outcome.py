"""What a call returns and what it does to its arguments, so that both can be repeated on others.

A key-value cache is the common case: the model puts new tensors into the object that it is given.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torch_glow._structure import Structure, objects_in, split

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Edit(NamedTuple):
    holder: Any
    items: list[Any] | None  # All of them, if any changed. A dict's keys and values alternate.
    assigned: dict[str, Any]
    deleted: list[str]

    def apply(self) -> None:
        holder, items = self.holder, self.items
        if items is not None:
            holder.clear()
            if isinstance(holder, dict):
                for key, value in zip(items[::2], items[1::2], strict=True):
                    holder[key] = value
            else:
                (holder.extend if isinstance(holder, list) else holder.update)(items)
        if self.assigned:
            vars(holder).update(self.assigned)
        for name in self.deleted:
            del vars(holder)[name]


class _Contents:
    """What an object holds directly."""

    def __init__(self, holder: object) -> None:
        self.holder = holder
        self.attributes = dict(getattr(holder, "__dict__", {}))
        if isinstance(holder, dict):
            self.items = [half for pair in holder.items() for half in pair]
        else:
            self.items = list(holder) if isinstance(holder, list | set) else []

    def edit_since(self) -> _Edit | None:
        now, old = _Contents(self.holder), self.attributes
        same = len(now.items) == len(self.items) and all(map(operator.is_, now.items, self.items))
        assigned = {k: v for k, v in now.attributes.items() if k not in old or old[k] is not v}
        deleted = [name for name in old if name not in now.attributes]
        if same and not assigned and not deleted:
            return None
        return _Edit(self.holder, None if same else now.items, assigned, deleted)


def can_change(value: object) -> bool:
    return isinstance(value, list | set | dict) or type(getattr(value, "__dict__", None)) is dict


@dataclass(frozen=True)
class Outcome:
    """A call's result and its edits to the arguments, with holes for the tensors."""

    structure: Structure
    edits_arguments: bool

    def repeat(self, tensors: Sequence[Any], arguments: Arguments | None = None) -> Any:
        """Edits `arguments`, which have the structure of that call's, and returns the result."""
        if not self.needs_arguments:
            return self.structure.fill(tensors)[0]
        result, edits = self.structure.fill(tensors, objects_in(arguments))
        for edit in edits:
            edit.apply()
        return result

    @functools.cached_property
    def needs_arguments(self) -> bool:
        return self.structure.has_known_objects()


class Trial:
    """A call on arguments of its own, which are made from a structure and tensors."""

    def __init__(
        self, function: Callable[..., Any], structure: Structure, tensors: Sequence[Tensor]
    ) -> None:
        self._given = structure, tensors
        self._arguments, objects = structure.fill_with_objects(tensors)
        holders = {number: item for number, item in objects.items() if can_change(item)}
        before = {number: _Contents(holder) for number, holder in holders.items()}
        self.result = function(*self._arguments[0], **self._arguments[1])
        self._edits = {n: edit for n, old in before.items() if (edit := old.edit_since())}
        edits = list(self._edits.values())
        self.counters = {
            (type(holders[number]), name)
            for number, name in self._integers()
            if type(before[number].attributes.get(name)) is int
        }
        holes, self.tensors = split((self.result, edits), holders)
        self.outcome = Outcome(holes, bool(edits))

    def can_be_repeated(self) -> bool:
        """False if it changed what is no list, set, dict or attribute, such as a deque."""
        structure, tensors = self._given
        arguments = structure.fill(tensors)
        self.outcome.repeat(self.tensors, arguments)
        (ours, our_tensors), (theirs, their_tensors) = split(arguments), split(self._arguments)
        return ours == theirs and list(map(id, our_tensors)) == list(map(id, their_tensors))

    def counts_like(self, other: "Trial") -> bool:
        """Whether it assigned the same integers, which may be traced sizes here."""
        return all(
            number in self._edits and self._edits[number].assigned.get(name) == integer
            for (number, name), integer in other._integers().items()
        )

    def _integers(self) -> dict[tuple[int, str], int]:
        return {
            (number, name): value
            for number, edit in self._edits.items()
            for name, value in edit.assigned.items()
            if type(value) is int
        }
