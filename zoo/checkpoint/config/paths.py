"""Addresses the fields of a nested config by their paths, such as `("text_config", "hidden_size")`."""

import copy
from collections.abc import Mapping
from typing import Any

FieldPath = tuple[str, ...]
ConfigDict = Mapping[str, Any]


def dotted(path: FieldPath) -> str:
    return ".".join(map(str, path))


def leaves(fields: ConfigDict, section: FieldPath = ()) -> dict[FieldPath, Any]:
    """The value of every field that is not itself a section, by its path."""
    values: dict[FieldPath, Any] = {}
    for name, value in fields.items():
        path = (*section, name)
        if isinstance(value, dict):
            values |= leaves(value, path)
        else:
            values[path] = value
    return values


def without(fields: ConfigDict, path: FieldPath) -> dict[str, Any]:
    """A deep copy of `fields` that lacks the field at `path`."""
    remaining = copy.deepcopy(dict(fields))
    section = remaining
    for name in path[:-1]:
        section = section[name]
    del section[path[-1]]
    return remaining
