"""Typed reads of a JSON object, with a record of the fields that were never read."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Self

from loaders.errors import CheckpointError


class Fields:
    """A null field counts as absent, and a typed read with no default requires its field.

    `where` names the object in errors. A subclass may reword them in `lacking` and `wrong`.
    """

    def __init__(self, fields: Mapping[str, Any], where: str = "the config") -> None:
        self.fields, self.where = dict(fields), where
        self.asked: set[str] = set()

    def get(self, *names: str, default: Any = None) -> Any:
        """The value of the first of several spellings that is set."""
        self.asked.update(names)
        return next((self.fields[name] for name in names if self.fields.get(name) is not None), default)

    def typed(self, name: str, default: Any, types: tuple[type, ...], wanted: str) -> Any:
        value = self.get(name, default=default)
        if value is None:
            raise self.lacking(name)
        if type(value) not in types:
            raise self.wrong(name, wanted)
        return value

    def size(self, name: str, default: int | None = None) -> int:
        wanted = "a positive whole number"
        if not 0 < (value := self.typed(name, default, (int,), wanted)) < 2**53:
            raise self.wrong(name, wanted)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        wanted = "a finite number"
        if not abs(value := self.typed(name, default, (int, float), wanted)) < 1e300 or math.isnan(value):
            raise self.wrong(name, wanted)
        return value

    def positive(self, name: str, default: float | None = None) -> Any:
        if not 0 < (value := self.number(name, default)) < 2**53:
            raise self.wrong(name, "a positive number")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        """A null is false whatever the default, since the formats' own readers test the bare value."""
        return self.typed(name, default and name not in self.fields, (bool,), "true or false")

    def text(self, name: str, default: str | None = None) -> str:
        return self.typed(name, default, (str,), "a string")

    def listed(self, name: str, kind: type = str) -> list[Any]:
        """A list of `kind`, which is empty if absent. A lone value stands for a list of one."""
        value = self.get(name, default=[])
        values = value if isinstance(value, list) else [value]
        if any(type(each) is not kind for each in values):
            raise self.wrong(name, f"a list of {kind.__name__}")
        return values

    def choice(self, name: str, of: Collection[Any], default: Any = None) -> Any:
        if (value := self.get(name, default=default)) not in list(of):
            raise self.wrong(name, f"one of {', '.join(map(repr, of))}")
        return value

    def section(self, name: str) -> Self:
        """A nested object, which is empty if absent."""
        return type(self)(self.typed(name, {}, (dict,), "an object"), f"{name} in {self.where}")

    def refuse_unread(self, harmless: Collection[str] = ()) -> None:
        """Refuse the fields that are switched on, were never read, and are not known to be `harmless`."""
        unread = [
            name for name, value in self.fields.items() if value and name not in {*self.asked, *harmless}
        ]
        if unread:
            settings = ", ".join(f"{name}={self.fields[name]!r:.80}" for name in unread)
            raise CheckpointError(f"{self.where} sets {settings}, which is not supported")

    def lacking(self, name: str) -> Exception:
        return CheckpointError(f"{self.where} lacks {name}")

    def wrong(self, name: str, wanted: str) -> Exception:
        return CheckpointError(
            f"{self.where} has {name}={self.fields.get(name)!r:.80}, but it must be {wanted}"
        )
