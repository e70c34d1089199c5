"""The process-wide settings, as one immutable value."""

import contextlib
import dataclasses
import enum
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torch_glow import _native
from torch_glow._locks import new_lock
from torch_glow._saving.format import Format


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
    available_devices: tuple[str, ...] = ()
    saturate_host: bool = False
    glow_tracing: bool = False
    dump_glow_dag: bool = False

    @property
    def fp16(self) -> bool:
        return all(getattr(self, name) for name in FP16_SWITCHES)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (Format(), dataclasses.asdict(self))


def _load(_format: None, fields: dict[str, Any]) -> Settings:
    """A later version may have dropped a setting. One that it adds has a default."""
    return Settings(**{name: value for name, value in fields.items() if name in _TYPES})


FP16_SWITCHES = ("convert_to_fp16", "convert_fused_to_fp16", "clip_fp16")
_TYPES = {field.name: field.type for field in dataclasses.fields(Settings)}
_lock = new_lock()


def _encodable(name: str) -> str:
    """A command line's stray bytes arrive as lone surrogates, which C++ cannot be given."""
    return name.encode(errors="backslashreplace").decode()


def _backend_name(name: object) -> str:
    if not isinstance(name, str):
        choices = ", ".join(["Auto", *_native.built_backends()])
        raise TypeError(
            f"A backend is a name or a torch_glow.Backend, not {name!r}. "
            f"The backends built are {choices}."
        )
    return _encodable(name)


def _operator_names(names: object) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"Expected a list of operator names such as ['aten::add'], not {names!r}")
    listed = tuple(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"An operator's name is a string such as 'aten::add', not {name!r}")
    return tuple(map(_encodable, listed))


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if operator.index(value).bit_length() > 63:
        raise ValueError(f"{name} is out of range: {value}")
    return operator.index(value)


def _device_name(device: Any) -> str:
    if isinstance(device, str | torch.device):
        return _encodable(str(device))
    if hasattr(device, "free_memory"):
        return str(device.name)
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise TypeError(
            f"A device is an index, a name such as 'cuda:1' or a torch.device, not {device!r}"
        )
    return str(operator.index(device))


def checked_backend(name: object) -> str:
    _native.check_backend(chosen := _backend_name(name))
    return chosen


def checked_operators(names: object) -> tuple[str, ...]:
    _native.check_operators(listed := _operator_names(names))
    return listed


def checked_count(name: str, value: object, least: int) -> int:
    _native.check_count(name, count := _integer(name, value), least)
    return count


def _typed(name: str, value: object) -> object:
    """Checks a setting's name and its value's type. The native library judges the value."""
    if name == "backend":
        return _backend_name(value)
    if name == "blocklist":
        return _operator_names(value)
    if name == "available_devices":
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        return tuple(map(_device_name, value if is_list else [value]))  # type: ignore[call-overload]
    if name != "fp16" and name not in _TYPES:
        raise TypeError(
            f"There is no setting {name!r}. The settings are fp16, {', '.join(_TYPES)}."
        )
    if _TYPES.get(name) is int:
        return _integer(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def from_native(fields: dict[str, Any]) -> Settings:
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return Settings(**values)


def changed(base: Settings, **changes: object) -> Settings:
    """A copy with the changes, each of them checked. None changes nothing."""
    values: dict[str, Any] = {
        name: _typed(name, value)
        for name, value in changes.items()
        if value is not None or (name != "fp16" and name not in _TYPES)
    }
    if "fp16" in values:
        values = dict.fromkeys(FP16_SWITCHES, values.pop("fp16")) | values
    return from_native(_native.checked_settings(dataclasses.replace(base, **values), base))


def get_settings() -> Settings:
    """The current settings, which `set_settings` puts back."""
    return from_native(_native.get_settings())


def set_settings(value: Settings) -> None:
    """Replaces all the settings."""
    if not isinstance(value, Settings):
        raise TypeError(f"set_settings takes what get_settings returns, not {value!r}")
    update(**dataclasses.asdict(value))


def update(**changes: object) -> None:
    """Changes some of the current settings, or none if a value is bad."""
    for name, value in changes.items():
        if value is None:
            _typed(name, value)
    with _lock:
        _native.set_settings(changed(get_settings(), **changes))


def settings(**changes: object) -> "contextlib._GeneratorContextManager[Settings]":
    """Changes settings for a `with` block, after which all of them are as they were.

    The names are the fields of `Settings`, and `fp16` for the three fp16 switches together.
    """
    changes = {name: list(x) if isinstance(x, Iterator) else x for name, x in changes.items()}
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
