"""A GGUF file's metadata and its table of tensors.

The `gguf` package's own reader takes many seconds over a vocabulary, and never returns from a damaged count.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loaders.errors import CheckpointError
from loaders.files.stored_file import StoredFile

MAGIC = b"GGUF"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by a value's type
_STRING, _ARRAY = 8, 9
_MOST_AXES = 4


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies. Its `shape` is in torch's order."""

    file: StoredFile
    start: int
    kind: Any  # a `gguf.GGMLQuantizationType`
    shape: tuple[int, ...]
    row_bytes: int

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The bytes of some rows, counted through all axes but the last."""
        with self.file.reading() as path:
            return np.asarray(
                np.memmap(path, np.uint8, "r", self.start, (math.prod(self.shape[:-1]), self.row_bytes))[
                    numbers
                ]
            )

    def values(self, numbers: np.ndarray | None = None) -> np.ndarray:
        """Those rows, or all, in float32."""
        from gguf import dequantize

        numbers = np.arange(math.prod(self.shape[:-1])) if numbers is None else numbers
        try:
            return dequantize(self.rows(numbers), self.kind).reshape(len(numbers), self.shape[-1])
        except NotImplementedError:
            raise CheckpointError(
                f"{self.file.path} has a tensor of {self.kind.name}, which cannot be read"
            ) from None


@dataclass(frozen=True)
class Container:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    @classmethod
    def joined(cls, parts: Sequence["Container"]) -> "Container":
        first, tensors = parts[0], {name: entry for part in parts for name, entry in part.tensors.items()}
        if (count := first.metadata.get("split.count") or 1) != len(parts):
            raise CheckpointError(
                f"{first.path} is one of {count} parts, whose names must end as in -00001-of-{count:0>5}.gguf"
            )
        if (expected := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
            raise CheckpointError(
                f"the parts of {first.path} hold {len(tensors)} tensors, not its {expected}"
            )
        return cls(first.path, first.metadata, tensors)


def read_container(file: StoredFile) -> Container:
    with file.reading() as path, path.open("rb") as opened:
        if opened.read(len(MAGIC)) != MAGIC:
            raise CheckpointError(f"{file.path} is not a GGUF file: it does not begin with GGUF")
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Reader(file, data).container()
            except (ValueError, TypeError, RecursionError) as error:
                raise CheckpointError(f"{file.path} is not a whole GGUF file: {error}") from None


class _Reader:
    def __init__(self, file: StoredFile, data: mmap.mmap) -> None:
        self.file, self.data, self.at = file, data, len(MAGIC)

    def container(self) -> Container:
        if (version := self.numbers("I")[0]) not in (2, 3):
            raise ValueError(f"it has version {version}, but zoo reads the little-endian versions 2 and 3")
        tensors, fields = self.numbers("Q", 2)
        metadata = {self.text(): self.value(*self.numbers("I")) for _ in self.count(fields, 12)}
        table = [
            (self.text(), self.shape(), self.numbers("I")[0], self.numbers("Q")[0])
            for _ in self.count(tensors, 24)
        ]
        if type(alignment := metadata.get("general.alignment", 32)) is not int or alignment < 1:
            raise ValueError(f"its general.alignment is {alignment!r:.40}")
        self.at += -self.at % alignment
        entries = {row[0]: self.entry(*row) for row in table}
        if len(entries) < len(table):
            raise ValueError("it names a tensor twice")
        return Container(self.file.path, metadata, entries)

    def entry(self, name: str, shape: tuple[int, ...], code: int, offset: int) -> Entry:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if code not in GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the unknown type {code}")
        block, size = GGML_QUANT_SIZES[kind := GGMLQuantizationType(code)]
        if shape[-1] % block or 0 in shape:
            raise ValueError(f"{name} has the shape {list(shape)}, which {kind.name} cannot hold")
        if self.at + offset + math.prod(shape) // block * size > len(self.data):
            raise ValueError(f"it ends before {name} does")
        return Entry(self.file, self.at + offset, kind, shape, shape[-1] // block * size)

    def take(self, size: int) -> bytes:
        self.count(size, 1)
        self.at += size
        return self.data[self.at - size : self.at]

    def count(self, items: int, least_bytes: int) -> range:
        if self.at + items * least_bytes > len(self.data):
            raise ValueError(f"it ends within its header, after {self.at} bytes")
        return range(items)

    def numbers(self, form: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{form}"))
        return struct.unpack(f"<{count}{form}", data)

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        if not 0 < (axes := self.numbers("I")[0]) <= _MOST_AXES:
            raise ValueError(f"a tensor has {axes} axes")
        return self.numbers("Q", axes)[::-1]

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind != _ARRAY:
            raise ValueError(f"a field has the unknown type {kind}")
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        return (
            list(self.numbers(_NUMBERS[kind], count))
            if kind in _NUMBERS
            else [self.value(kind) for _ in self.count(count, 8)]
        )
