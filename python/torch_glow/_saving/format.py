"""The format number of pickles. That of TorchScript files is in fusion/saved/archive.h."""

import pickle
from typing import Any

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
