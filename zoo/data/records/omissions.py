"""The parts of a record that cannot be learnt. Each is refused, unless the user names it in `ignore`."""

import difflib
import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from zoo.data.records.field_names import AUDIOS, IGNORABLE, IMAGES, REASONING, VIDEOS
from zoo.data.records.fields import without_nulls

_SYNONYMS = (IMAGES, VIDEOS, AUDIOS, REASONING)  # ignoring one name of a group ignores them all


class Omissions:
    """Gathers what one record would lose, so that one error can name all of it.

    `name` is what error messages call the record, and `ignore` names the parts that may be left out.
    """

    def __init__(self, name: str, ignore: Iterable[str] = ()) -> None:
        self.name = name
        self.ignore = frozenset(ignore)
        for synonyms in _SYNONYMS:
            if not self.ignore.isdisjoint(synonyms):
                self.ignore = self.ignore.union(synonyms)
        self._causes: dict[str, str] = {}

    def kept_fields(self, record: Any) -> dict[str, Any]:
        """The fields of a record that are neither null nor ignored. Anything but a mapping has none."""
        if not isinstance(record, Mapping):
            return {}
        return {key: value for key, value in without_nulls(record).items() if key not in self.ignore}

    def add(self, part: str, cause: str) -> None:
        """Note that the record would lose `part`, unless that is ignored."""
        if part not in self.ignore:
            self._causes.setdefault(part, cause)

    def raise_if_any(self) -> None:
        if not self._causes:
            return
        causes = "; ".join(self._causes.values())
        names = json.dumps(list(self._causes), ensure_ascii=False)
        flags = " ".join(f"--ignore {shlex.quote(part)}" for part in self._causes)
        raise ValueError(f"{self.name}: {causes}. To train all the same, pass ignore={names} or {flags}")


def checked_ignore(ignore: Any, records: Iterable[Any]) -> tuple[str, ...]:
    """`ignore` as a tuple. Raises if a name in it can mean nothing for `records`, as when it is misspelt."""
    names = (ignore,) if isinstance(ignore, str) else ignore
    if isinstance(names, Iterable) and not isinstance(names, Mapping):
        names = tuple(names)
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"ignore must be a list of names, not {ignore!r:.80}")
    if IGNORABLE.issuperset(names):
        return names

    possible_names = set(IGNORABLE)
    for record in records:
        possible_names.update(_field_and_role_names(record))
    for name in names:
        if name not in possible_names:
            nearest = difflib.get_close_matches(name, possible_names, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"cannot ignore {name!r}, which is no field, role or part of a record{hint}")
    return names


def _field_and_role_names(record: Any) -> Iterator[str]:
    if not isinstance(record, Mapping):
        return
    for key, value in record.items():
        yield str(key)
        turns = value if isinstance(value, list) else [value]
        for turn in turns:
            if isinstance(turn, Mapping):
                yield str(turn.get("role") or turn.get("from"))
