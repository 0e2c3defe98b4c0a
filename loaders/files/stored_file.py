"""Single files of a checkpoint: reading JSON, and noticing when a file has been replaced."""

import json
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from loaders.errors import CheckpointError

Stamp = tuple[int, int, int]  # a file's inode, size and time of last change


def parse_json(data: bytes, path: Path | str) -> Any:
    """Parse the bytes that were read from `path`, which an error names."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None


def parse_object(data: bytes, path: Path) -> dict[str, Any]:
    value = parse_json(data, path)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    return parse_object(path.read_bytes(), path)


def inside(name: Any, listed_in: Path | str) -> str:
    """Check that a file name which the file `listed_in` gives stays inside its folder, and normalise it.

    Links stay unresolved, since the Hub's cache is made of them.
    """
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise CheckpointError(f"{listed_in} names {name!r}, which is not a file inside its folder")
    return "/".join(PurePosixPath(name).parts)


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
