"""Reading the records of a JSON Lines file or a JSON array. Importing this module is quick."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_records(path: Path) -> dict[str, Any]:
    """The records of a UTF-8 file, each under its place in the file, by which error messages call it."""
    records = dict(json_records(_decode_lines(path), str(path)))
    if not records:
        raise ValueError(f"{path} has no records")
    return records


def _decode_lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            yield line.decode("utf-8-sig") + "\n"  # files that were joined have a BOM at each seam
        except UnicodeDecodeError:
            raise ValueError(f"line {number} of {path} is not UTF-8; save the file as that") from None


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
        advice = "each line must hold one whole record, or the file one array of them"
        yield f"line {number} of {file_name}", _parse(line, number, file_name, advice)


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
