"""Tells from its code whether a function can leave a value anywhere but in its result."""

import enum
import inspect
import types

import torch

from torch_glow._frames import assigns_outside, is_model_code, is_models
from torch_glow._variables import outer_slots

_IMMUTABLE = (int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)


def is_sealed(value: object, seen: frozenset[int] = frozenset()) -> bool:
    """Whether it cannot change, or is code that names only such things. In doubt it is not."""
    if isinstance(value, types.FunctionType):
        return id(value) in seen or _is_sealed_function(value, seen | {id(value)})
    if isinstance(value, tuple):
        return all(is_sealed(item, seen) for item in value)
    if isinstance(value, type | types.ModuleType):
        return not is_models(value)
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        owner = value.__self__
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            owner = owner.forward
        return is_sealed((owner, getattr(value, "__func__", None)), seen)
    is_numpy_function = callable(value) and type(value).__module__.startswith("numpy")
    return is_numpy_function or isinstance(value, _IMMUTABLE)


def _is_sealed_function(function: types.FunctionType, seen: frozenset[int]) -> bool:
    if not is_model_code(function.__globals__):
        return is_sealed(getattr(function, "__wrapped__", None), seen)
    named = (_member(slot.get(), attributes) for slot, attributes in outer_slots(function))
    defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
    return not assigns_outside(function.__code__) and is_sealed((*named, *defaults), seen)


def _member(value: object, attributes: list[str]) -> object:
    """What `Class.name` or `module.name` stands for."""
    for name in attributes:
        is_namespace = isinstance(value, type | types.ModuleType) and is_models(value)
        if not is_namespace or inspect.getattr_static(value, name, value) is value:
            break
        value = getattr(value, name)
    return value
