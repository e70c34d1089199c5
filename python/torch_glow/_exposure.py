"""Follows the parts of a private copy that its lowered module has handed out."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from torch_glow import _native
from torch_glow._locks import new_lock
from torch_glow._snapshot import storages_of, tensors_in
from torch_glow._watch import Watch, can_be_watched


class Revision(NamedTuple):
    """Counts of what makes compiled code outdated."""

    changes: int = 0  # To attributes.
    growths: int = 0  # Of the live tensors.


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
        self._live: dict[int, Tensor] = {}
        self._watch = Watch()
        self._weights: _Weights | None = None  # Once a method has had the whole copy.

    def __bool__(self) -> bool:
        return bool(self._watch)

    def live(self) -> list[Tensor]:
        return list(self._live.values())

    def add(self, name: str, value: object) -> None:
        if self._values.get(name) is value or not can_be_watched(value):
            return
        with self.lock:
            self.revision()
            is_replaced = name in self._values
            self._values[name] = value
            if is_replaced:
                self.renew()
            else:
                self._follow(value, self._watch)
            if callable(value) and not isinstance(value, nn.Module | type):
                self._watch_all()  # It may close over the copy.
            self.end_shortcuts()

    def revision(self) -> Revision:
        """Looks for what has happened since the last time."""
        if not self._watch.holds():
            with self.lock:
                self.known_revision = self.known_revision._replace(
                    changes=self.known_revision.changes + 1
                )
                self.renew()
                self.end_shortcuts()
        if weights := self._weights:
            self._make_live(weights.at(weights.marks.take_changed()))
        return self.known_revision

    def renew(self) -> None:
        """Takes all attributes for unchanged."""
        watch = Watch()
        if self._live:
            held = set(map(id, tensors_in(self._source)))
            self._live = {key: tensor for key, tensor in self._live.items() if key in held}
        for value in self._values.values():
            self._follow(value, watch)
        if old := self._weights:
            watch.add_contents(self._source)
            self._weights = _Weights(self._source)
            # Someone else may hold one that a method has assigned.
            known = set(map(id, old.tensors))
            self._make_live([t for t in self._weights.tensors if id(t) not in known])
            self._make_live(old.at(old.marks.take_changed()))
        self._watch = watch

    def excuse_changes(self) -> None:
        """After a call: what that has changed is the model's state, which is not compiled in."""
        self._watch.drop_changed()

    def end_shortcuts(self) -> None:
        self.veto[id(self)] = None
        self.veto = {}

    @contextlib.contextmanager
    def lent(self) -> Iterator[Callable[[], None]]:
        """While a method runs on the copy. It gives a function that notes the writes so far."""
        self.revision()
        weights = self._watch_all()
        log = _native.WriteLog(weights.tensors)

        def note_writes() -> None:
            self._make_live(weights.at(log.take() + weights.marks.take_changed()))

        try:
            yield note_writes
        finally:
            log.close()
            note_writes()

    def add_result(self, result: object) -> None:
        """What a method returns may be parts of the copy, or lead to them."""
        if isinstance(result, Iterator):
            return self.add("", self._source)
        reached = storages_of(t for part in tree_leaves(result) for t in tensors_in(part))
        if not reached.isdisjoint((weights := self._watch_all()).storages):
            self._make_live([t for t in weights.tensors if storages_of([t]) & reached])

    def _watch_all(self) -> "_Weights":
        if self._weights is None:
            with self.lock:
                self._watch.add_contents(self._source)
                self._weights = self._weights or _Weights(self._source)
                self.end_shortcuts()
        return self._weights

    def _follow(self, value: object, watch: Watch) -> None:
        watch.add_contents(value)
        watch.add_tensors(tensors := list(tensors_in(value)))
        self._make_live(tensors)

    def _make_live(self, tensors: list[Tensor]) -> None:
        if tensors and (new := {id(t): t for t in tensors if id(t) not in self._live}):
            with self.lock:
                self._live = self._live | new
                self.known_revision = self.known_revision._replace(
                    growths=self.known_revision.growths + 1
                )
                self.end_shortcuts()


class _Weights:
    """The tensors that the copy held at one time."""

    def __init__(self, source: object) -> None:
        self.tensors = list(tensors_in(source))
        self.storages: set[StorageWeakRef] = storages_of(self.tensors)
        self.marks = _native.Marks(self.tensors)

    def at(self, places: Iterable[int]) -> list[Tensor]:
        return [self.tensors[place] for place in places]
