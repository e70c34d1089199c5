"""Copies the functions that close over a model, such as `lambda x: self.layer(x)`.

`deepcopy` shares every function, so such a one would lead from the copy back to the original.
"""

import copy
import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

_MAX_NESTING = 6  # Each decorator around a method takes a level.


class Closures:
    def __init__(self, model: nn.Module, tensors: Iterable[int]) -> None:
        """`tensors` are the ids of the model's."""
        self._parts = {*map(id, model.modules()), *tensors}
        self.twins: dict[int, Any] = {}  # A memo for deepcopy. They are unfinished until `fill`.
        self._cells: list[tuple[types.CellType, object]] = []
        self._defaults: list[tuple[types.FunctionType, types.FunctionType]] = []
        for module in model.modules():
            for name, value in vars(module).items():
                if name not in ("_modules", "_parameters", "_buffers"):
                    self._leads_back(value, _MAX_NESTING)

    def fill(self, memo: dict[int, Any]) -> None:
        """Takes the memo that the model was copied with."""
        for cell, value in self._cells:
            cell.cell_contents = copy.deepcopy(value, memo)
        for twin, function in self._defaults:
            twin.__defaults__ = copy.deepcopy(function.__defaults__, memo)
            twin.__kwdefaults__ = copy.deepcopy(function.__kwdefaults__, memo)

    def _leads_back(self, value: object, depth: int) -> bool:
        if id(value) in self._parts or id(value) in self.twins:
            return True
        if depth == 0 or not isinstance(value, _HOLDERS):
            return False
        if isinstance(value, types.FunctionType):
            return self._copy_if_needed(value, depth - 1)
        # All are visited, since each may hold a function.
        return sum(self._leads_back(item, depth - 1) for item in _items_of(value)) > 0

    def _copy_if_needed(self, function: types.FunctionType, depth: int) -> bool:
        cells, known = list(function.__closure__ or ()), len(self._cells)
        for place, cell in enumerate(cells):
            if cell != types.CellType() and self._leads_back(cell.cell_contents, depth):
                cells[place] = types.CellType()
                self._cells.append((cells[place], cell.cell_contents))
        has_defaults = self._leads_back((function.__defaults__, function.__kwdefaults__), depth)
        if len(self._cells) == known and not has_defaults:
            return False
        code, names = function.__code__, function.__globals__
        twin = types.FunctionType(code, names, None, function.__defaults__, tuple(cells))
        twin.__kwdefaults__ = function.__kwdefaults__
        for name in (*functools.WRAPPER_ASSIGNMENTS, "__dict__"):
            setattr(twin, name, copy.copy(getattr(function, name)))
        if "__wrapped__" in vars(twin):
            twin.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
            del twin.__wrapped__  # type: ignore[attr-defined]
        if has_defaults:
            self._defaults.append((twin, function))
        self.twins[id(function)] = twin
        return True


_HOLDERS = (types.FunctionType, types.MethodType, functools.partial, list, tuple, dict)


def _items_of(holder: Any) -> Iterable[object]:
    if isinstance(holder, types.MethodType):
        return [holder.__self__]
    if isinstance(holder, functools.partial):
        return holder.func, holder.args, holder.keywords
    return holder.values() if isinstance(holder, dict) else holder
