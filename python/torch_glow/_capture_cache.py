"""The captures of one Python model: which serves a call, and when they are made or dropped."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_glow import _native
from torch_glow._capture import Capture, History, lent_tensors
from torch_glow._errors import naming_what_is_untraceable
from torch_glow._exposure import Exposure, Revision
from torch_glow._held import tensors_in
from torch_glow._names import report_whole_call
from torch_glow._outcome import Arguments
from torch_glow._settings import Settings, get_settings
from torch_glow._shortcut import Shortcut
from torch_glow._structure import Structure, is_subclass, split, split_counting

_MAX_CAPTURES = 16


class Call(NamedTuple):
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


def fall_back(part: nn.Module, reason: str, settings: Settings) -> None:
    """It comes before a call that PyTorch runs."""
    if settings.strict or get_settings().strict:
        raise RuntimeError(f"torch_glow is in strict mode, and {reason}")
    _native.count_fallback()
    report_whole_call(part, reason)


class CaptureCache:
    def __init__(self, source: nn.Module, settings: Settings, exposure: Exposure) -> None:
        self._source, self._settings, self._exposure = source, settings, exposure
        self._captures: list[_Entry] = []  # The most recently used first.
        self._revision = exposure.revision()
        self._lock = exposure.lock
        self._history = History()
        self._device = next((t.device for t in tensors_in(source)), torch.device("cpu"))
        self.count = 0  # Of all that have been made.

    def split(self, arguments: Arguments) -> tuple[Structure, list[Tensor]]:
        """Integers that the captures have seen the model change are among the tensors."""
        if counters := self._history.counters:
            return split_counting(arguments, counters, self._device)
        return split(arguments)

    def of_forward(self) -> list[Capture]:
        """Those that still hold, but for the ones of calls that the model's methods made."""
        self.follow_exposed()
        direct = (entry.capture for entry in self._captures if not entry.is_from_method)
        return [capture for capture in direct if capture.watch.holds()]

    def clear(self) -> None:
        self._keep_captures([])

    def follow_growth(self) -> None:
        """Cheaper than `follow_exposed`, and enough for a method's calls, which check the rest."""
        if self._exposure.known_revision.growths != self._revision.growths:
            self.follow_exposed()

    def follow_exposed(self) -> None:
        if self._exposure.revision() != self._revision:
            with self._lock:
                self._catch_up(self._exposure.revision())

    def _catch_up(self, revision: Revision) -> None:
        if revision.changes != self._revision.changes:
            # Those of methods check all the attributes themselves.
            self._keep_captures([entry for entry in self._captures if entry.is_from_method])
            self._history.forget(self._source, [entry.capture for entry in self._captures])
        if revision.growths != self._revision.growths:
            for entry in self._captures:
                entry.capture.compile(self._settings, self._exposure.live())
        self._revision = revision

    def run(self, call: Call) -> tuple[Any, Shortcut | None]:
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
                with naming_what_is_untraceable():
                    result = capture(call.tensors, call.arguments)
            except RuntimeError as error:
                if _native.GUARD_FAILED not in str(error):
                    raise
            else:
                capture.watch.drop_changed()
                self._exposure.excuse_changes()
                entry = _Entry(key, capture, call.is_from_method)
                self._captures = [entry, *self._captures[: _MAX_CAPTURES - 1]]
                self._exposure.add_result(result)
                self.follow_growth()
                return result, self._shortcut(capture, call.structure)
            # The guard is on a random number, or on one that compiled code rounds differently.
            fall_back(call.part, _native.GUARD_FAILED, self._settings)
            with torch.no_grad():
                return call.part(*call.arguments[0], **call.arguments[1]), None

    def _try(
        self, entries: list[_Entry], key: object, call: Call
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

    def _capture(self, call: Call) -> Capture:
        self.follow_exposed()
        known = len(self._history.written)
        try:
            capture = Capture(self._source, call.part, call.structure, call.tensors, self._history)
        finally:
            if len(self._history.written) != known:
                # They took for a constant what has now been written.
                self.clear()
        self._exposure.renew(self._history.assigned_in(self._source))
        if call.is_from_method:
            self._exposure.add_source_to(capture.watch)
        self.follow_exposed()
        capture.compile(self._settings, self._exposure.live())
        return capture

    def _keep_captures(self, kept: list[_Entry]) -> None:
        self._captures = kept
        self._exposure.end_shortcuts()

    def _shortcut(self, capture: Capture, structure: Structure) -> Shortcut | None:
        if capture.outcome.needs_arguments:
            return None
        veto = self._exposure.veto
        is_watched = capture.watch or self._exposure or not capture.is_direct
        return Shortcut(
            _Watched(capture, self._exposure, self._revision) if is_watched else capture.method,
            capture.rebuild,
            retry=True,
            veto=veto,
            state=tuple(capture.state),
            structure=structure,
        )

    def _count_capture(self) -> None:
        self.count += 1
        if self.count == 2 * _MAX_CAPTURES:
            warnings.warn(
                f"torch_glow has captured {type(self._source).__name__} {self.count} times, "
                "because its Python code reads sizes, elements or variables that keep changing. "
                "Pass changing numbers as tensors, or lower the scripted model.",
                stacklevel=2,
            )
