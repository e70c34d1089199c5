"""Decompositions that keep a changing Python float, such as a learning rate, out of the graph.

AOTAutograd turns such a float into a tensor only where it is an operand of plain arithmetic. Any
other use is written into the graph, which Dynamo then traces again for each value.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import SymFloat, Tensor
from torch._inductor.inductor_prims import fma
from torch._ops import OpOverload

aten = torch.ops.aten
_Binary = Callable[[Any, Any], Any]


def _applies(number: Any, *operands: Any) -> bool:
    return isinstance(number, SymFloat) and all(
        isinstance(x, Tensor) and x.is_floating_point() and x.dtype == operands[0].dtype
        for x in operands
    )


def _with_alpha(combine: _Binary, x: Any, y: Any, *, alpha: Any = 1) -> Any:
    return combine(x, y * alpha) if _applies(alpha, x, y) else NotImplemented


def _with_value(combine: _Binary, x: Any, a: Any, b: Any, *, value: Any = 1) -> Any:
    return x + combine(a * value, b) if _applies(value, x, a, b) else NotImplemented


def _fma(a: Any, b: Any, c: Any) -> Any:
    return a * b + c if _applies(b, a, c) else NotImplemented


def _lerp(x: Any, end: Any, weight: Any) -> Any:
    if not _applies(weight, x, end) or x.itemsize < 4:
        return NotImplemented
    return torch.lerp(x, end, x.new_ones(()) * weight)


def _power(base: Any, exponent: Any) -> Any:
    if not _applies(base, exponent) or exponent.itemsize < 4:
        return NotImplemented
    return (torch.ones_like(exponent) * base) ** exponent


def _for_each(function: Callable[..., Any], *lists: Any, **numbers: Any) -> Any:
    # Whatever was traced before one is refused is dead code.
    results = [function(*items, **numbers) for items in zip(*lists, strict=True)]
    return NotImplemented if any(result is NotImplemented for result in results) else results


def _each_with_number(combine: _Binary, xs: list[Tensor], number: Any) -> Any:
    return [combine(x, number) for x in xs] if _applies(number, *xs) else NotImplemented


def _each_with_value(combine: _Binary, xs: Any, firsts: Any, seconds: Any, value: Any = 1) -> Any:
    return _for_each(partial(_with_value, combine), xs, firsts, seconds, value=value)


def _each_lerp(xs: Any, ends: Any, weight: Any) -> Any:
    return _for_each(_lerp, xs, ends, weight=weight)


def _each_power(base: Any, exponents: Any) -> Any:
    return _for_each(partial(_power, base), exponents)


DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    aten.add.Tensor: partial(_with_alpha, operator.add),
    aten.sub.Tensor: partial(_with_alpha, operator.sub),
    aten.addcmul.default: partial(_with_value, operator.mul),
    aten.addcdiv.default: partial(_with_value, operator.truediv),
    aten.lerp.Scalar: _lerp,
    aten.pow.Scalar: _power,
    fma: _fma,
    aten._foreach_lerp.Scalar: _each_lerp,
    aten._foreach_pow.ScalarAndTensor: _each_power,
    aten._foreach_add.List: partial(_for_each, partial(_with_alpha, operator.add)),
    aten._foreach_sub.List: partial(_for_each, partial(_with_alpha, operator.sub)),
    aten._foreach_mul.Scalar: partial(_each_with_number, operator.mul),
    aten._foreach_div.Scalar: partial(_each_with_number, operator.truediv),
    aten._foreach_addcmul.Scalar: partial(_each_with_value, operator.mul),
    aten._foreach_addcdiv.Scalar: partial(_each_with_value, operator.truediv),
}
