"""Reading the records of a JSON Lines file or a JSON array. Importing this module is quick."""

import hashlib
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_ONE_RECORD_A_LINE = "each line must hold one whole record, or the file one array of them"


def read_records(path: Path) -> dict[str, Any]:
    """The records of a UTF-8 file, each under its place in the file, by which error messages call it."""
    file = RecordFile(path)
    return dict(file.read(range(len(file))))


class RecordFile:
    """Finds the records of a UTF-8 file. JSON Lines are parsed, and held, only when they are read."""

    def __init__(self, path: Path) -> None:
        self.sizes: list[int] = []  # of each record's JSON
        self._path = path
        self._piped = None if path.is_file() else path.read_bytes()  # a pipe can be read only once
        self._line_numbers: list[int] = []
        self._offsets: list[int] = []
        self._array: list[tuple[str, Any]] = []
        with self._open() as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            self._find_records(line for chunk in file for line in chunk.splitlines(keepends=True))
        if not self.sizes:
            raise ValueError(f"{path} has no records")

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Any]:
        return (record for _, record in self.read(range(len(self))))

    def name(self, index: int) -> str:
        """A record's place in the file, by which error messages call it."""
        return self._array[index][0] if self._array else f"line {self._line_numbers[index]} of {self._path}"

    def read(self, indices: Iterable[int]) -> Iterator[tuple[str, Any]]:
        """The name and the value of each of these records."""
        if self._array:
            yield from (self._array[index] for index in indices)
            return
        with self._open() as file:
            for index in indices:
                number = self._line_numbers[index]
                file.seek(self._offsets[index])
                text = self._decode(file.read(self.sizes[index]), number)
                yield self.name(index), _parse(text, number, str(self._path), _ONE_RECORD_A_LINE)

    def _open(self) -> io.BufferedIOBase:
        return self._path.open("rb") if self._piped is None else io.BytesIO(self._piped)

    def _find_records(self, lines: Iterator[bytes]) -> None:
        offset = 0
        numbered_lines = enumerate(lines, 1)
        for number, line in numbered_lines:
            text = self._decode(line, number)
            if not self.sizes and text.lstrip().startswith("["):
                rest = (self._decode(line, number) for number, line in numbered_lines)
                texts = itertools.chain(["\n"] * (number - 1), [text], rest)
                self._array = list(json_records(texts, str(self._path)))
                self.sizes = [len(str(record)) for _, record in self._array]
                return
            if text.strip():
                self._line_numbers.append(number)
                self._offsets.append(offset)
                self.sizes.append(len(line))
            offset += len(line)

    def _decode(self, line: bytes, number: int) -> str:
        try:
            # Files that were joined have a BOM at each seam.
            return line.rstrip(b"\r\n").decode("utf-8-sig") + "\n"
        except UnicodeDecodeError:
            raise ValueError(f"line {number} of {self._path} is not UTF-8; save the file as that") from None


def json_records(lines: Iterator[str], file_name: str) -> Iterator[tuple[str, Any]]:
    """The place and the value of each record, from a file's lines with their line ends.

    JSON Lines are read one at a time. An array is held in memory whole.
    """
    is_first_record = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if is_first_record and line.lstrip().startswith("["):
            text = line + "".join(lines)
            records = _parse(text, number, file_name, advice="a file that opens with [ must be one array")
            for position, record in enumerate(records, 1):
                yield f"record {position} of {file_name}", record
            return
        is_first_record = False
        yield f"line {number} of {file_name}", _parse(line, number, file_name, _ONE_RECORD_A_LINE)


def _parse(text: str, first_line: int, file_name: str, advice: str) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:  # a number that is too long, or nesting that is too deep
        line = first_line
        cause = str(error)
    raise ValueError(f"line {line} of {file_name} is not JSON ({cause}); {advice}")
