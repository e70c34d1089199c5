"""The process-wide settings, as one immutable value."""

import contextlib
import dataclasses
import difflib
import enum
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch_glow import _native
from torch_glow._locks import new_lock


class Backend(enum.StrEnum):
    """Where groups run. `Auto` sends CPU tensors to `CPU`, and CUDA tensors to `CUDA`."""

    Auto = "Auto"
    Interpreter = "Interpreter"
    CPU = "CPU"
    CUDA = "CUDA"


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every setting, as `get_settings` returns them. docs/api.md describes each."""

    fusion: bool
    backend: str
    num_devices: int
    blocklist: tuple[str, ...]
    convert_to_fp16: bool
    convert_fused_to_fp16: bool
    clip_fp16: bool
    strict: bool
    min_fusion_group_size: int
    max_fusion_merge_size: int
    fusion_start_index: int
    fusion_end_index: int
    print_jit_node_indices: bool
    jit_vs_glow_compare: bool
    accept_all_layout: bool
    available_devices: tuple[int, ...] = ()
    saturate_host: bool = False
    glow_tracing: bool = False
    dump_glow_dag: bool = False

    @property
    def fp16(self) -> bool:
        return all(getattr(self, name) for name in FP16_SWITCHES)


FP16_SWITCHES = ("convert_to_fp16", "convert_fused_to_fp16", "clip_fp16")
_TYPES = {field.name: field.type for field in dataclasses.fields(Settings)}
_LEAST = {"num_devices": 1, "fusion_start_index": -1, "fusion_end_index": -1}
_lock = new_lock()


def checked_backend(name: object) -> str:
    usable = ["Auto", *_native.built_backends()]
    choices = f"The backends built are {', '.join(usable)}."
    if not isinstance(name, str):
        raise TypeError(f"A backend is a name or a torch_glow.Backend, not {name!r}. {choices}")
    if name not in Backend.__members__:
        raise ValueError(f"There is no backend {name!r}. {choices}")
    if name not in usable:
        raise ValueError(f"The {Backend(name).value} backend is not built. {choices}")
    if obstacle := _native.backend_obstacle(name):
        raise ValueError(f"The {Backend(name).value} backend cannot run here: {obstacle}.")
    return Backend(name).value


def checked_operators(names: object) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"Expected a list of operator names such as ['aten::add'], not {names!r}")
    listed = tuple(names)
    known = _native.operator_names() if listed else []
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"An operator's name is a string such as 'aten::add', not {name!r}")
        if name not in known:
            qualified = name if "::" in name else f"aten::{name}"
            [nearest] = difflib.get_close_matches(qualified, known, n=1, cutoff=0)
            raise ValueError(f"No operator is named {name!r}. Did you mean {nearest!r}?")
    return tuple(dict.fromkeys(listed))


def checked_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= operator.index(value) < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, not {value}")
    return operator.index(value)


def _checked(name: str, value: object) -> object:
    if name == "backend":
        return checked_backend(value)
    if name == "blocklist":
        return checked_operators(value)
    if name == "available_devices":
        return tuple(value)  # type: ignore[arg-type]
    if name != "fp16" and name not in _TYPES:
        raise TypeError(
            f"There is no setting {name!r}. The settings are fp16, {', '.join(_TYPES)}."
        )
    if _TYPES.get(name) is int:
        return checked_count(name, value, _LEAST.get(name, 0))
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def changed(base: Settings, **changes: object) -> Settings:
    """A copy with the changes, each of them checked. None changes nothing."""
    values: dict[str, Any] = {
        name: _checked(name, value)
        for name, value in changes.items()
        if value is not None or (name != "fp16" and name not in _TYPES)
    }
    if "fp16" in values:
        values = dict.fromkeys(FP16_SWITCHES, values.pop("fp16")) | values
    return dataclasses.replace(base, **values)


def get_settings() -> Settings:
    """The current settings, which `set_settings` puts back."""
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in _native.get_settings().items()
    }
    return Settings(**values)


def set_settings(value: Settings) -> None:
    """Replaces all the settings."""
    if not isinstance(value, Settings):
        raise TypeError(f"set_settings takes what get_settings returns, not {value!r}")
    update(**dataclasses.asdict(value))


def update(**changes: object) -> None:
    """Changes some of the current settings, or none if a value is bad."""
    for name, value in changes.items():
        if value is None:
            _checked(name, value)
    with _lock:
        _native.set_settings(changed(get_settings(), **changes))


def settings(**changes: object) -> "contextlib._GeneratorContextManager[Settings]":
    """Changes settings for a `with` block, after which all of them are as they were.

    The names are the fields of `Settings`, and `fp16` for the three fp16 switches together.
    """
    if isinstance(blocklist := changes.get("blocklist"), Iterator):
        changes["blocklist"] = list(blocklist)
    changed(get_settings(), **changes)
    return _changed_for_block(changes)


@contextlib.contextmanager
def _changed_for_block(changes: dict[str, object]) -> Iterator[Settings]:
    with _lock:
        saved = get_settings()
        inside = changed(saved, **changes)
        _native.set_settings(inside)
    try:
        yield inside
    finally:
        with _lock:
            _native.set_settings(saved)
