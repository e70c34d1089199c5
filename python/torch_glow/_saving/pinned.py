"""How the settings of a lowered module are pickled."""

from typing import Any

from torch_glow import _native
from torch_glow._settings import Settings, from_native


class Pinned:
    """Is unpickled as checked settings, with the loading process's switches and devices."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return load_settings, (_native.saved_settings(self._settings),)


def load_settings(saved: dict[str, Any]) -> Settings:
    return from_native(_native.loaded_settings(saved))
