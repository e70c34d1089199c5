"""Follows the parts of a private copy that its lowered module has handed out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from torch_glow import _native
from torch_glow._held import storages_of
from torch_glow._locks import new_lock
from torch_glow._reach import can_be_watched, reachable_parts, reachable_tensors
from torch_glow._watch import Assigned, Watch

Interlude = Callable[[], contextlib.AbstractContextManager[None]]


class Revision(NamedTuple):
    """Counts of what makes compiled code outdated."""

    changes: int = 0  # To attributes.
    growths: int = 0  # Of the live tensors, by ones that may have been compiled in.


class Exposure:
    """A call pays only for what the user or a method has taken hold of.

    Nothing cheap reveals a write through `.data` or NumPy. So a tensor that is handed out is live
    from then on: compiled code reads it on each call, as it does under the pass.
    """

    def __init__(self, source: object) -> None:
        self.lock = new_lock()
        self.veto: dict[int, Any] = {}  # It gets an item when the shortcuts made so far must end.
        self._source = source
        self.known_revision = Revision()
        self._values: dict[str, object] = {}
        self._live: set[StorageWeakRef] = set()
        self._frozen = storages_of(reachable_tensors(source))  # What code may hold as constants.
        self._assigned: Assigned = {}
        self._watch = Watch()
        self._weights: _Weights | None = None  # Once a method has had the whole copy.

    def __bool__(self) -> bool:
        return bool(self._watch)

    def live(self) -> list[Tensor]:
        """For code that is about to be compiled, which may take the others for constants."""
        with self.lock:
            tensors = list(reachable_tensors(self._source))
            self._frozen = _unexpired(self._frozen | storages_of(tensors))
            return [t for t in tensors if self._live and storages_of([t]) <= self._live]

    def add(self, name: str, value: object) -> None:
        if self._values.get(name) is value or not can_be_watched(value):
            return
        with self.lock:
            self.revision()
            earlier, self._values[name] = self._values.get(name), value
            if earlier is None:
                self._follow(value, self._watch)
            else:
                self.renew()
            # The user may still hold what a property gave earlier.
            if _leads_further(value) or not isinstance(earlier, Tensor | None):
                self._watch_all()
            self.end_shortcuts()

    def add_result(self, result: object) -> None:
        """What a call or a method returns may be parts of the copy, or lead to them."""
        if isinstance(result, Iterator):
            self.add("", self._source)
        else:
            self._make_live(reachable_tensors(result))

    def take_over(self, other: "Exposure", live: list[Tensor]) -> None:
        """The other's copy has been converted, and those were its live tensors before."""
        other._count(changes=1)  # A shallow copy of the lowered module may still use it.
        self._make_live(live)
        self._values = dict(other._values)
        self.renew()
        if other._weights:
            self._watch_all()

    def revision(self) -> Revision:
        """Looks for what has happened since the last time."""
        if not self._watch.holds():
            with self.lock:
                # What a capture in another thread does to the copy is no change.
                if not self._watch.holds():
                    self._count(changes=1)
                    self.renew()
        if (weights := self._weights) and (places := weights.marks.take_changed()):
            self._make_live(weights.at(places))
        return self.known_revision

    def renew(self, assigned: Assigned | None = None) -> None:
        """Takes all attributes for unchanged."""
        if assigned is not None:
            self._assigned = assigned
        watch = Watch()
        for value in self._values.values():
            self._follow(value, watch)
        if old := self._weights:
            self.add_source_to(watch)
            self._weights = _Weights(self._source)
            # Someone else may hold one that a method has assigned.
            known = set(map(id, old.tensors))
            self._make_live(t for t in self._weights.tensors if id(t) not in known)
            self._make_live(old.at(old.marks.take_changed()))
        self._watch = watch

    def add_source_to(self, watch: Watch) -> None:
        watch.add_contents(self._source, assigned=self._assigned)
        watch.add_tensors(reachable_tensors(self._source))

    def excuse_changes(self) -> None:
        """After a call: what that has changed is the model's state, which is not compiled in."""
        self._watch.drop_changed()

    def end_shortcuts(self) -> None:
        self.veto[id(self)] = None
        self.veto = {}

    @contextlib.contextmanager
    def lent(self) -> Iterator[Interlude]:
        """While a method runs on the copy. What it gives goes around each compiled call."""
        self.revision()
        weights = self._watch_all()
        log = _native.WriteLog(weights.tensors)

        def note_writes() -> None:
            self._make_live(weights.at(log.take() + weights.marks.take_changed()))

        @contextlib.contextmanager
        def interlude() -> Iterator[None]:
            note_writes()
            log.set_paused(True)
            try:
                yield
            finally:
                log.set_paused(False)

        try:
            yield interlude
        finally:
            log.close()
            note_writes()

    def _watch_all(self) -> "_Weights":
        if self._weights is None:
            with self.lock:
                self.add_source_to(self._watch)
                self._weights = self._weights or _Weights(self._source)
                self.end_shortcuts()
        return self._weights

    def _follow(self, value: object, watch: Watch) -> None:
        watch.add_contents(value, assigned=self._assigned)
        watch.add_tensors(tensors := list(reachable_tensors(value)))
        self._make_live(tensors)

    def _make_live(self, tensors: Iterable[Tensor]) -> None:
        """No code is outdated by a tensor that was computed since, as a property's may be."""
        if new := storages_of(tensors) - self._live:
            with self.lock:
                self._live = _unexpired(self._live | new)
                if not new.isdisjoint(self._frozen):
                    self._count(growths=1)

    def _count(self, changes: int = 0, growths: int = 0) -> None:
        known = self.known_revision
        self.known_revision = Revision(known.changes + changes, known.growths + growths)
        self.end_shortcuts()


def _leads_further(value: object) -> bool:
    """A function may close over the copy, and a container may hold its modules."""
    if isinstance(value, nn.Module | type):
        return False
    return callable(value) or any(isinstance(part, nn.Module) for part in reachable_parts(value))


def _unexpired(storages: set[StorageWeakRef]) -> set[StorageWeakRef]:
    return {storage for storage in storages if not storage.expired()}  # type: ignore[no-untyped-call]


class _Weights:
    """The tensors that the copy held at one time."""

    def __init__(self, source: object) -> None:
        self.tensors = list(reachable_tensors(source))
        self.marks = _native.Marks(self.tensors)

    def at(self, places: Iterable[int]) -> list[Tensor]:
        return [self.tensors[place] for place in places]
