"""A checkpoint's files by name: in a folder that others may be writing to, or held in memory."""

import codecs
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.files.json_files import parse_object
from loaders.files.stored_file import Stamp, StoredFile, require_unchanged, stamp_of


class Files(ABC):
    """Files that are read by name. A name is relative to `path`, with slashes between its parts."""

    path: Path

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    def object(self, name: str) -> dict[str, Any]:
        """The JSON object in a file, which is empty if there is no such file."""
        if not self.has(name):
            return {}
        return parse_object(self.read(name), self.path / name)

    def fields(self, name: str) -> Fields:
        return Fields(self.object(name), str(self.path / name))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that match a glob pattern, sorted. As in a folder's glob, `*` does not cross a slash."""
    return sorted(name for name in names if PurePosixPath(f"/{name}").match(f"/{pattern}"))


class InMemoryFiles(Files):
    """Copies in memory of files from `path`, which serves only to name them in messages."""

    def __init__(self, path: Path, contents: Mapping[str, bytes]) -> None:
        self.path = path
        self.contents = contents

    def has(self, name: str) -> bool:
        return name in self.contents

    def glob(self, pattern: str) -> list[str]:
        return matching(self.contents, pattern)

    def read(self, name: str) -> bytes:
        return self.contents[name]

    def write(self, folder: Path) -> None:
        for name, data in self.contents.items():
            file = folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            # An editor's byte order mark would end up in prompts, or stop transformers from reading the file.
            is_text = name.endswith((".json", ".jinja", ".txt"))
            file.write_bytes(data.removeprefix(codecs.BOM_UTF8) if is_text else data)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A temporary folder with these files, for a library that reads only folders."""
        with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
            self.write(Path(folder))
            yield Path(folder)


class FileSnapshot:
    """The state of each path that one load has looked at, as it was on the first look."""

    def __init__(self) -> None:
        self.stamps: dict[Path, Stamp | None] = {}  # None for a file that was absent
        self.weight_files: list[StoredFile] = []

    def stamp(self, path: Path) -> Stamp | None:
        if path not in self.stamps:
            self.stamps[path] = stamp_of(path)
        return self.stamps[path]

    def check(self) -> None:
        """Raise if any path has changed. If none has, all that was read lay in the folders at one moment."""
        for path, stamp in self.stamps.items():
            require_unchanged(path, stamp, stamp_of(path))


class Folder(Files):
    """A folder on disk, which another process may be saving to.

    Each file is seen as it was on the first look. Reading one that has changed since then raises an error.
    """

    def __init__(self, path: Path, snapshot: FileSnapshot | None = None) -> None:
        self.path = path
        self.snapshot = snapshot or FileSnapshot()

    def sub(self, name: str) -> "Folder":
        """The subfolder `name`, or this folder if the name is empty."""
        return Folder(self.path / name, self.snapshot) if name else self

    def place(self, name: str) -> Path:
        """Where the file `name` lies on disk."""
        return self.path / name

    def has(self, name: str) -> bool:
        return self.snapshot.stamp(self.place(name)) is not None

    def glob(self, pattern: str) -> list[str]:
        names = (path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))
        return sorted(filter(self.has, names))

    def fetch(self, names: Iterable[str]) -> None:
        """Download files, all at once. A local folder has nothing to do."""

    def obtainable(self, names: Iterable[str]) -> list[str]:
        """Fetch files that a model can run without. Returns those that are on this machine afterwards."""
        return list(names)

    def read(self, name: str) -> bytes:
        with self._file(name).reading() as path:
            return path.read_bytes()

    def weight_file(self, name: str) -> StoredFile:
        """A file that is read later and in parts, which the snapshot therefore lists."""
        file = self._file(name)
        self.snapshot.weight_files.append(file)
        return file

    def _file(self, name: str) -> StoredFile:
        self.fetch([name])
        place = self.place(name)
        stamp = self.snapshot.stamp(place)
        if stamp is None:
            raise CheckpointError(f"{self.path} has no {name}")
        return StoredFile(place, stamp)
