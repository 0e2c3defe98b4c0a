"""The values in a record, as tables and other tools export them."""

import json
import math
from collections.abc import Mapping, Sized
from typing import Any


def filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Exported tables give every record and every message all columns, with null or NaN in the gaps."""
    return {
        key: value
        for key, value in fields.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or (isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == 0)


def is_no(value: Any) -> bool:
    """A table may hold a truth value as a number or a text."""
    return str(value).strip().lower() in ("false", "0", "0.0")


def is_yes(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "1.0")


def decoded(value: Any, what: str) -> Any:
    """Tables hold nested values as JSON texts."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{what} must be JSON, not {value!r:.80}") from None


def functions(items: Any) -> list[Any]:
    """Tools or calls, with the wrapper that templates expect and LLaMA-Factory omits."""
    wrapped = []
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, dict) and "name" in item and "function" not in item:
            own_id = {"id": item["id"]} if "id" in item else {}
            item = own_id | {"type": "function", "function": item}
        wrapped.append(item)
    return wrapped


def squeezed(text: str) -> str:
    """A text without its spaces, which templates and exports trim and lay out anew."""
    return "".join(text.split())
