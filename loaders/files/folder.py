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
from loaders.files.stored_file import Stamp, StoredFile, parse_object, require_unchanged, stamp_of


class Files(ABC):
    path: Path

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    def object(self, name: str) -> dict[str, Any]:
        """The JSON object in a file, which is empty if there is no such file."""
        return parse_object(self.read(name), self.path / name) if self.has(name) else {}

    def fields(self, name: str) -> Fields:
        return Fields(self.object(name), str(self.path / name))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """As with a folder's glob, `*` does not cross a slash."""
    return sorted(name for name in names if PurePosixPath(f"/{name}").match(f"/{pattern}"))


class HeldFiles(Files):
    """Copies in memory of files from `path`, which now serves only for messages."""

    def __init__(self, path: Path, contents: Mapping[str, bytes]) -> None:
        self.path, self.contents = path, contents

    def has(self, name: str) -> bool:
        return name in self.contents

    def glob(self, pattern: str) -> list[str]:
        return matching(self.contents, pattern)

    def read(self, name: str) -> bytes:
        return self.contents[name]

    def write(self, folder: Path) -> None:
        for name, data in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            # An editor's byte order mark would end up in prompts, or stop transformers from reading the file.
            is_text = name.endswith((".json", ".jinja", ".txt"))
            (folder / name).write_bytes(data.removeprefix(codecs.BOM_UTF8) if is_text else data)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A passing copy, for a library that reads only folders."""
        with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
            self.write(Path(folder))
            yield Path(folder)


class FileSnapshot:
    """Each path that one load has looked at, as it first was."""

    def __init__(self) -> None:
        self.stamps: dict[Path, Stamp | None] = {}
        self.weight_files: list[StoredFile] = []

    def stamp(self, path: Path) -> Stamp | None:
        if path not in self.stamps:
            self.stamps[path] = stamp_of(path)
        return self.stamps[path]

    def check(self) -> None:
        """If this passes, all that was read lay in the folders at one moment."""
        for path, stamp in self.stamps.items():
            require_unchanged(path, stamp, stamp_of(path))


class Folder(Files):
    """Answers each question as it did the first time, or else raises."""

    def __init__(self, path: Path, snapshot: FileSnapshot | None = None) -> None:
        self.path, self.snapshot = path, snapshot or FileSnapshot()

    def sub(self, name: str) -> "Folder":
        return Folder(self.path / name, self.snapshot) if name else self

    def place(self, name: str) -> Path:
        return self.path / name

    def has(self, name: str) -> bool:
        return self.snapshot.stamp(self.place(name)) is not None

    def glob(self, pattern: str) -> list[str]:
        names = (path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))
        return sorted(filter(self.has, names))

    def fetch(self, names: Iterable[str]) -> None:
        """Bring files to this machine, all at once."""

    def obtainable(self, names: Iterable[str]) -> list[str]:
        """Fetch files that a model can run without. Returns those that are here now."""
        return list(names)

    def read(self, name: str) -> bytes:
        with self._file(name).reading() as path:
            return path.read_bytes()

    def weight_file(self, name: str) -> StoredFile:
        self.snapshot.weight_files.append(file := self._file(name))
        return file

    def _file(self, name: str) -> StoredFile:
        self.fetch([name])
        if (stamp := self.snapshot.stamp(place := self.place(name))) is None:
            raise CheckpointError(f"{self.path} has no {name}")
        return StoredFile(place, stamp)
