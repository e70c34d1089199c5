"""Reports what a backend runs of a model, and why PyTorch runs the rest."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.export import ExportedProgram

from torch_glow import _native
from torch_glow._lower import runner_for
from torch_glow._lowered import LoweredModule
from torch_glow._runners import ScriptRunner
from torch_glow._settings import changed, get_settings

_T = TypeVar("_T")


class Group(NamedTuple):
    """A group that a backend ran."""

    backend: str
    kinds: tuple[str, ...]  # Of all its nodes, those that only handle sizes and lists included.
    tensor_operators: int
    kernels: tuple[str, ...]


class Leftover(NamedTuple):
    """A tensor operator that PyTorch runs."""

    kind: str
    reason: str
    source: str


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it, or read its fields."""

    groups: tuple[Group, ...]
    leftovers: tuple[Leftover, ...]

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(kernel for group in self.groups for kernel in group.kernels)

    @property
    def fused_fraction(self) -> float:
        """The share of tensor operators that a backend runs."""
        fused = sum(group.tensor_operators for group in self.groups)
        return fused / (fused + len(self.leftovers)) if self.leftovers else 1.0

    def __str__(self) -> str:
        fused = sum(group.tensor_operators for group in self.groups)
        lines = [
            f"{fused} of {fused + len(self.leftovers)} tensor operators fused "
            f"({self.fused_fraction:.1%}) into {_count(len(self.groups), 'group')} "
            f"with {_count(len(self.kernels), 'kernel')}"
        ]
        for number, group in enumerate(self.groups, 1):
            kinds = [kind for kind in group.kinds if kind.startswith("aten::")]
            lines.append(f"Group {number}, on {group.backend}: {', '.join(_tally(kinds))}")
            lines += [f"  {kernel}" for kernel in _tally(list(group.kernels))]
        if self.leftovers:
            lines.append("Left to PyTorch:")
            notes = [
                f"{node.kind}: {node.reason}" + (f" ({node.source})" if node.source else "")
                for node in self.leftovers
            ]
            lines += [f"  {note}" for note in _tally(notes)]
        return "\n".join(lines)

    __repr__ = __str__


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _tally(items: list[str]) -> list[str]:
    counts = collections.Counter(items)
    return [item if count == 1 else f"{count} x {item}" for item, count in counts.items()]


def observe(action: Callable[[], _T]) -> tuple[_T, Explanation]:
    """The result of `action`, and what ran on this thread meanwhile."""
    result, groups, leftovers = _native.observe(action)
    return result, Explanation(
        tuple(Group(*group) for group in groups), tuple(Leftover(*node) for node in leftovers)
    )


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function: Callable[..., Any] = lambda *args, **kwargs: function(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def explain(model: Callable[..., Any], /, *inputs: Any, **kwargs: Any) -> Explanation:
    """Runs a module or a function once, compiled, and reports on that call.

    A lowered module keeps its own settings. Anything else gets the current ones. What
    `torch.compile` returned is simply called.
    """
    if hasattr(model, "_torchdynamo_orig_callable") or getattr(model, "_compiled_call_impl", None):
        return observe(lambda: model(*inputs, **kwargs))[1]
    if isinstance(model, LoweredModule):
        lowered = model
    elif isinstance(model, torch.jit.ScriptModule) and _native.is_lowered(model._c):
        lowered = LoweredModule(ScriptRunner(model, get_settings()))
    else:
        if not callable(model):
            raise TypeError(f"Expected a module or a function, not {type(model).__name__}")
        if not isinstance(model, nn.Module | torch.jit.ScriptFunction | ExportedProgram):
            model = _Function(model)
        settings = changed(get_settings(), strict=False)
        lowered = LoweredModule(runner_for(model, settings))
    # The first call may try captures that turn out not to hold.
    lowered._compile_for(inputs, kwargs)
    return observe(lambda: lowered._compile_for(inputs, kwargs))[1]
