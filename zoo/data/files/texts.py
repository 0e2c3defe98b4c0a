"""Texts from a file, one at a time: lines, JSON or CSV."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

from zoo.data.files.json_records import json_records

FORMATS = ("text", "jsonl", "csv")
SUFFIXES = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
_LONGEST_RECORD = 2**24  # characters
_DELIMITERS = ",\t;|"
_BEFORE_HEADER = re.compile(r"(sep=.)?\s*")  # a blank line, or Excel's note of the delimiter
_NO_QUOTES = "if quotes are plain characters in this file, pass --no-quotes"

Lines = Iterator[tuple[int, str]]
Texts = Iterator[tuple[str, str]]  # each after its place


class Record(NamedTuple):
    place: str  # for messages
    text: str


class TextFile:
    """`field` is the CSV column or the JSON field that holds the texts. The path "-" is standard input."""

    def __init__(
        self,
        path: Path,
        format: str | None = None,
        field: str | None = None,
        encoding: str = "utf-8-sig",
        quotes: bool | None = None,
    ) -> None:
        self.quotes = quotes
        self.path, self.field, self.encoding = path, field or "text", encoding
        self.piped = str(path) == "-"
        self.name = "standard input" if self.piped else str(path)
        self.format = format or SUFFIXES.get(path.suffix.lower(), "text")
        if self.format not in FORMATS:
            raise ValueError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
        if field and self.format == "text":
            raise ValueError(f"{self.name} is read as plain text, which has no {field!r}; pass --format")

    @property
    def rereadable(self) -> bool:
        return not self.piped and not (self.path.is_fifo() or self.path.is_char_device())

    def __iter__(self) -> Iterator[Record]:
        parse = {"text": self._plain, "jsonl": self._json, "csv": self._csv}[self.format]
        try:
            source = 0 if self.piped else self.path
            # Bytes that do not decode are let through, so that the line which holds them can be named.
            file = open(source, encoding=self.encoding, errors="surrogateescape", closefd=not self.piped)  # noqa: SIM115
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is not a text encoding") from None
        with file:
            for place, text in parse(self._lines(file)):
                yield Record(f"the text at {place}", text)

    def _place(self, number: int) -> str:
        return f"line {number} of {self.name}"

    def _lines(self, file: TextIO) -> Lines:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_RECORD + 1), ""), 1):
            if len(line) > _LONGEST_RECORD:
                raise ValueError(f"{self._place(number)} is longer than {_LONGEST_RECORD} characters")
            if line.encode(errors="ignore").decode() != line:
                encoding = self.encoding.removesuffix("-sig")
                raise ValueError(f"{self._place(number)} is not {encoding} text; pass its --encoding")
            if "\0" in line:
                raise ValueError(f"{self._place(number)} holds a NUL; if it is UTF-16, pass its --encoding")
            yield number, line

    def _plain(self, lines: Lines) -> Texts:
        return ((self._place(number), line.removesuffix("\n")) for number, line in lines)

    def _json(self, lines: Lines) -> Texts:
        for place, record in json_records(lines, self.name):
            if isinstance(record, dict):
                if self.field not in record:
                    raise ValueError(
                        f"{place} has no field {self.field!r}, only {list(record)!r:.200}; pass --field"
                    )
                record = record[self.field]
            if not isinstance(record, str):
                raise ValueError(f"{place} holds {json.dumps(record):.60} where a text should be")
            yield place, record

    def _csv(self, lines: Lines) -> Texts:
        filled = ((number, line) for number, line in lines if not _BEFORE_HEADER.fullmatch(line))
        number, header = next(filled, (0, ""))
        if not header:
            return
        csv.field_size_limit(_LONGEST_RECORD)
        delimiter, column = self._column(header, number)
        spanned: list[str] = []  # the lines of the row that is being read

        def content() -> Iterator[str]:
            for line in chain([header], (line for _, line in lines)):
                spanned.append(line)
                yield line

        rows = csv.reader(
            content(),
            delimiter=delimiter,
            skipinitialspace=f"{delimiter} " in header,  # then `1, "a, b"` is two fields
            quoting=csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL,
            strict=True,
        )
        count = None
        try:
            for row in rows:
                place = self._place(number)
                if count is None:
                    count = len(row)
                elif len(row) == count:
                    self._check_quotes(spanned, delimiter, count, place)
                    yield place, row[column]
                elif len(row) > 1 or "".join(row).strip():
                    raise ValueError(f"{place} has {len(row)} fields, but the header has {count}")
                number += len(spanned)
                spanned.clear()
        except csv.Error as error:
            raise ValueError(f"{self._place(number)} is not valid CSV: {error}; {_NO_QUOTES}") from None

    def _check_quotes(self, lines: list[str], delimiter: str, count: int, place: str) -> None:
        """Two stray quotes join the rows between them into one, whose lines then each look like a row."""
        if self.quotes is not None or len(lines) == 1 or (count == 1 and delimiter != "\t"):
            return
        if all(line.count(delimiter) == count - 1 for line in lines if line.strip()):
            raise ValueError(
                f"quotes at {place} make one record of {len(lines)} lines that each look like a record; "
                f"{_NO_QUOTES}, or else --quotes"
            )

    def _column(self, header: str, number: int) -> tuple[str, int]:
        """The delimiter under which the header has the wanted column, and that column's index."""
        first, wanted = "\t" if self.path.suffix.lower() == ".tsv" else "", self.field.casefold()
        for delimiter in first + _DELIMITERS:
            cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip().casefold() for cell in cells]
            if (found := names.count(wanted)) > 1:
                raise ValueError(f"the header at {self._place(number)} has {found} columns {self.field!r}")
            if found:
                return delimiter, names.index(wanted)
        raise ValueError(
            f"{self._place(number)} must be a header with the column {self.field!r}, but is "
            f"{header.strip()!r:.200}; pass --column, or remove what stands above the header"
        )
