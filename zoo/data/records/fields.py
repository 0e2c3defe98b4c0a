"""Reading the values in a record, as tables and other tools export them."""

import json
import math
from collections.abc import Mapping, Sized
from typing import Any


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Exported tables give every record and every message all columns, with null or NaN in the gaps."""
    return {key: value for key, value in fields.items() if not _is_null(value)}


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing. That includes an empty list or object that is written as a JSON text."""
    if value is None:
        return True
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    has_length = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0  # a scalar array has none
    return has_length and len(value) == 0


def is_false(value: Any) -> bool:
    """Whether a value says false. A table may hold a truth value as a number or a text."""
    return str(value).strip().lower() in ("false", "0", "0.0")


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "1.0")


def decode_json(value: Any, description: str) -> Any:
    """A nested value, which a table may hold as a JSON text. An error calls it by `description`."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{description} must be JSON, not {value!r:.80}") from None


def wrap_functions(items: Any) -> list[Any]:
    """One or more tools or calls, each in the wrapper that templates expect and LLaMA-Factory omits."""
    if not isinstance(items, list):
        items = [items]
    return [_wrap_function(item) for item in items]


def _wrap_function(item: Any) -> Any:
    is_bare = isinstance(item, dict) and "name" in item and "function" not in item
    if not is_bare:
        return item
    wrapper = {"id": item["id"]} if "id" in item else {}
    return wrapper | {"type": "function", "function": item}


def without_whitespace(text: str) -> str:
    """A text in the form in which to compare it, since templates and exports trim texts and lay them out."""
    return "".join(text.split())
