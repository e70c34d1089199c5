"""PyTorch's decompositions, for the operators that have no rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._ops import OpOverload

from torch_glow._fx.nodes import has_rule


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    # A decomposed draw would not give eager's numbers.
    return {
        op: decomposition
        for op, decomposition in core_aten_decompositions().items()  # type: ignore[no-untyped-call]
        if isinstance(op, OpOverload)
        and not has_rule(op)
        and torch.Tag.nondeterministic_seeded not in op.tags
    }
