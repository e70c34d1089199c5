"""Finds models that depend on the order of their `**kwargs`, which TorchScript does not pass."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torch_glow import _native
from torch_glow._example import Example
from torch_glow._held import held_tensors
from torch_glow._rehearsal import rehearsal
from torch_glow._saving.values import SaveError, flat


def refuse_ordered_keywords(model: nn.Module, example: Example) -> None:
    """Tries the model on made-up values. It cannot judge one that rejects those."""
    named = inspect.signature(model.forward).parameters
    names = [name for name in example.structure.fill(example.tensors())[1] if name not in named]
    if len(names) < 2:
        return
    try:
        expected = _results(model, example, names)
    except Exception:
        return
    for order in names[::-1], names[1:] + names[:1]:
        try:
            found = _results(model, example, order)
        except Exception:
            found = ()
        if len(found) != len(expected) or not all(map(_agree, found, expected)):
            raise SaveError("it depends on the order of its keywords. Let it take a dict instead")


def _results(model: nn.Module, example: Example, order: list[str]) -> tuple[Any, ...]:
    chance = torch.Generator().manual_seed(0)
    with torch.no_grad(), rehearsal([tensor for _, tensor in held_tensors(model)]):
        args, kwargs = example.structure.fill([_varied(t, chance) for t in example.tensors()])
        kwargs.update({name: kwargs.pop(name) for name in order})
        results = flat(model(*args, **kwargs))
        items = results if isinstance(results, tuple) else (results,)
        # A result may be a buffer, which is about to be put back.
        return tuple(x.clone() if isinstance(x, Tensor) else x for x in items)


def _varied(like: Tensor, chance: torch.Generator) -> Tensor:
    """Floats from 0 to 2, and integers of 0 or 1."""
    values = 2 * torch.rand(like.shape, generator=chance)
    return (values if like.is_floating_point() else values.floor()).to(like.device, like.dtype)


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not _native.difference(a, b, False)
    return type(a) is type(b) and a == b
