"""What a lowered module calls: a ScriptModule's graph, or the captures of a Python model."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torch_glow import _native, jit
from torch_glow._capture import Capture, History, lent_tensors
from torch_glow._locks import new_lock
from torch_glow._settings import Settings
from torch_glow._snapshot import own_constants, snapshot
from torch_glow._structure import Structure, split

_MAX_CAPTURES = 16


@dataclass(frozen=True)
class Shortcut:
    """How to repeat a call that had only positional tensors, without running any Python."""

    method: _native.Method
    rebuild: Callable[[Any], Any] | None = None
    retry: bool = False  # After an exception, make the call again in the general way.
    veto: dict[int, Any] = field(default_factory=dict)  # It is not taken while this has items.


class Runner(Protocol):
    @property
    def source(self) -> Any:
        """The private copy of the model."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]: ...


def refuse_gradients(tensors: list[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            "A lowered module is for inference, and an input requires a gradient. "
            "Detach the input, or call the module inside torch.no_grad()."
        )


def _load_script(saved: bytes, *rest: Any) -> "ScriptRunner":
    return ScriptRunner(jit.load(io.BytesIO(saved)), *rest)  # type: ignore[no-untyped-call]


def owned_graph(graph: torch.Graph) -> torch.Graph:
    """An inlined copy that shares no tensor constant with the user."""
    graph = graph.copy()
    torch._C._jit_pass_inline(graph)
    own_constants(graph, None)
    return graph


class ScriptRunner:
    """One method of a ScriptModule, or a ScriptFunction."""

    def __init__(self, source: Any, settings: Settings, name: str = "forward") -> None:
        self.source, self._settings, self._name = source, settings, name
        module = getattr(source, "_c", None)
        if module is not None and not module._has_method(name):
            raise ValueError(f"The ScriptModule has no method {name!r}")
        function = source if module is None else module._get_method(name)
        self._method = self._compile(function, module)
        self._types = [str(item.type) for item in function.schema.arguments[module is not None :]]

    def _compile(self, function: Any, module: Any) -> _native.Method:
        return _native.Method(owned_graph(function.graph), function.schema, module, self._settings)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]:
        if torch.is_grad_enabled():
            refuse_gradients(split((args, kwargs))[1])
        is_plain = self._types == ["Tensor"] * len(args)
        return self._method(*args, **kwargs), Shortcut(self._method) if is_plain else None

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compiles and packs for this call. The result's elements may be left unset."""
        return self._method.prepare(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        jit.save(self.source, file)
        return _load_script, (file.getvalue(), self._settings, self._name)


class CaptureRunner:
    """A Python model, which is captured again whenever no capture holds for a call."""

    def __init__(self, source: nn.Module, settings: Settings) -> None:
        self.source, self._settings = source, settings
        self._captures: list[tuple[object, Capture]] = []  # The most recently used first.
        self._lock = new_lock()
        self._history = History()
        self._veto: dict[int, Any] = {}
        self.capture_count = 0

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]:
        structure, tensors = split((args, kwargs))
        refuse_gradients(tensors)
        key = _key(structure, tensors)
        seen = self._captures
        if found := self._try(seen, key, tensors):
            return found
        with self._lock:
            added = [entry for entry in self._captures if not any(entry is old for old in seen)]
            if found := self._try(added, key, tensors):
                return found
            capture = self._capture(structure, tensors)
            self._count_capture()
            try:
                result = capture(tensors)
            except RuntimeError as error:
                if _native.GUARD_FAILED not in str(error):
                    raise
            else:
                self._captures = [(key, capture), *self._captures[: _MAX_CAPTURES - 1]]
                return result, self._shortcut(capture)
            # The guard is on a random number, or on one that compiled code rounds differently.
            if self._settings.strict:
                raise RuntimeError(f"torch_glow is in strict mode, and {_native.GUARD_FAILED}")
            _native.count_fallback()
            with torch.no_grad():
                return self.source(*args, **kwargs), None

    def _try(
        self, entries: list[tuple[object, Capture]], key: object, tensors: list[Tensor]
    ) -> tuple[Any, Shortcut | None] | None:
        for entry in entries:
            if entry[0] != key:
                continue
            try:
                result = entry[1](tensors)
            except (RuntimeError, torch.jit.Error):
                # A guard failed, or an operator did on its way to one. If the input is at fault,
                # the next capture raises eager's own exception.
                continue
            if self._captures[0] is not entry:
                self._captures = [entry, *(e for e in self._captures if e is not entry)]
            return result, self._shortcut(entry[1])
        return None

    def _capture(self, structure: Structure, tensors: list[Tensor]) -> Capture:
        known = len(self._history.written)
        try:
            return Capture(self.source, structure, tensors, self._settings, self._history)
        finally:
            if len(self._history.written) > known:
                # The older captures took for a constant what this one writes.
                self._veto.update(self._history.written)
                self._captures, self._veto = [], {}

    def _shortcut(self, capture: Capture) -> Shortcut | None:
        if not capture.is_direct:
            return None
        return Shortcut(capture.method, capture.rebuild, retry=True, veto=self._veto)

    def _count_capture(self) -> None:
        self.capture_count += 1
        if self.capture_count == 2 * _MAX_CAPTURES:
            warnings.warn(
                f"torch_glow has captured {type(self.source).__name__} {self.capture_count} times, "
                "because its Python code reads sizes, elements or arguments that keep changing. "
                "Pass changing numbers as tensors, or lower the scripted model.",
                stacklevel=2,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return CaptureRunner, (self.source, self._settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CaptureRunner":
        return CaptureRunner(snapshot(self.source), self._settings)


def _key(structure: Structure, tensors: list[Tensor]) -> object:
    """What must be equal for one capture to serve two calls."""
    modes = [part.training for module in structure.modules() for part in module.modules()]
    lent = lent_tensors(structure)
    kinds = [(t.dtype, t.dim(), t.device, t.layout, t.is_nested) for t in (*tensors, *lent)]
    return structure, kinds, modes, list(map(id, lent))
