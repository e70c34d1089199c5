"""What a lowered module calls: a ScriptModule's graph, or the captures of a Python model."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from torch_glow import _native
from torch_glow._capture import Capture, History, lent_tensors
from torch_glow._errors import CaptureError
from torch_glow._exposure import Exposure, Revision
from torch_glow._names import report_whole_call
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
from torch_glow._saving.values import insert
from torch_glow._settings import Settings, get_settings
from torch_glow._snapshot import snapshot, tensors_in
from torch_glow._structure import Structure, is_subclass, split, split_counting

_MAX_CAPTURES = 16


@dataclass(frozen=True)
class Shortcut:
    """How to repeat a call of plain tensors, values and containers without the runner."""

    function: Callable[..., Any]  # It takes the call's tensors, each once, and then the `state`.
    rebuild: Callable[[Any], Any] | None = None
    retry: bool = False  # After an exception, make the call again in the general way.
    veto: dict[int, Any] = field(default_factory=dict)  # It is not taken while this has items.
    layouts: _native.Layouts | None = None  # The only sizes and strides that it is taken for.
    state: tuple[Tensor, ...] = field(default=(), compare=False)
    # Set if the function knows what else the call has. It keeps the classes in that alive.
    structure: Structure | None = field(default=None, compare=False)

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Tensor]) -> bool:
        """Whether the tensors that the native code has found in a call are the function's."""
        if self.structure is None:
            return not kwargs and list(map(id, args)) == list(map(id, found))
        structure, tensors = split((args, kwargs))
        return structure == self.structure and list(map(id, tensors)) == list(map(id, found))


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


def owned_graph(graph: torch.Graph) -> torch.Graph:
    """An inlined copy that shares no tensor constant with the user."""
    graph = graph.copy()
    torch._C._jit_pass_inline(graph)
    _native.own_constants(graph, [])
    return graph


def _with_hooks(forward: Any, module: Any) -> Any:
    """A ScriptModule's own hooks are no part of its `forward`."""
    before, after = module._get_forward_pre_hooks(), module._get_forward_hooks()
    if not before and not after:
        return forward
    graph: Any = torch.Graph()
    owner, *inputs = (graph.addInput().setType(value.type()) for value in forward.inputs())

    def call(hook: Any, *rest: Any) -> Any:
        kind = torch.TupleType([value.type() for value in inputs])
        given = insert(graph, "prim::TupleConstruct", inputs, kind).output()
        (answer,) = graph.insertGraph(hook.graph, [owner, given, *rest])
        return None if answer.type().kind() == "NoneType" else answer

    for hook in before:
        if (answer := call(hook)) is None:
            continue
        inputs = [answer]
        if isinstance(answer.type(), torch.TupleType):
            parts = insert(graph, "prim::TupleUnpack", inputs, *answer.type().elements())
            inputs = list(parts.outputs())
    (result,) = graph.insertGraph(forward, [owner, *inputs])
    for hook in after:
        result = call(hook, result) or result
    graph.registerOutput(result)
    return graph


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
        return _with_hooks(graph, module) if self.name == "forward" else graph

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
        return self._method(*args, **kwargs), Shortcut(
            self._method, veto=veto
        ) if is_plain else None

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


class _Call(NamedTuple):
    part: nn.Module
    arguments: Arguments
    structure: Structure
    tensors: list[Tensor]
    is_from_method: bool

    def key(self) -> object:
        """What must be equal for one capture to serve two calls."""
        modes = [part.training for module in self.structure.modules() for part in module.modules()]
        lent = lent_tensors(self.structure)
        kinds = [(t.dtype, t.dim(), t.device, t.layout, t.is_nested) for t in self.tensors + lent]
        classes = [(type(t), is_subclass(t) and split(vars(t))[0]) for t in self.tensors]
        ids = list(map(id, lent))
        # A method may have put the model into a state that other calls must not see.
        return self.part, self.is_from_method, self.structure, kinds, classes, modes, ids


