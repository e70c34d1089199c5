"""Progress bars."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Progress:
    is_shown: bool

    def __call__(self, items: Iterable[Any] | None, title: str, unit: str) -> Any:
        from tqdm.auto import tqdm  # It would slow every import of the package.

        return tqdm(items, title, unit=unit, disable=not self.is_shown)
