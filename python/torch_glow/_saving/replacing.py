"""Writes a file so that a failure leaves the one that was there."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives the path to write, which takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    can_be_replaced = not os.path.exists(path) or (target.is_file() and os.access(target, os.W_OK))
    # Such as a pipe, or a path for which the writer has the right error.
    if not can_be_replaced or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        yield os.fspath(path)
        return
    # A folder, since the file's name goes into the archive.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield str(draft)
        if target.exists():
            shutil.copymode(target, draft)
        try:
            draft.replace(target)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(draft, target)  # It is mounted by itself, as into a container.
