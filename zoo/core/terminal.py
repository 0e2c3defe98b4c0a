"""What commands need in order to print: which process speaks, and text that is safe for a terminal."""

import os
import re

# Control characters other than the tab and the line feed, the marks that reorder a line, and lone surrogates.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text`, with each character that a terminal would obey spelt out as its Python escape."""
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_process() -> bool:
    """Under torchrun every process runs the command, but only the first one prints and writes files."""
    return os.environ.get("RANK", "0") == "0"