class _Entry(NamedTuple):
    key: object
    capture: Capture
    is_from_method: bool


@dataclass(frozen=True)
class _Watched:
    """A shortcut's function, for a capture that needs more than its method."""

    capture: Capture
    exposure: Exposure
    revision: Revision

    def __call__(self, *tensors: Tensor) -> Any:
        is_outdated = self.exposure and self.exposure.revision() != self.revision
        if is_outdated or not self.capture.watch.holds():
            raise RuntimeError("a value that the model reads has changed")
        return self.capture.run(tensors)


class CaptureRunner:
    """A Python model, which is captured again whenever no capture holds for a call."""

    def __init__(
        self, source: nn.Module, settings: Settings, exposure: Exposure | None = None
    ) -> None:
        self.source, self.settings = source, settings
        self._captures: list[_Entry] = []  # The most recently used first.
        self.exposure = Exposure(source) if exposure is None else exposure
        self._revision = self.exposure.revision()
        self._lock = self.exposure.lock
        self._history = History()
        self._device = next((t.device for t in tensors_in(source)), torch.device("cpu"))
        self._refusals: dict[nn.Module, str] = {}
        self.capture_count = 0

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Shortcut | None]:
        self._follow_exposed()
        return self._run(self._call_of(self.source, (args, kwargs), is_from_method=False))

    def on_copy_of(self, other: Runner) -> Runner:
        return CaptureRunner(other.source, self.settings, other.exposure)

    def assign(self, name: str, value: object) -> None:
        with self._lock:
            setattr(self.source, name, snapshot(value) if isinstance(value, nn.Module) else value)
            self._keep_captures([])
            self.exposure.add(name, getattr(self.source, name))

    def _follow_exposed(self) -> None:
        if self.exposure and self.exposure.revision() != self._revision:
            with self._lock:
                self._catch_up(self.exposure.revision())

    def _catch_up(self, revision: Revision) -> None:
        if revision.changes != self._revision.changes:
            # Those of methods check all the attributes themselves.
            self._keep_captures([entry for entry in self._captures if entry.is_from_method])
            self._history.forget(self.source, [entry.capture for entry in self._captures])
        if revision.growths != self._revision.growths:
            for entry in self._captures:
                entry.capture.compile(self.settings, self.exposure.live())
        self._revision = revision

    def _call_of(self, part: nn.Module, arguments: Arguments, is_from_method: bool) -> _Call:
        if counters := self._history.counters:
            structure, tensors = split_counting(arguments, counters, self._device)
        else:
            structure, tensors = split(arguments)
        refuse_gradients(tensors)
        return _Call(part, arguments, structure, tensors, is_from_method)

    def run_for_method(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that one of the model's methods makes. PyTorch runs what `run` would refuse."""
        try:
            call = self._call_of(part, (args, kwargs), is_from_method=True)
        except (TypeError, RuntimeError) as error:
            reason = str(error)
        else:
            if part not in self._refusals:
                if self.exposure.known_revision.growths != self._revision.growths:
                    self._follow_exposed()
                try:
                    return self._run(call)[0]
                except CaptureError as error:
                    self._refusals[part] = str(error)
                    warnings.warn(f"{error}. PyTorch runs it.", stacklevel=2)
            reason = self._refusals[part]
        self._fall_back(part, reason)
        return part(*args, **kwargs)

    def _run(self, call: _Call) -> tuple[Any, Shortcut | None]:
        key = call.key()
        seen = self._captures
        if found := self._try(seen, key, call):
            return found
        with self._lock:
            added = [entry for entry in self._captures if not any(entry is old for old in seen)]
            if found := self._try(added, key, call):
                return found
            capture = self._capture(call)
            self._count_capture()
            try:
                result = capture(call.tensors, call.arguments)
            except RuntimeError as error:
                if _native.GUARD_FAILED not in str(error):
                    raise
            else:
                capture.watch.drop_changed()
                self.exposure.excuse_changes()
                entry = _Entry(key, capture, call.is_from_method)
                self._captures = [entry, *self._captures[: _MAX_CAPTURES - 1]]
                return result, self._shortcut(capture, call.structure)
            # The guard is on a random number, or on one that compiled code rounds differently.
            self._fall_back(call.part, _native.GUARD_FAILED)
            with torch.no_grad():
                return call.part(*call.arguments[0], **call.arguments[1]), None

    def _fall_back(self, part: nn.Module, reason: str) -> None:
        if self.settings.strict or get_settings().strict:
            raise RuntimeError(f"torch_glow is in strict mode, and {reason}")
        _native.count_fallback()
        report_whole_call(part, reason)

    def _try(
        self, entries: list[_Entry], key: object, call: _Call
    ) -> tuple[Any, Shortcut | None] | None:
        for entry in entries:
            if entry.key != key or not entry.capture.watch.holds():
                continue
            try:
                result = entry.capture(call.tensors, call.arguments)
            except (RuntimeError, torch.jit.Error):
                # A guard failed, or an operator did on its way to one. If the input is at fault,
                # the next capture raises eager's own exception.
                continue
            if not self._captures or self._captures[0] is not entry:
                self._captures = [entry, *(e for e in self._captures if e is not entry)]
            return result, self._shortcut(entry.capture, call.structure)
        return None

    def _capture(self, call: _Call) -> Capture:
        self._follow_exposed()
        known = len(self._history.written)
        try:
            capture = Capture(self.source, call.part, call.structure, call.tensors, self._history)
        finally:
            if len(self._history.written) != known:
                # They took for a constant what has now been written.
                self._keep_captures([])
        self.exposure.renew(self._history.assigned_in(self.source))
        if call.is_from_method:
            self.exposure.add_source_to(capture.watch)
        self._follow_exposed()
        capture.compile(self.settings, self.exposure.live())
        return capture

    def _keep_captures(self, kept: list[_Entry]) -> None:
        self._captures = kept
        self.exposure.end_shortcuts()

    def _shortcut(self, capture: Capture, structure: Structure) -> Shortcut | None:
        if capture.outcome.needs_arguments:
            return None
        veto = self.exposure.veto
        is_watched = capture.watch or self.exposure or not capture.is_direct
        return Shortcut(
            _Watched(capture, self.exposure, self._revision) if is_watched else capture.method,
            capture.rebuild,
            retry=True,
            veto=veto,
            state=tuple(capture.state),
            structure=structure,
        )

    def _count_capture(self) -> None:
        self.capture_count += 1
        if self.capture_count == 2 * _MAX_CAPTURES:
            warnings.warn(
                f"torch_glow has captured {type(self.source).__name__} {self.capture_count} times, "
                "because its Python code reads sizes, elements or variables that keep changing. "
                "Pass changing numbers as tensors, or lower the scripted model.",
                stacklevel=2,
            )

    def saved(self, shape: Shape) -> Method:
        return drafted_method(self.signature(), self.drafts(), shape)

    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.source.forward)
        except ValueError:
            return ANY_CALL

    def drafts(self) -> list[Callable[[], Draft]]:
        self._follow_exposed()
        direct = (entry.capture for entry in self._captures if not entry.is_from_method)
        captures = [capture for capture in direct if capture.watch.holds()]
        return [functools.partial(self._draft, capture) for capture in captures]

    def _draft(self, capture: Capture) -> Draft:
        draft = draft_of(capture, self.settings)
        if capture.example:
            with self._lock:
                refuse_ordered_keywords(self.source, capture.example)
        return draft

    def __reduce__(self) -> tuple[Any, ...]:
        return CaptureRunner, (self.source, Pinned(self.settings))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CaptureRunner":
        return CaptureRunner(snapshot(self.source), self.settings)
