"""A GGUF file's metadata and its table of tensors.

The `gguf` package's own reader takes many seconds over a vocabulary, and never returns from a damaged count.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loaders.errors import CheckpointError
from loaders.files.stored_file import StoredFile

MAGIC = b"GGUF"
# The types of a metadata value. Each type of number has its format for `struct`.
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_UINT32 = "I"
_UINT64 = "Q"
_MOST_AXES = 4


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies in a file.

    Its `shape` is in torch's order, and its rows are numbered through all axes but the last.
    """

    file: StoredFile
    start: int
    kind: Any  # a `gguf.GGMLQuantizationType`
    shape: tuple[int, ...]
    row_bytes: int

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    def raw_bytes(self, rows: np.ndarray) -> np.ndarray:
        """The bytes of the rows with these numbers."""
        with self.file.reading() as path:
            mapped = np.memmap(path, np.uint8, "r", offset=self.start, shape=(self.row_count, self.row_bytes))
            return np.asarray(mapped[rows])

    def values(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The float32 values of the rows with these numbers, or of all rows."""
        from gguf import dequantize

        if rows is None:
            rows = np.arange(self.row_count)
        try:
            return dequantize(self.raw_bytes(rows), self.kind).reshape(len(rows), self.shape[-1])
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
        """The parts of a split file as one. The first part has the metadata."""
        first = parts[0]
        part_count = first.metadata.get("split.count") or 1
        if part_count != len(parts):
            raise CheckpointError(
                f"{first.path} is one of {part_count} parts, "
                f"whose names must end as in -00001-of-{part_count:0>5}.gguf"
            )
        tensors: dict[str, Entry] = {}
        for part in parts:
            tensors |= part.tensors
        tensor_count = first.metadata.get("split.tensors.count", len(tensors))
        if tensor_count != len(tensors):
            raise CheckpointError(
                f"the parts of {first.path} hold {len(tensors)} tensors, not its {tensor_count}"
            )
        return cls(first.path, first.metadata, tensors)


def read_container(file: StoredFile) -> Container:
    with file.reading() as path, path.open("rb") as opened:
        if opened.read(len(MAGIC)) != MAGIC:
            raise CheckpointError(f"{file.path} is not a GGUF file: it does not begin with GGUF")
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _HeaderReader(file, data).read_container()
            except (ValueError, TypeError, RecursionError) as error:
                raise CheckpointError(f"{file.path} is not a whole GGUF file: {error}") from None


class _TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_code: int
    offset: int  # from the start of all tensors' data


class _HeaderReader:
    """Reads a header from front to back. Damage raises a ValueError whose text says what is wrong."""

    def __init__(self, file: StoredFile, data: mmap.mmap) -> None:
        self.file = file
        self.data = data
        self.position = len(MAGIC)

    def read_container(self) -> Container:
        version = self._read_number(_UINT32)
        if version not in (2, 3):
            raise ValueError(f"it has version {version}, but zoo reads the little-endian versions 2 and 3")
        tensor_count, field_count = self._read_numbers(_UINT64, 2)
        metadata = self._read_metadata(field_count)
        self._require_bytes(tensor_count * 24)  # the least that the table's rows can take
        table = [self._read_tensor_info() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its general.alignment is {alignment!r:.40}")
        padding = -self.position % alignment
        entries = {info.name: self._entry(info, data_start=self.position + padding) for info in table}
        if len(entries) < len(table):
            raise ValueError("it names a tensor twice")
        return Container(self.file.path, metadata, entries)

    def _entry(self, info: _TensorInfo, data_start: int) -> Entry:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        name, shape, type_code, offset = info
        if type_code not in GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the unknown type {type_code}")
        kind = GGMLQuantizationType(type_code)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block_values or 0 in shape:
            raise ValueError(f"{name} has the shape {list(shape)}, which {kind.name} cannot hold")
        row_bytes = shape[-1] // block_values * block_bytes
        entry = Entry(self.file, data_start + offset, kind, shape, row_bytes)
        if entry.start + entry.row_count * row_bytes > len(self.data):
            raise ValueError(f"it ends before {name} does")
        return entry

    def _read_metadata(self, field_count: int) -> dict[str, Any]:
        self._require_bytes(field_count * 12)  # each field has at least its key's length and its type
        metadata = {}
        for _ in range(field_count):
            key = self._read_text()
            value_type = self._read_number(_UINT32)
            metadata[key] = self._read_value(value_type)
        return metadata

    def _read_tensor_info(self) -> _TensorInfo:
        name = self._read_text()
        axes = self._read_number(_UINT32)
        if not 0 < axes <= _MOST_AXES:
            raise ValueError(f"a tensor has {axes} axes")
        shape = self._read_numbers(_UINT64, axes)[::-1]  # GGUF lists the innermost axis first
        type_code = self._read_number(_UINT32)
        offset = self._read_number(_UINT64)
        return _TensorInfo(name, shape, type_code, offset)

    def _read_value(self, value_type: int) -> Any:
        if value_type == _STRING:
            return self._read_text()
        if value_type in _NUMBER_FORMATS:
            return self._read_number(_NUMBER_FORMATS[value_type])
        if value_type == _ARRAY:
            return self._read_array()
        raise ValueError(f"a field has the unknown type {value_type}")

    def _read_array(self) -> list[Any]:
        item_type = self._read_number(_UINT32)
        count = self._read_number(_UINT64)
        if item_type in _NUMBER_FORMATS:
            return list(self._read_numbers(_NUMBER_FORMATS[item_type], count))
        self._require_bytes(count * 8)  # each string or array has at least its length
        return [self._read_value(item_type) for _ in range(count)]

    def _read_text(self) -> str:
        length = int.from_bytes(self._read_bytes(8), "little")
        return self._read_bytes(length).decode(errors="replace")

    def _read_number(self, number_format: str) -> Any:
        return self._read_numbers(number_format, 1)[0]

    def _read_numbers(self, number_format: str, count: int) -> tuple[Any, ...]:
        data = self._read_bytes(count * struct.calcsize(f"<{number_format}"))
        return struct.unpack(f"<{count}{number_format}", data)

    def _read_bytes(self, size: int) -> bytes:
        self._require_bytes(size)
        start = self.position
        self.position += size
        return self.data[start : self.position]

    def _require_bytes(self, size: int) -> None:
        """Counts are checked against the file's size, so that a damaged one starts no endless loop."""
        if self.position + size > len(self.data):
            raise ValueError(f"it ends within its header, after {self.position} bytes")
