"""Reading one column of a CSV file. The dialect is stated and never guessed, so a wrong one is an error."""

import csv
from collections.abc import Iterator

_NO_QUOTES_ADVICE = "if quotes are plain characters in this file, pass --no-quotes"


class CsvColumn:
    """The column whose header is `column`, in any case, of the file that error messages call `file_name`.

    `delimiter` is one character or "tab". A space after the character says that spaces follow each delimiter.
    `quotes` tells whether quotes enclose fields. If None, they do, but those that look stray are refused.
    """

    def __init__(self, file_name: str, column: str, delimiter: str, quotes: bool | None) -> None:
        if delimiter in ("tab", r"\t"):
            delimiter = "\t"
        if not delimiter or delimiter[0] in '"\r\n' or delimiter[1:] not in ("", " "):
            raise ValueError(f"--delimiter must be one character, such as ';', or tab, not {delimiter!r}")
        self._file_name = file_name
        self._column = column
        self._delimiter = delimiter[0]
        self._skips_spaces = delimiter[1:] == " "
        self._quotes = quotes

    def read(self, lines: Iterator[str]) -> Iterator[tuple[str, str]]:
        """The place and the cell of each row after the header, from the file's lines with their line ends."""
        rows = self._rows(lines)
        place, header = next(rows, ("", None))
        if header is None:
            return
        index = self._column_index(header, place)
        for place, row in rows:
            if len(row) == len(header):
                self._refuse_stray_quotes(row, place)
                yield place, row[index]
            elif not _is_blank(row):
                raise ValueError(
                    f"{place} has {len(row)} fields, but the header has {len(header)}, with "
                    f"{self._delimiter!r} as the --delimiter; a text that holds it must be in quotes"
                )

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
        """Each row from the first that is not blank, after the place where it begins."""
        reader = csv.reader(
            lines,
            delimiter=self._delimiter,
            skipinitialspace=self._skips_spaces,
            quoting=csv.QUOTE_NONE if self._quotes is False else csv.QUOTE_MINIMAL,
            strict=True,
        )
        place = f"line 1 of {self._file_name}"
        has_begun = False
        try:
            for row in reader:
                has_begun = has_begun or not _is_blank(row)
                if has_begun:
                    yield place, row
                place = f"line {reader.line_num + 1} of {self._file_name}"
        except csv.Error as error:
            raise ValueError(
                f"{place} is not valid CSV with {self._delimiter!r} as the --delimiter: {error}; "
                f"{_NO_QUOTES_ADVICE}"
            ) from None

    def _column_index(self, header: list[str], place: str) -> int:
        # After a space, a quote no longer encloses a field, and so would become a part of the text.
        if any(cell.startswith(" ") for cell in header[1:]):
            raise ValueError(
                f"the header at {place} has a space after a delimiter; if such spaces are no part of the "
                f"fields, pass --delimiter '{self._delimiter} ', or else remove them from the header"
            )
        names = [cell.strip().casefold() for cell in header]
        wanted = self._column.casefold()
        if wanted not in names:
            raise ValueError(
                f"{place} must be a header with the column {self._column!r}, but has {header!r:.200}; pass "
                f"--column, or --delimiter (such as ';' or tab) if that is not {self._delimiter!r}, or "
                "remove what stands above the header"
            )
        if names.count(wanted) > 1:
            raise ValueError(f"the header at {place} has {names.count(wanted)} columns {self._column!r}")
        return names.index(wanted)

    def _refuse_stray_quotes(self, row: list[str], place: str) -> None:
        """Two stray quotes join the rows between them into one, whose lines then each look like a row."""
        if self._quotes is not None:
            return
        # With one column, any line looks like a row. There, only files of tabs are unlikely to use quotes.
        if len(row) == 1 and self._delimiter != "\t":
            return
        lines = self._delimiter.join(f'"{cell}"' for cell in row).split("\n")  # much as the file has them
        if len(lines) == 1:
            return
        if all(line.count(self._delimiter) == len(row) - 1 for line in lines if line.strip()):
            raise ValueError(
                f"quotes at {place} make one record of {len(lines)} lines that each look like a record; "
                f"{_NO_QUOTES_ADVICE}, or else --quotes"
            )


def _is_blank(row: list[str]) -> bool:
    return len(row) <= 1 and not "".join(row).strip()
