"""What a lowered module calls: a ScriptModule's graph, or the captures of a Python model.

Pickles name this module and its runners.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torch_glow import _native
from torch_glow._capture import Capture
from torch_glow._capture_cache import Call, CaptureCache, fall_back
from torch_glow._errors import CaptureError
from torch_glow._exposure import Exposure
from torch_glow._outcome import Arguments
from torch_glow._saving.captures import draft_of
from torch_glow._saving.embedded import has_sites, without_callbacks
from torch_glow._saving.keywords import refuse_ordered_keywords
from torch_glow._saving.methods import (
    ANY_CALL,
    Draft,
    Method,
    Shape,
    Variant,
    drafted_method,
    script_method,
)
from torch_glow._saving.pinned import Pinned
from torch_glow._saving.scripts import ScriptPickle, load_script
from torch_glow._script_graphs import owned_graph, with_hooks
from torch_glow._settings import Settings
from torch_glow._shortcut import Shortcut
from torch_glow._snapshot import snapshot
from torch_glow._structure import split


class Runner(Protocol):
    @property
    def source(self) -> Any:
        """The private copy of the model."""

    @property
    def exposure(self) -> Exposure:
        """What has been handed out of that."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]: ...

    def on_copy_of(self, other: "Runner") -> "Runner":
        """With its own settings, but the other's source and exposure."""

    def saved(self, shape: Shape) -> Method:
        """Its graphs as they are now. `shape` is for results that are not TorchScript's."""


def refuse_gradients(tensors: list[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            "A lowered module is for inference, and an input requires a gradient. "
            "Detach the input, or call the module inside torch.no_grad()."
        )


def _load_script(saved: bytes, *rest: Any) -> "ScriptRunner":
    """Pickles without a format name it."""
    return ScriptRunner(load_script(saved), *rest)


class ScriptRunner:
    """One method of a ScriptModule, or a ScriptFunction."""

    def __init__(
        self,
        source: Any,
        settings: Settings,
        name: str = "forward",
        exposure: Exposure | None = None,
    ) -> None:
        self.source, self._settings, self.name = source, settings, name
        module = getattr(source, "_c", None)
        if module is not None and not module._has_method(name):
            raise ValueError(f"The ScriptModule has no method {name!r}")
        function = source if module is None else module._get_method(name)
        self._function, self._module = function, module
        self.exposure = Exposure(source) if exposure is None else exposure
        self._revision = self.exposure.revision()
        self._method = self._compile()
        self._types = [str(item.type) for item in function.schema.arguments[module is not None :]]

    def _compile(self) -> _native.Method:
        self._graph = owned_graph(self._graph_of(self._module))
        self._note_state(self._graph)
        return _native.Method(
            self._graph, self._function.schema, self._module, self._settings, self.exposure.live()
        )

    def on_copy_of(self, other: Runner) -> Runner:
        return ScriptRunner(other.source, self._settings, self.name, other.exposure)

    def _note_state(self, inlined: torch.Graph) -> None:
        if self._module is not None:
            names = _native.assigned_attributes(inlined, self._module)
            self.exposure.renew({id(part): names for part in self.source.modules()})

    def _graph_of(self, module: Any) -> Any:
        if module is None:
            return self._function.graph
        graph = module._get_method(self.name).graph
        return with_hooks(graph, module) if self.name == "forward" else graph

    def saved(self, shape: Shape) -> Method:
        graph, module = self._graph, self._module
        if module is not None and has_sites(graph):
            module = without_callbacks(self.source)._c
            graph = self._graph_of(module)
        variant = Variant(graph.copy(), self._settings, module)
        return script_method(self._function.schema, variant)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]:
        if torch.is_grad_enabled():
            refuse_gradients(split((args, kwargs))[1])
        veto = self.exposure.veto
        if self.exposure:
            return self._run_exposed(args, kwargs), None
        is_plain = self._types == ["Tensor"] * len(args)
        result = self._method(*args, **kwargs)
        return result, Shortcut(self._method, veto=veto) if is_plain else None

    def _run_exposed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.exposure.revision() == self._revision:
            return self._method(*args, **kwargs)
        with self.exposure.lock:
            if (revision := self.exposure.revision()) != self._revision:
                self._method, self._revision = self._compile(), revision
            result = self._method(*args, **kwargs)
            self.exposure.excuse_changes()
            return result

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compiles and packs for this call. The result's elements may be left unset."""
        return self._method.prepare(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ScriptRunner, (ScriptPickle(self.source), Pinned(self._settings), self.name)


class CaptureRunner:
    """A Python model, which is captured again whenever no capture holds for a call."""

    def __init__(
        self, source: nn.Module, settings: Settings, exposure: Exposure | None = None
    ) -> None:
        self.source, self.settings = source, settings
        self.exposure = Exposure(source) if exposure is None else exposure
        self.captures = CaptureCache(source, settings, self.exposure)
        self._refusals: dict[nn.Module, str] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]:
        self.captures.follow_exposed()
        return self.captures.run(self._call_of(self.source, (args, kwargs), is_from_method=False))

    def on_copy_of(self, other: Runner) -> Runner:
        return CaptureRunner(other.source, self.settings, other.exposure)

    def assign(self, name: str, value: object) -> None:
        with self.exposure.lock:
            setattr(self.source, name, snapshot(value) if isinstance(value, nn.Module) else value)
            self.captures.clear()
            self.exposure.add(name, getattr(self.source, name))

    def _call_of(self, part: nn.Module, arguments: Arguments, is_from_method: bool) -> Call:
        structure, tensors = self.captures.split(arguments)
        refuse_gradients(tensors)
        return Call(part, arguments, structure, tensors, is_from_method)

    def run_for_method(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that one of the model's methods makes. PyTorch runs what `run` would refuse."""
        try:
            call = self._call_of(part, (args, kwargs), is_from_method=True)
        except (TypeError, RuntimeError) as error:
            reason = str(error)
        else:
            if part not in self._refusals:
                self.captures.follow_growth()
                try:
                    return self.captures.run(call)[0]
                except CaptureError as error:
                    self._refusals[part] = str(error)
                    warnings.warn(f"{error}. PyTorch runs it.", stacklevel=2)
            reason = self._refusals[part]
        fall_back(part, reason, self.settings)
        return part(*args, **kwargs)

    def saved(self, shape: Shape) -> Method:
        return drafted_method(self.signature(), self.drafts(), shape)

    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.source.forward)
        except ValueError:
            return ANY_CALL

    def drafts(self) -> list[Callable[[], Draft]]:
        return [functools.partial(self._draft, capture) for capture in self.captures.of_forward()]

    def _draft(self, capture: Capture) -> Draft:
        draft = draft_of(capture, self.settings)
        if capture.example:
            with self.exposure.lock:
                refuse_ordered_keywords(self.source, capture.example)
        return draft

    def __reduce__(self) -> tuple[Any, ...]:
        return CaptureRunner, (self.source, Pinned(self.settings))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CaptureRunner":
        return CaptureRunner(snapshot(self.source), self.settings)
