"""Reading texts from a file, one at a time: plain lines, JSON or CSV."""

import csv
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

from zoo.data.files.csv_column import CsvColumn
from zoo.data.files.json_records import json_records

FORMATS = ("text", "jsonl", "csv")
FORMAT_BY_SUFFIX = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
_MAX_CHARACTERS = 2**24  # in a line or a CSV field, so that a wrong file cannot fill the memory


class NamedText(NamedTuple):
    name: str  # what error messages call it, such as "the text at line 3 of a.txt"
    text: str


class TextFile:
    """The texts of a file, or of standard input if the path is "-".

    The suffix gives the `format` unless that is stated, and a CSV file's `delimiter` too: a tab for .tsv, and
    else a comma. `field` is the CSV column or the JSON field that holds the texts.
    `CsvColumn` explains `delimiter` and `quotes`.
    """

    def __init__(
        self,
        path: Path,
        *,
        format: str | None = None,
        field: str | None = None,
        encoding: str = "utf-8-sig",
        delimiter: str | None = None,
        quotes: bool | None = None,
    ) -> None:
        suffix = path.suffix.lower()
        self._path = path
        self._is_stdin = str(path) == "-"
        self._name = "standard input" if self._is_stdin else str(path)
        self._format = format or FORMAT_BY_SUFFIX.get(suffix, "text")
        self._field = field or "text"
        self._encoding = encoding
        if self._format not in FORMATS:
            raise ValueError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
        if field and self._format == "text":
            raise ValueError(f"{self._name} is read as plain text, which has no {field!r}; pass --format")
        if delimiter is None:
            delimiter = "\t" if suffix == ".tsv" else ","
        elif self._format != "csv":
            raise ValueError(f"--delimiter is for CSV, but {self._name} is not read as that; pass --format")
        self._csv_column = CsvColumn(self._name, self._field, delimiter, quotes)

    @property
    def can_be_read_twice(self) -> bool:
        return not (self._is_stdin or self._path.is_fifo() or self._path.is_char_device())

    def __iter__(self) -> Iterator[NamedText]:
        with self._open() as file:
            lines = self._checked_lines(file)
            if self._format == "csv":
                csv.field_size_limit(_MAX_CHARACTERS)
                texts = self._csv_column.read(lines)
            elif self._format == "jsonl":
                texts = self._json_texts(lines)
            else:
                texts = self._plain_texts(lines)
            for place, text in texts:
                yield NamedText(f"the text at {place}", text)

    def _open(self) -> TextIO:
        source = 0 if self._is_stdin else self._path
        try:
            # Bytes that do not decode are let through as surrogates, so that their line can be named.
            return open(source, encoding=self._encoding, errors="surrogateescape", closefd=not self._is_stdin)
        except LookupError:
            raise ValueError(f"--encoding {self._encoding} is not a text encoding") from None

    def _checked_lines(self, file: TextIO) -> Iterator[str]:
        read_line = partial(file.readline, _MAX_CHARACTERS + 1)
        for number, line in enumerate(iter(read_line, ""), 1):
            if len(line) > _MAX_CHARACTERS:
                raise ValueError(f"{self._place(number)} is longer than {_MAX_CHARACTERS} characters")
            try:
                line.encode()
            except UnicodeEncodeError:
                encoding = self._encoding.removesuffix("-sig")
                raise ValueError(
                    f"{self._place(number)} is not {encoding} text; pass its --encoding"
                ) from None
            if "\0" in line:
                raise ValueError(
                    f"{self._place(number)} holds a NUL; remove it, or for UTF-16 pass its --encoding"
                )
            yield line.removeprefix("\ufeff")  # files that were joined have a BOM at each seam

    def _plain_texts(self, lines: Iterator[str]) -> Iterator[tuple[str, str]]:
        for number, line in enumerate(lines, 1):
            yield self._place(number), line.removesuffix("\n")

    def _json_texts(self, lines: Iterator[str]) -> Iterator[tuple[str, str]]:
        for place, record in json_records(lines, self._name):
            text = record
            if isinstance(record, dict):
                if self._field not in record:
                    raise ValueError(
                        f"{place} has no field {self._field!r}, only {list(record)!r:.200}; pass --field"
                    )
                text = record[self._field]
            if not isinstance(text, str):
                raise ValueError(f"{place} holds {json.dumps(text):.60} where a text should be")
            yield place, text

    def _place(self, line_number: int) -> str:
        return f"line {line_number} of {self._name}"
