"""Checking the file names that a checkpoint's own files list."""

from pathlib import Path, PurePosixPath
from typing import Any

from loaders.errors import CheckpointError


def inside(name: Any, listed_in: Path | str) -> str:
    """Check that a file name which the file `listed_in` gives stays inside its folder, and normalise it.

    Links stay unresolved, since the Hub's cache is made of them.
    """
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise CheckpointError(f"{listed_in} names {name!r}, which is not a file inside its folder")
    return "/".join(PurePosixPath(name).parts)
