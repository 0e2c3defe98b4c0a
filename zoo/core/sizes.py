"""Reads a number of bytes as people write it. This module imports no torch, since the flags use it."""

import re
from fractions import Fraction
from numbers import Integral
from typing import Any

_PREFIXES = "kmgt"
_WITH_PREFIX = re.compile(rf"(\d+(?:\.\d+)?)\s*([{_PREFIXES}])(i?)b?")
_PLAIN_BYTES = re.compile(r"(\d+)\s*b?")


def parse_size(name: str, value: Any) -> int:
    """The bytes in a whole number, or in a text such as "80GB" or "24GiB"."""
    size = 0
    if isinstance(value, str):
        size = _bytes_in(value.strip().lower())
    elif isinstance(value, Integral) and not isinstance(value, bool):
        size = int(value)
    if size < 1:
        raise ValueError(
            f"{name} must be a size such as 80GB or 24GiB, or a whole number of bytes of at least 1, "
            f"not {value!r}"
        )
    return size


def _bytes_in(text: str) -> int:
    """0 if the text is no size."""
    if plain := _PLAIN_BYTES.fullmatch(text):
        return int(plain[1])
    match = _WITH_PREFIX.fullmatch(text)
    if not match:
        return 0
    amount, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    return int(Fraction(amount) * base ** (_PREFIXES.index(prefix) + 1))
