"""Ways to see which Python code a model runs, and what that code reads."""

import contextlib
import dis
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any

_LIBRARIES = ("<", *(os.path.dirname(path) + os.sep for path in (os.__file__, __file__)))
_PLATFORM = sys.stdlib_module_names | {"", "numpy", "torch", __package__}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@contextlib.contextmanager
def profiling(on_event: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Makes it the thread's profile function, and then puts a running profiler back."""
    profiler: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if hasattr(profiler, "enable"):
            profiler.enable()


@functools.lru_cache(maxsize=1024)
def is_users(path: str | None) -> bool:
    """Whether this source file is no part of Python, of this package or of an installed one."""
    return path is not None and not (path.startswith(_LIBRARIES) or "-packages" + os.sep in path)


def is_users_code(code: CodeType, names: Mapping[str, Any]) -> bool:
    """Code with no file was typed at a prompt, or else generated, as a dataclass's is."""
    return is_users(code.co_filename) or names.get("__name__") == "__main__"


def is_model_code(names: Mapping[str, Any]) -> bool:
    """Whether these globals belong to no part of Python, PyTorch, NumPy or this package."""
    package = str(names.get("__name__", "")).partition(".")[0]
    if package.startswith("namedtuple_"):  # Python writes their constructors.
        return False
    return package not in _PLATFORM or is_users(names.get("__file__"))


def globals_of(space: type | ModuleType) -> dict[str, Any]:
    module = sys.modules.get(space.__module__) if isinstance(space, type) else space
    return vars(module) if module else {"__name__": space.__module__}


def is_models(space: type | ModuleType) -> bool:
    return is_model_code(globals_of(space))


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def outer_reads(code: CodeType) -> Iterator[tuple[str, bool, list[str]]]:
    """Each variable that the code or its inner functions read from outside their own frames.

    With it come whether it is a global, and the attributes that are taken of it in turn.
    """
    instructions = _instructions(code)
    for place, each in enumerate(instructions):
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            following = itertools.islice(instructions, place + 1, None)
            chain = itertools.takewhile(lambda step: step.opname in _ATTRIBUTES, following)
            yield each.argval, each.opname == "LOAD_GLOBAL", [step.argval for step in chain]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from outer_reads(constant)


def assigns_outside(code: CodeType) -> bool:
    """Whether it assigns to a `global`, a `nonlocal`, or an attribute of anything but `ctx`."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return (
        not {"setattr", "vars", "globals", "__dict__"}.isdisjoint(code.co_names)
        or any(map(assigns_outside, inner))
        or any(
            each.opname == "STORE_GLOBAL"
            or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
            or (each.opname == "STORE_ATTR" and _loaded(before)[-1] != "ctx")
            for before, each in itertools.pairwise(_instructions(code))
        )
    )


def _loaded(instruction: dis.Instruction) -> tuple[Any, ...]:
    """Later Pythons load two variables at once."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)


@functools.lru_cache(maxsize=4096)
def compared_names(code: CodeType) -> frozenset[tuple[str, bool]]:
    """The outer variables and attributes in the operands of comparisons, and whether by `is`."""
    found: set[tuple[str, bool]] = set()
    names: list[str] = []
    for each in _instructions(code):
        if each.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            found.update((name, each.opname == "IS_OP") for name in names)
        if each.opname in _ATTRIBUTES:
            names[-1:] = [each.argval]
        elif each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.append(each.argval)
        elif each.opname.startswith("LOAD_FAST"):
            names.append("")
        elif not each.opname.startswith("BUILD_"):
            names.clear()
    return frozenset(found)


def names_in(code: CodeType) -> set[str]:
    """The attributes and globals that the code or its inner functions name, in strings too."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    strings = (each for each in code.co_consts if isinstance(each, str))
    return set(code.co_names).union(strings, *inner)


def attributes_taken(code: CodeType, owner: str) -> set[str]:
    """The `b` of each `a.b` in the code where `a` is, or ends in, the name `owner`."""
    if owner not in code.co_names:
        return set()
    pairs = itertools.pairwise(_instructions(code))
    return {b.argval for a, b in pairs if a.argval == owner and b.opname in _ATTRIBUTES}


def names_in_arguments(frame: FrameType, function: str) -> set[str]:
    """The variables and attributes in the arguments of the call that the frame is making."""
    names: set[str] = set()
    for each in _instructions(frame.f_code):
        if each.offset >= frame.f_lasti:
            break
        if each.argval == function:
            names.clear()
        elif each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST":
            names.update(_loaded(each))
    return names
