"""Finds the Python variables that a call depends on, apart from its arguments."""

import contextlib
import gc
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from torch_glow._errors import CaptureError
from torch_glow._frames import (
    globals_of,
    is_model_code,
    is_models,
    is_users,
    is_users_code,
    names_in,
    outer_reads,
    profiling,
)
from torch_glow._held import tensors_in
from torch_glow._identity import refuse_tests_of_identity
from torch_glow._watch import Slot, Watch


class Variables:
    """The globals, closure variables and class attributes that a model reads. No copy has them."""

    def __init__(self, model: nn.Module) -> None:
        self.watch = Watch()
        self.tensors: list[Tensor] = []  # Those that the variables hold.
        self._own = {id(module) for module in model.modules()}
        self._functions: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._finished: types.FrameType | None = None
        self.names: set[str] = set()  # All that the code which ran names.
        self.namespaces: set[int] = set()
        self._users: set[tuple[int, str]] = set()  # The slots that the user's own code reads.
        self._slots: dict[tuple[int, str], Slot] = {}
        self._model = model

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with profiling(self._on_event):
            yield
        self._finished = None
        self.names = set().union(*(names_in(function.__code__) for function in self._functions))
        self._add_namespaces(self._model)
        for module in list(self._modules.values()):
            self.add(module)
        # The user's go first, so that what both read has the stricter guard.
        for function in sorted(self._functions, key=_is_installed):
            self._add_reads_of(function, _is_installed(function))

    def _add_reads_of(self, function: types.FunctionType, is_installed: bool) -> None:
        """An installed package's closures count as code, and its registries may grow."""
        for slot, attributes in outer_slots(function):
            if not (is_installed and isinstance(slot.holder, types.CellType)):
                self._follow(slot, attributes, is_installed)

    def add(self, value: object, may_grow: bool = False) -> None:
        if id(value) not in self._own:
            self.watch.add_contents(value, may_grow)
            self.tensors += tensors_in(value)
            self._add_namespaces(value)

    def _add_namespaces(self, value: object) -> None:
        """Those of the value, and of what it holds as attributes."""
        for owner in value.modules() if isinstance(value, nn.Module) else [value]:
            is_namespace = isinstance(owner, type | types.ModuleType)
            for item in (owner, *({} if is_namespace else getattr(owner, "__dict__", {})).values()):
                self._add_namespace(
                    item if isinstance(item, type | types.ModuleType) else type(item)
                )

    def _add_namespace(self, space: type | types.ModuleType) -> None:
        """Which object an attribute is taken of is not known, so any use of its name counts."""
        if id(space) in self.namespaces:
            return
        self.namespaces.add(id(space))
        holders = list(filter(is_models, space.__mro__ if isinstance(space, type) else [space]))
        for name in {name for holder in holders for name in self.names.intersection(vars(holder))}:
            # A subclass may come to hide its base's value.
            slots = [_slot_of(holder, name) for holder in holders]
            value = next(vars(holder)[name] for holder in holders if name in vars(holder))
            is_code = hasattr(type(value), "__get__") or isinstance(value, types.ModuleType)
            if not (is_code or name.startswith("__") or _is_definition(value, name)):
                is_installed = not is_users(globals_of(space).get("__file__", ""))
                for slot in slots:
                    self._add_slot(slot, is_installed)
                self.add(value, may_grow=is_installed)

    def _add_slot(self, slot: Slot, is_installed: bool) -> None:
        self.watch.add_slot(slot)
        self._slots[slot.key()] = slot
        if not is_installed:
            self._users.add(slot.key())

    def check_identities(self, arguments: object) -> None:
        codes = (function.__code__ for function in self._functions)
        refuse_tests_of_identity(codes, self._slots.values(), self._model, arguments)

    def drop_changed(self) -> list[Slot]:
        """Gives the user's. What an installed package counts is its own business."""
        return [slot for slot in self.watch.drop_changed() if slot.key() in self._users]

    def _on_event(self, frame: types.FrameType, event: str, _result: Any) -> None:
        # A frame gives its function away only to the garbage collector, once it has returned.
        if (finished := self._finished) is not None:
            self._finished = None
            for item in gc.get_referents(finished):
                if type(item) is types.FunctionType and item.__code__ is finished.f_code:
                    self._functions.add(item)
        if event == "call" and frame.f_code.co_name == "forward":
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and id(module) not in self._own:
                self._modules[id(module)] = module
        elif event == "return" and is_model_code(frame.f_globals):
            self._finished = frame

    def _follow(self, slot: Slot, attributes: list[str], is_installed: bool) -> None:
        value = slot.get()
        if isinstance(value, types.ModuleType):
            if not is_models(value):
                return
        elif id(value) in self._own:
            return
        elif not _is_definition(value, slot.name):
            self._add_slot(slot, is_installed)
        if attributes and attributes[0] in getattr(value, "__dict__", {}):
            self._follow(_slot_of(value, attributes[0]), attributes[1:], is_installed)
        else:
            self.add(value, is_installed)


def outer_slots(function: types.FunctionType) -> Iterator[tuple[Slot, list[str]]]:
    """The variables that it reads, each with the attributes that it takes in turn."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, is_global, attributes in outer_reads(function.__code__):
        if is_global and name in function.__globals__:
            yield Slot(function.__globals__, name), attributes
        elif not is_global and name in cells:
            yield Slot(cells[name], name), attributes


def _slot_of(owner: object, name: str) -> Slot:
    return Slot(owner if isinstance(owner, type) else vars(owner), name)


def _is_installed(function: types.FunctionType) -> bool:
    return not is_users_code(function.__code__, function.__globals__)


def _is_definition(value: object, name: str) -> bool:
    """Whether a `def`, a `class` or an `import` gave it this name. Those count as code."""
    kinds = type, types.FunctionType, types.BuiltinFunctionType, staticmethod, classmethod
    return isinstance(value, kinds) and name in (getattr(value, "__name__", None), "__class__")


def integers_of(model: nn.Module) -> Watch:
    watch = Watch()
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is int:
                watch.add_slot(Slot(vars(module), name))
    return watch


class _Counter(int):
    """It may be counted up or down, and nothing may be decided by it."""

    def __add__(self, step: Any) -> Any:
        return _Counter(int(self) + step) if isinstance(step, int) else int(self) + step

    def __sub__(self, step: Any) -> Any:
        return self + -step

    def _refuse(self, *_others: object) -> NoReturn:
        raise CaptureError("it keeps state in Python: it counts its calls, and tests the count")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = __hash__ = _refuse
    __mod__ = __floordiv__ = __and__ = __truediv__ = _refuse


@contextlib.contextmanager
def refusing_tests_of(counters: Iterable[Slot]) -> Iterator[None]:
    """A count may matter only after more calls than a capture makes."""
    for slot in (slots := list(counters)):
        slot.set(_Counter(slot.get()))
    try:
        yield
    finally:
        for slot in slots:
            if type(slot.get()) is _Counter:
                slot.set(int(slot.get()))
