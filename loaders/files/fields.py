"""Typed reads of a JSON object, with a record of which fields were read."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from loaders.errors import CheckpointError

_LARGEST_EXACT_INTEGER = 2**53  # that a float64 holds
_LARGEST_NUMBER = 1e300


class Fields:
    """The fields of a JSON object. A null field counts as absent, and a read with no default requires it.

    `where` names the object in errors. A subclass may reword the errors in `lacking` and `wrong`.
    """

    def __init__(self, fields: Mapping[str, Any], where: str = "the config") -> None:
        self.fields = dict(fields)
        self.where = where
        self.asked: set[str] = set()  # the names that were read, whether or not the object has them

    def get(self, name: str, default: Any = None) -> Any:
        self._record_read(name)
        value = self.fields.get(name)
        return default if value is None else value

    def first_of(self, *names: str, default: Any = None) -> Any:
        """The value of the first of several spellings that is set. All of them count as read."""
        values = [self.get(name) for name in names]
        return next((value for value in values if value is not None), default)

    def typed(self, name: str, default: Any, types: tuple[type, ...], wanted: str) -> Any:
        """A value whose type is exactly one of `types`, so a bool is no int. `wanted` describes the types."""
        value = self.get(name, default=default)
        if value is None:
            raise self.lacking(name)
        if type(value) not in types:
            raise self.wrong(name, wanted)
        return value

    def size(self, name: str, default: int | None = None) -> int:
        wanted = "a positive whole number"
        value = self.typed(name, default, (int,), wanted)
        if not 0 < value < _LARGEST_EXACT_INTEGER:
            raise self.wrong(name, wanted)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        wanted = "a finite number"
        value = self.typed(name, default, (int, float), wanted)
        if not abs(value) < _LARGEST_NUMBER:  # a NaN fails the comparison too
            raise self.wrong(name, wanted)
        return value

    def positive(self, name: str, default: float | None = None) -> Any:
        value = self.number(name, default)
        if not 0 < value < _LARGEST_EXACT_INTEGER:
            raise self.wrong(name, "a positive number")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        """A null is false whatever the default, since the formats' own readers test the bare value."""
        if name in self.fields:
            default = False
        return self.typed(name, default, (bool,), "true or false")

    def text(self, name: str, default: str | None = None) -> str:
        return self.typed(name, default, (str,), "a string")

    def listed(self, name: str, kind: type = str) -> list[Any]:
        """A list of `kind`, which is empty if absent. A lone value stands for a list of one."""
        value = self.get(name, default=[])
        items = value if isinstance(value, list) else [value]
        if any(type(item) is not kind for item in items):
            raise self.wrong(name, f"a list of {kind.__name__}")
        return items

    def choice(self, name: str, of: Collection[Any], default: Any = None) -> Any:
        value = self.get(name, default=default)
        if value not in list(of):  # a list, since the value may be unhashable
            raise self.wrong(name, f"one of {', '.join(map(repr, of))}")
        return value

    def section(self, name: str) -> Self:
        """A nested object, which is empty if absent."""
        return type(self)(self.typed(name, {}, (dict,), "an object"), f"{name} in {self.where}")

    def refuse_unread(self, harmless: Collection[str] = ()) -> None:
        """Refuse the fields that are switched on, were never read, and are not known to be `harmless`."""
        accepted = {*self.asked, *harmless}
        unread = [name for name, value in self.fields.items() if value and name not in accepted]
        if unread:
            settings = ", ".join(f"{name}={self.fields[name]!r:.80}" for name in unread)
            raise CheckpointError(f"{self.where} sets {settings}, which is not supported")

    def lacking(self, name: str) -> Exception:
        """The error for a required field that is absent."""
        return CheckpointError(f"{self.where} lacks {name}")

    def wrong(self, name: str, wanted: str) -> Exception:
        """The error for a field whose value is not what `wanted` describes."""
        return CheckpointError(
            f"{self.where} has {name}={self.fields.get(name)!r:.80}, but it must be {wanted}"
        )

    def _record_read(self, name: str) -> None:
        self.asked.add(name)
