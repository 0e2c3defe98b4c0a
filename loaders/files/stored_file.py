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

Stamp = tuple[int, int, int]


def parse_json(data: bytes, path: Path) -> Any:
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
    """The name of a file that another one lists. Links stay unresolved: the Hub's cache is made of them."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise CheckpointError(f"{listed_in} names {name!r}, which is not a file inside its folder")
    return "/".join(PurePosixPath(name).parts)


def stamp_of(path: Path | int) -> Stamp | None:
    """What changes when a file is written to or replaced. None if there is no such file."""
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None


def require_unchanged(path: Path, before: Stamp | None, now: Stamp | None) -> None:
    if now != before:
        raise CheckpointError(f"{path} has changed since the checkpoint was opened") from None


class StoredFile:
    """One version of a file. Any process may read it many times, and never gets another version."""

    def __init__(self, path: Path, stamp: Stamp) -> None:
        self.path, self.stamp = path, stamp
        self._descriptor: int | None = None

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Gives the path to open. A change of the file takes the place of any error that it caused."""
        held = self._descriptor
        try:
            yield self.path if held is None else Path(f"/dev/fd/{held}")
        finally:
            require_unchanged(self.path, self.stamp, stamp_of(self.path if held is None else held))

    def hold(self) -> None:
        """Keep the file open, so that this process can read it after it is deleted or replaced."""
        self._descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        require_unchanged(self.path, self.stamp, stamp_of(self._descriptor))


def download(repository: str, revision: str | None = None, patterns: list[str] | None = None) -> Path:
    """The cache's folder for a Hub repository, with the files that match `patterns`, or else with all."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class PatientBar(tqdm):
        """Shows nothing for files that come at once."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    return Path(
        snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=PatientBar)
    )
