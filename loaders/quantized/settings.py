"""Reading a quantization_config."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from loaders.errors import CheckpointError


class Settings:
    """A quantization_config or a section of one, whose values are checked as they are read.

    `where` names it in errors. A method that takes several `keys` takes them as spellings of one field.
    """

    def __init__(self, fields: Any, where: str = "quantization_config") -> None:
        if not isinstance(fields, Mapping):
            raise CheckpointError(f"{where} must be an object, not {fields!r}")
        self.fields = fields
        self.where = where
        self._known: set[str] = set()  # the keys that have been read, or are harmless
        self._sections: dict[str, Settings] = {}

    def get(self, *keys: str, default: Any = None) -> Any:
        """The value of the first of several spellings that is set."""
        self._known.update(keys)
        return next((self.fields[key] for key in keys if self.fields.get(key) is not None), default)

    def section(self, key: str) -> "Settings":
        return self._sections.setdefault(key, Settings(self.get(key, default={}), f"{self.where}.{key}"))

    def harmless(self, *keys: str) -> None:
        """Pass over fields that say only how the weights were chosen, or what the tensors say too."""
        self._known.update(keys)

    def unread(self) -> list[str]:
        """The fields that nothing has asked for. The formats' own readers pass over these too."""
        names = [f"{self.where}.{key}" for key in self.fields if key not in self._known]
        for section in self._sections.values():
            names += section.unread()
        return names

    def choice(self, *keys: str, of: Sequence[Any], default: Any = None) -> Any:
        """The entry of `of` that equals the value. The case of a string does not matter."""
        value = self.get(*keys, default=default)
        if isinstance(value, str):
            value = value.lower()
        if value not in of:
            raise self._unsupported(keys, f"one of {', '.join(map(str, of))}")
        return of[of.index(value)]

    def group_size(self, *keys: str, default: int | None = None) -> int | None:
        """The columns in a group. None, which is stored as -1, means that one group holds all columns."""
        value = self.get(*keys, default=default)
        if type(value) is not int or (value < 1 and value != -1):
            raise self._unsupported(keys, "a positive whole number or -1")
        return None if value == -1 else value

    def number(self, key: str) -> float:
        value = self.get(key)
        if not isinstance(value, int | float):
            raise self._unsupported([key], "a number")
        return value

    def block_size(self, key: str) -> tuple[int, int]:
        """The rows and columns of a block, which are stored as a list or as in "128x128"."""
        value = self.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", value):
            value = [int(side) for side in value.split("x")]
        match value:
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self._unsupported([key], "two positive whole numbers")

    def names(self, *keys: str) -> list[str]:
        value = self.get(*keys, default=[])
        if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
            raise self._unsupported(keys, "a list of names")
        return list(value)

    def refuse(self, *keys: str) -> None:
        """Raise if any of these fields is switched on."""
        for key in keys:
            if self.get(key):
                raise CheckpointError(
                    f"{self.where}.{key} is {self.get(key)!r:.80}, which is not supported. If the weights do "
                    f"not depend on it, load with config={{{key!r}: None}}"
                )

    def refuse_unread(self) -> None:
        """For a section in which the format's own reader allows no unknown field."""
        self.refuse(*(key for key in self.fields if key not in self._known))

    def _unsupported(self, keys: Sequence[str], wanted: str) -> CheckpointError:
        key = next((key for key in keys if self.get(key) is not None), keys[0])
        return CheckpointError(
            f"{self.where}.{key} is {self.get(key)!r:.80}, which is not supported: it must be {wanted}"
        )
