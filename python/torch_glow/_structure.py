"""Separates the tensors of any nested value from everything else in it."""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Kept as they are, where pickling would copy them or look them up by name.
_BY_REFERENCE = (type, types.FunctionType, types.MethodType, torch.nn.Module, torch.Generator)


class Structure(NamedTuple):
    """A value with holes for its tensors. Two are equal if only the tensors can differ.

    It is a pickle, which already knows how to take apart tuples, dataclasses, Hugging Face's
    outputs and caches, and whatever else a model passes around.
    """

    pickled: bytes
    references: tuple[Any, ...]

    def fill(self, tensors: Sequence[Any]) -> Any:
        return _Filler(self, tensors).load()

    def modules(self) -> list[torch.nn.Module]:
        """Those in the value, and those whose methods are."""
        owners = (getattr(item, "__self__", item) for item in self.references)
        return [owner for owner in owners if isinstance(owner, torch.nn.Module)]


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        # Without a memo, the bytes do not depend on which equal strings are one object.
        self.fast = True
        self.tensors: list[Tensor] = []
        self.positions: dict[int, int] = {}
        self.references: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor):
            if self.positions.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
            return self.positions[id(value)]
        if isinstance(value, _BY_REFERENCE):
            self.references.append(value)
            return -len(self.references)
        return None


class _Filler(pickle.Unpickler):
    def __init__(self, structure: Structure, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(structure.pickled))
        self.references = structure.references
        self.tensors = tensors

    def persistent_load(self, key: int) -> Any:
        return self.tensors[key] if key >= 0 else self.references[-key - 1]


def split(value: object) -> tuple[Structure, list[Tensor]]:
    """The structure, and the distinct tensors in the order in which they first appear."""
    file = io.BytesIO()
    splitter = _Splitter(file)
    try:
        splitter.dump(value)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
        raise TypeError(f"A lowered model cannot take or return this value: {error}") from error
    return Structure(file.getvalue(), tuple(splitter.references)), splitter.tensors
