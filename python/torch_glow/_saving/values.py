"""Between Python's nested values and the values of a TorchScript graph."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_glow._structure import split

_C: Any = torch._C
_LEAVES = (Tensor, bool, int, float, str, type(None))

Values = dict[int, Any]
"""A graph's values, by the ids of the tensors that stand for them in a nested value."""


class SaveError(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"This lowered module cannot be saved as TorchScript: {cause}")
        self.cause = cause


def stand_ins(values: list[Any]) -> tuple[list[Tensor], Values]:
    """The tensors must outlive the table."""
    tensors = [torch.empty(0) for _ in values]
    return tensors, dict(zip(map(id, tensors), values, strict=True))


def plain(value: Any) -> Any:
    """The same in tuples, lists and dicts alone, with the types that TorchScript can give them."""
    if isinstance(value, tuple | list):
        items = list(map(plain, value))
        return items if isinstance(value, list) and items and _has_type(items) else tuple(items)
    if isinstance(value, Mapping):
        table = {plain(key): plain(item) for key, item in value.items()}
        if table and _has_type(table):
            return table
    elif isinstance(value, Tensor) or type(value) in (*_LEAVES, torch.device, AnyInteger):
        return value
    raise SaveError(f"TorchScript has no type for this {type(value).__name__}")


def is_inferable(value: Any) -> bool:
    """Whether TorchScript takes it with no declared type. It does not take `[]` or `[1, "a"]`."""
    if isinstance(value, Mapping):
        return isinstance(value, dict) and all(map(is_inferable, value.values()))
    if isinstance(value, list) and not isinstance(plain(value), list):
        return False
    return not isinstance(value, tuple | list) or all(map(is_inferable, value))


def _has_type(value: object) -> bool:
    return bool(_C._jit_try_infer_type(value).success())


class AnyInteger(int):
    """An example of an argument that may be any integer."""


def plain_leaves(value: Any) -> Iterator[Any]:
    """In the order in which the native side counts them, a dict's keys included."""
    if isinstance(value, tuple | list | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from plain_leaves(item)
    else:
        yield value


def flat(result: Any) -> Any:
    """A tensor or a number as it is, and anything else as a tuple of its leaves."""
    return result if isinstance(result, _LEAVES) else tuple(_leaves(result))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _LEAVES):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif dataclasses.is_dataclass(value):
        yield from _leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield from split(value)[1]


def insert(graph: Any, kind: str, operands: list[Any], *types: Any) -> Any:
    """Adds a node, with a result of each type."""
    node = graph.insertNode(graph.create(kind, operands, len(types)))
    for result, result_type in zip(node.outputs(), types, strict=True):
        result.setType(result_type)
    return node


def packed(graph: Any, value: Any, values: Values) -> Any:
    """Builds a plain value in the graph."""
    if id(value) in values:
        return values[id(value)]
    if not isinstance(value, tuple | list | dict):
        return graph.insertConstant(value)
    parts = [half for pair in value.items() for half in pair] if isinstance(value, dict) else value
    items = [packed(graph, part, values) for part in parts]
    if isinstance(value, tuple):
        kind, whole = "prim::TupleConstruct", _C.TupleType([item.type() for item in items])
    elif isinstance(value, list):
        kind, whole = "prim::ListConstruct", _C.ListType(_common_type(items))
    else:
        kind = "prim::DictConstruct"
        whole = _C.DictType(_common_type(items[::2]), _common_type(items[1::2]))
    return insert(graph, kind, items, whole).output()


def _common_type(items: list[Any]) -> Any:
    if all(isinstance(item.type(), _C.TensorType) for item in items):
        return _C.TensorType.get()
    return _C.unify_type_list([item.type() for item in items])


def unpack(graph: Any, whole: Any, like: Any, values: Values) -> None:
    """Takes a graph's value apart as far as `like` goes, and notes its tensors in `values`."""
    kind = whole.type()
    if isinstance(kind, _C.OptionalType) and like is not None:
        whole = insert(
            graph, "prim::unchecked_cast", [whole], kind := kind.getElementType()
        ).output()
    if isinstance(like, Tensor):
        values[id(like)] = whole
    elif isinstance(like, dict):
        for key, item in like.items():
            found = graph.insert("aten::__getitem__", [whole, graph.insertConstant(key)])
            unpack(graph, found, item, values)
    elif isinstance(like, tuple | list):
        if isinstance(kind, _C.TupleType):
            node = insert(graph, "prim::TupleUnpack", [whole], *kind.elements())
        else:
            node = insert(graph, "prim::ListUnpack", [whole], *[kind.getElementType()] * len(like))
        for part, item in zip(node.outputs(), like, strict=True):
            unpack(graph, part, item, values)
