"""Separates the tensors of any nested value from everything else in it."""

import io
import pickle
import sys
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Kept as they are, where pickling would copy them or look them up by name.
_BY_REFERENCE = (type, types.FunctionType, types.MethodType, torch.nn.Module, torch.Generator)
_OWNED = (types.MethodType, torch.nn.Module)

Objects = Mapping[int, Any]
"""The containers and instances in a value, by numbers that all values of its structure share."""

Counters = Set[tuple[type, str]]
"""Classes with integer attributes that a model keeps changing, such as the length of a cache."""


class Structure(NamedTuple):
    """A value with holes for its tensors. Two are equal if only the tensors can differ.

    It is a pickle, which already knows how to take apart tuples, dataclasses, Hugging Face's
    outputs and caches, and whatever else a model passes around.
    """

    pickled: bytes
    references: tuple[Any, ...]

    def fill(self, tensors: Sequence[Any], known: Objects | None = None) -> Any:
        return _Filler(self, tensors, known).load()

    def fill_with_objects(self, tensors: Sequence[Any]) -> tuple[Any, Objects]:
        filler: Any = _Filler(self, tensors, None)
        return filler.load(), filler.memo.copy()

    def owners(self) -> list[object]:
        """The modules in the value, and the objects whose methods are."""
        return [
            item.__self__ if isinstance(item, types.MethodType) else item
            for item in self.references
            if isinstance(item, _OWNED)
        ]

    def classes(self) -> list[type]:
        return [item for item in self.references if isinstance(item, type)]

    def modules(self) -> list[torch.nn.Module]:
        return [owner for owner in self.owners() if isinstance(owner, torch.nn.Module)]

    def has_known_objects(self) -> bool:
        """Whether `fill` needs them."""
        return any(type(item) is _Known for item in self.references)


class _Known(NamedTuple):
    number: int


class _Counter(NamedTuple):
    """An integer that travels as the length of an empty tensor, so that a trace follows it."""

    position: int


# A pickle tells which equal values are one object. For these, nothing may depend on it.
# A bare `object` is a marker, which equals only itself.
_BY_EQUALITY = {str, torch.device, _Counter, object}


class _TracedInteger(Tensor):
    """Like an integer, and unlike the tracer's sizes, it is not changed in place by `+=`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __iadd__, __isub__ = Tensor.__add__, Tensor.__sub__


class _Splitter(pickle.Pickler):
    def __init__(self, value: object, known: Objects) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.known = {id(item): _Known(number) for number, item in known.items()}
        self.tensors: list[Tensor] = []
        self.positions: dict[int, int] = {}
        self.references: list[Any] = []
        try:
            self.dump(value)
        except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
            raise TypeError(f"A lowered model cannot take or return this value: {error}") from error

    def halves(self) -> tuple[Structure, list[Tensor]]:
        return Structure(self.file.getvalue(), tuple(self.references)), self.tensors

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _BY_EQUALITY or isinstance(value, _BY_REFERENCE):
            self.references.append(value)
        elif isinstance(value, Tensor):
            if self.positions.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
            return self.positions[id(value)]
        elif id(value) in self.known:
            self.references.append(self.known[id(value)])
        else:
            return None
        return -len(self.references)


class _CountingSplitter(_Splitter):
    def __init__(self, value: object, counters: Counters, device: torch.device) -> None:
        self.counters, self.device = counters, device
        super().__init__(value, {})

    def reducer_override(self, value: Any) -> Any:
        names = [name for kind, name in self.counters if kind is type(value)]
        parts: Any = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if names else ()
        if len(parts) < 3 or type(parts[2]) is not dict or hasattr(value, "__setstate__"):
            return NotImplemented
        state = dict(parts[2])
        for name in names:
            if type(state.get(name)) is int and 0 <= state[name] <= sys.maxsize:
                self.tensors.append(torch.empty(state[name], 0, device=self.device))
                state[name] = _Counter(len(self.tensors) - 1)
        return *parts[:2], state, *parts[3:]


class _Filler(pickle.Unpickler):
    def __init__(self, structure: Structure, tensors: Sequence[Any], known: Objects | None) -> None:
        super().__init__(io.BytesIO(structure.pickled))
        self.references = structure.references
        self.tensors = tensors
        self.known = known or {}

    def persistent_load(self, key: int) -> Any:
        if key >= 0:
            return self.tensors[key]
        item = self.references[-key - 1]
        if type(item) is _Counter:
            count = self.tensors[item.position].size(0)
            if isinstance(count, Tensor):
                count.__class__ = _TracedInteger
            return count
        return self.known[item.number] if type(item) is _Known else item


def is_subclass(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter


def dispatches_in_python(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def split(value: object, known: Objects | None = None) -> tuple[Structure, list[Tensor]]:
    """The structure, and the distinct tensors in the order in which they first appear.

    The `known` objects are not taken apart: they leave holes too.
    """
    return _Splitter(value, known or {}).halves()


def split_counting(
    value: object, counters: Counters, device: torch.device
) -> tuple[Structure, list[Tensor]]:
    """Like `split`, with each counter among the tensors and not in the structure."""
    return _CountingSplitter(value, counters, device).halves()


def objects_in(value: object) -> Objects:
    memo: Any = _Splitter(value, {}).memo
    return dict(memo.copy().values())
