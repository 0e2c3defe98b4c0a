"""Where generation stops: lists of stops, and searching a growing text for stop texts and other marks."""

from collections.abc import Iterable
from typing import Any


def stop_list(stops: Any) -> list[Any]:
    """A new list of `stops`, which options and generation configs give as a list, a lone stop or None."""
    if stops is None:
        return []
    return list(stops) if isinstance(stops, list | tuple | set) else [stops]


def find_stop_text(text: str, stop_texts: Iterable[str], searched: int) -> int | None:
    """Where the first stop text starts, of those that end after the first `searched` characters."""
    starts = []
    for stop_text in stop_texts:
        earliest_start = max(searched + 1 - len(stop_text), 0)
        start = text.find(stop_text, earliest_start)
        if start >= 0:
            starts.append(start)
    return min(starts) if starts else None


def without_start_of(text: str, marks: Iterable[str]) -> str:
    """`text` without any ending that more text could complete to one of `marks`."""
    withheld = 0
    for mark in marks:
        for length in range(withheld + 1, len(mark)):
            if text.endswith(mark[:length]):
                withheld = length
    return text[: len(text) - withheld]
