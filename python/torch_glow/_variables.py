"""Finds the Python variables that a call depends on, apart from its arguments."""

import contextlib
import gc
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from torch_glow._errors import CaptureError
from torch_glow._frames import is_users, outer_reads, profiling, runs_users_code
from torch_glow._snapshot import tensors_in
from torch_glow._watch import Slot, Watch


class Variables:
    """The globals and closure variables that the user's code reads, which no copy can freeze."""

    def __init__(self, model: nn.Module) -> None:
        self.watch = Watch()
        self.tensors: list[Tensor] = []  # Those that the variables hold.
        self._own = {id(module) for module in model.modules()}
        self._functions: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._finished: types.FrameType | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with profiling(self._on_event):
            yield
        self._finished = None
        for module in list(self._modules.values()):
            self.add(module)
        for function in self._functions:
            cells = dict(
                zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
            for name, is_global, attributes in outer_reads(function.__code__):
                if is_global and name in function.__globals__:
                    self._follow(Slot(function.__globals__, name), attributes)
                elif not is_global and name in cells:
                    self._follow(Slot(cells[name], name), attributes)

    def add(self, value: object) -> None:
        if id(value) not in self._own:
            self.watch.add_contents(value)
            self.tensors += tensors_in(value)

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
        elif event == "return" and runs_users_code(frame):
            self._finished = frame

    def _follow(self, slot: Slot, attributes: list[str]) -> None:
        value = slot.get()
        if isinstance(value, types.ModuleType):
            if not is_users(vars(value).get("__file__")):
                return
        elif id(value) in self._own:
            return
        elif not _is_definition(value, slot.name):
            self.watch.add_slot(slot)
        table = getattr(value, "__dict__", {})
        if attributes and attributes[0] in table:
            self._follow(Slot(table, attributes[0]), attributes[1:])
        else:
            self.add(value)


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
