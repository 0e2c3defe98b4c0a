"""Reading a checkpoint's JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError


def parse_json(data: bytes, path: Path | str) -> Any:
    """Parse the bytes that were read from `path`, which an error names."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None


def parse_object(data: bytes, path: Path) -> dict[str, Any]:
    value = parse_json(data, path)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    return parse_object(path.read_bytes(), path)
