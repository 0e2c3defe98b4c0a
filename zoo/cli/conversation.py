"""What `zoo generate` and `zoo chat` share: a user's message, and printing the model's text."""

import sys
from collections.abc import Iterable
from typing import Any

from zoo.core.terminal import printable


def user_message(text: str, images: list[str] | None) -> dict[str, Any]:
    if not images:
        return {"role": "user", "content": text}
    image_parts = [{"type": "image", "image": path} for path in images]
    return {"role": "user", "content": [*image_parts, {"type": "text", "text": text}]}


def print_stream(pieces: Iterable[str]) -> str:
    """Print text as it comes, and return all of it."""
    text = ""
    for piece in pieces:
        print(for_stdout(piece), end="", flush=True)
        text += piece
    print()
    return text


def for_stdout(text: str) -> str:
    """A model can write escape codes, which a terminal would obey. A pipe gets the exact text."""
    return printable(text) if sys.stdout.isatty() else text
