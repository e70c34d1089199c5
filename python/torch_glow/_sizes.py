"""Where the tracer's sizes, which are 0-dim tensors, do not behave like Python's numbers."""

from collections.abc import Iterator
from typing import Any

import torch

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "neg"}
_ROUNDING = {"floor_divide", "remainder"}
_FRACTIONAL = {"pow", "reciprocal"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _name(node: Any) -> str:
    return str(node.kind()).removeprefix("aten::")


def _dtype(value: Any) -> torch.dtype | None:
    return value.type().dtype() if isinstance(value.type(), torch.TensorType) else None


def _operands(node: Any) -> list[Any]:
    return [item for item in node.inputs() if item.node().kind() != "prim::Constant"]


def _only_moves(node: Any) -> bool:
    """Code that takes a number or a tensor moves a traced size to its device."""
    return _name(node) == "to" and _dtype(node.output()) == _dtype(node.inputsAt(0))


def _numbers(graph: Any, operators: set[str]) -> Iterator[Any]:
    """The sizes, and what these operators make of sizes and constants alone."""
    found: set[int] = set()
    for node in graph.nodes():
        if _name(node) in operators or _only_moves(node):
            operands = _operands(node)
            if not operands or not all(item.unique() in found for item in operands):
                continue
            if _dtype(node.output()) is None or node.output().type().dim() != 0:
                continue
        elif node.kind() != "prim::NumToTensor":
            continue
        found.add(node.output().unique())
        yield node.output()


def are_sizes(tensors: list[torch.Tensor]) -> list[bool]:
    """Whether eager PyTorch has a Python number where the current trace has each of these."""
    values = [torch._C._get_value_trace(tensor) for tensor in tensors]  # type: ignore[attr-defined]
    graph = torch._C._get_tracing_state().graph()
    sizes = {value.unique() for value in _numbers(graph, _ARITHMETIC)}
    return [value.unique() in sizes for value in values]


def departs_from_python(graph: torch.Graph) -> bool:
    """Whether the trace's size arithmetic may differ from Python's for other sizes."""
    numbers = list(_numbers(graph, _ARITHMETIC | _FRACTIONAL | _COMPARISONS))
    return any(_departs(value, use.user, use.offset) for value in numbers for use in value.uses())


def _departs(number: Any, user: Any, position: int) -> bool:
    name, dtype = _name(user), _dtype(number)
    # `n += 1` changes the tensor under all its names.
    if position == 0 and name.endswith("_") and not name.endswith("__"):
        return True
    results = set(map(_dtype, user.outputs()))
    # True + True is True.
    if dtype == torch.bool:
        return name in _ARITHMETIC and torch.bool in results
    # A fraction has only float32's precision.
    return dtype == torch.float32 and (
        name in _ROUNDING or bool(results & {torch.float64, torch.bool})
    )
