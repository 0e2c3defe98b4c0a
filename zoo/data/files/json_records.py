"""The records of a JSON Lines file or a JSON array, each with its place. Importing this is quick."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any

_SPACE = re.compile(r"\s*")


def json_records(lines: Iterable[tuple[int, str]], file: str) -> Iterator[tuple[str, Any]]:
    """`lines` are numbered, and keep their ends. Only an array is held in memory at once."""
    lines, first = iter(lines), True
    for number, line in lines:
        line = line.removeprefix("\ufeff")  # files that were joined have one at each seam
        if not line.strip():
            continue
        if first and line.lstrip().startswith("["):
            yield from _array("".join(chain([line], (rest for _, rest in lines))), number, file)
            return
        first, place = False, f"line {number} of {file}"
        try:
            record = json.loads(line.rstrip())
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{place} is not JSON ({_cause(error)}); each line must hold one whole record, "
                "or the file one array of them"
            ) from None
        yield place, record


def _array(text: str, line: int, file: str) -> Iterator[tuple[str, Any]]:
    def after_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    try:
        json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise ValueError(
            f"line {line} of {file} is not JSON ({_cause(error)}); a file that opens with [ must be one array"
        ) from None
    # A second pass, since only this way tells where each record stands.
    decoder, position, counted = json.JSONDecoder(), after_space(text.index("[") + 1), 0
    for number in count(1):
        if text[position : position + 1] in "]":
            return
        line, counted = line + text.count("\n", counted, position), position
        record, end = decoder.raw_decode(text, position)
        yield f"record {number} at line {line} of {file}", record
        position = after_space(after_space(end) + 1)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return str(error)
