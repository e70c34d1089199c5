"""What a pickle of a lowered module or of settings needs in order to outlive this version."""

import pickle
from typing import Any

from torch_glow import _native
from torch_glow._settings import Settings, from_native

_FORMAT = 1


class Format:
    """The first thing in a pickle, so that it is read before anything that may have changed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return check_format, (_FORMAT,)


def check_format(number: int) -> None:
    if number > _FORMAT:
        raise pickle.UnpicklingError(
            f"This was pickled in format {number}, and this torch_glow reads formats up to "
            f"{_FORMAT}. Upgrade torch_glow."
        )


class Pinned:
    """Is unpickled as checked settings, with the loading process's switches and devices."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return load_settings, (_native.saved_settings(self._settings),)


def load_settings(saved: dict[str, Any]) -> Settings:
    return from_native(_native.loaded_settings(saved))
