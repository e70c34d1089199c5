"""Builds a result of plain containers again around other tensors, faster than unpickling does."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_glow import _native

_Maker = Callable[[Sequence[Tensor]], Any]
_IMMUTABLE = (type(None), bool, int, float, str)


class _NotPlainError(Exception):
    pass


def _instance(kind: Any, make_attributes: _Maker, given: Sequence[Tensor]) -> object:
    instance = object.__new__(kind)
    vars(instance).update(make_attributes(given))
    return instance


def template_of(result: object, tensors: Sequence[Tensor], sizes: Sequence[bool]) -> _Maker | None:
    """A function of what replaces `tensors`, some of which stand for sizes.

    None if the result has another class in it, or one part twice.
    """
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    seen: set[int] = set()

    def maker_of(value: Any) -> _Maker:
        kind = type(value)
        if id(value) in places:
            place = places[id(value)]
            return (
                (lambda given: given[place].item()) if sizes[place] else operator.itemgetter(place)
            )
        if kind in _IMMUTABLE:
            return lambda _: value
        if id(value) in seen:
            raise _NotPlainError
        seen.add(id(value))
        if kind is dict and all(type(key) in _IMMUTABLE for key in value):
            pairs = [(key, maker_of(item)) for key, item in value.items()]
            return lambda given: {key: make(given) for key, make in pairs}
        if _native.is_bare_dataclass(kind):
            return functools.partial(_instance, kind, maker_of(vars(value)))
        is_named = _native.is_bare_tuple(kind)
        if kind not in (tuple, list) and not is_named:
            raise _NotPlainError
        makers, join = list(map(maker_of, value)), kind._make if is_named else kind
        return lambda given: join([make(given) for make in makers])

    try:
        return maker_of(result)
    except _NotPlainError:
        return None
