"""Which devices there are, and which may be used."""

import dataclasses
from collections.abc import Iterable

import torch

from torch_glow import _native
from torch_glow._settings import get_settings, update

DeviceLike = int | str | torch.device


@dataclasses.dataclass(frozen=True)
class Device:
    """Memory is in bytes. The CPU's devices all show the memory that they share."""

    type: str
    index: int
    model: str
    free_memory: int
    total_memory: int

    @property
    def name(self) -> str:
        return f"{self.type}:{self.index}"

    def __str__(self) -> str:
        free, total = self.free_memory / 2**30, self.total_memory / 2**30
        return f"{self.name} ({self.model}, {free:.1f} of {total:.1f} GiB free)"


def devices() -> list[Device]:
    """The CPU's devices, which `num_devices` counts, and then each visible GPU."""
    return [Device(*fields) for fields in _native.list_devices()]


def set_available_devices(chosen: DeviceLike | Device | Iterable[DeviceLike | Device]) -> None:
    """Takes an index, -1 for the last, "cuda:1", a torch.device, "all", or a list of these."""
    update(available_devices=chosen)


def get_available_devices() -> list[int]:
    """The indices of the devices that were chosen, or an empty list if no limit was set."""
    names = get_settings().available_devices
    return _native.available_indices() if names else []


def clear_available_devices() -> None:
    update(available_devices=())
