"""One version of a file, and noticing when the file has been replaced."""

import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loaders.errors import CheckpointError

Stamp = tuple[int, int, int]  # a file's inode, size and time of last change


def stamp_of(path: Path | int) -> Stamp | None:
    """What changes when a file is written to or replaced, by its path or descriptor. None for no file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def require_unchanged(path: Path, before: Stamp | None, now: Stamp | None) -> None:
    if now != before:
        raise CheckpointError(f"{path} has changed since the checkpoint was opened") from None


class StoredFile:
    """One version of a file. Any process may read it many times, and never gets another version."""

    def __init__(self, path: Path, stamp: Stamp) -> None:
        self.path = path
        self.stamp = stamp
        self._descriptor: int | None = None

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Yield the path to open, and raise afterwards if the file has changed.

        That error replaces any error from the block, which the change has probably caused.
        """
        descriptor = self._descriptor
        try:
            yield self.path if descriptor is None else Path(f"/dev/fd/{descriptor}")
        finally:
            stamp_now = stamp_of(self.path if descriptor is None else descriptor)
            require_unchanged(self.path, self.stamp, stamp_now)

    def hold(self) -> None:
        """Keep the file open, so that this process can read it after it is deleted or replaced."""
        self._descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        require_unchanged(self.path, self.stamp, stamp_of(self._descriptor))
