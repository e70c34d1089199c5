"""Reports what a backend runs of a model, and why PyTorch runs the rest."""

import base64
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.export import ExportedProgram

from torch_glow import _native
from torch_glow._html import tables_as_html
from torch_glow._lower import runner_for
from torch_glow._lowered import LoweredModule
from torch_glow._runners import ScriptRunner
from torch_glow._settings import changed, get_settings

_T = TypeVar("_T")
# A picture with more is not drawn unasked, since Graphviz would hold up the notebook.
_MOST_ARROWS = 300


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
    fused_fraction: float  # The share of tensor operators that a backend runs.
    _json: str = field(compare=False)

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(kernel for group in self.groups for kernel in group.kernels)

    def to_json(self) -> str:
        """Everything, with each kernel's operators, module, source line and inputs."""
        return self._json

    def to_dot(self) -> str:
        """The groups and their kernels in Graphviz's language."""
        return _native.report_dot(self._json)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Writes the picture as a .dot file, or has Graphviz make a .svg, .png or .pdf of it."""
        kind = Path(path).suffix.lower()
        if kind not in (".dot", ".svg", ".png", ".pdf"):
            raise ValueError(f"A picture is a .dot, .svg, .png or .pdf file, and not {str(path)!r}")
        dot = self.to_dot()
        Path(path).write_bytes(dot.encode() if kind == ".dot" else _graphviz(dot, kind[1:]))

    def __str__(self) -> str:
        return _native.report_text(self._json)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        tables, dot = tables_as_html(_native.report_tables(self._json)), self.to_dot()
        if not shutil.which("dot") or dot.count(" -> ") > _MOST_ARROWS:
            return tables
        svg = base64.b64encode(_graphviz(dot, "svg")).decode()
        picture = f'<img alt="The groups and their kernels" src="data:image/svg+xml;base64,{svg}">'
        return f"{tables}\n<details><summary>Picture</summary>{picture}</details>"


def _graphviz(dot: str, kind: str) -> bytes:
    if not shutil.which("dot"):
        raise RuntimeError(f"A .{kind} picture needs Graphviz's `dot`. Install it, or draw a .dot")
    done = subprocess.run(["dot", f"-T{kind}"], input=dot.encode(), capture_output=True)
    if done.returncode != 0:
        raise RuntimeError(f"Graphviz failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def kernel_name(kernel: dict[str, Any]) -> str:
    return f"{kernel['name']} for {kernel['purpose']}"


def _group(found: dict[str, Any]) -> Group:
    kernels = tuple(map(kernel_name, found["kernels"]))
    return Group(found["backend"], tuple(found["kinds"]), found["tensor_operators"], kernels)


def observe(action: Callable[[], _T]) -> tuple[_T, Explanation]:
    """The result of `action`, and what ran on this thread meanwhile."""
    result, report = _native.observe(action)
    found = json.loads(report)
    left = (Leftover(node["kind"], node["reason"], node["source"]) for node in found["leftovers"])
    groups = tuple(map(_group, found["groups"]))
    return result, Explanation(groups, tuple(left), found["fused_fraction"], report)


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
