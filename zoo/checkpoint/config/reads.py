"""Which of a config's fields a model depends on, found by watching the family read them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from parallel.mesh import Layout
from zoo.core.config import Config, Read, recording_reads
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import Task

Place = tuple[str, ...]  # a field's name, after those of the sections around it
Fields = Mapping[str, Any]

_MOST_TRIED = 64  # each try reads the whole config, so more fields than this count as inert untried


class Usage:
    """What `blueprint`'s family reads of `fields`, also for the parts that its task leaves out."""

    def __init__(self, blueprint: Blueprint, fields: Fields) -> None:
        self.blueprint, self.fields = blueprint, fields
        self.kind = type(blueprint.family)

    def is_read(self, name: str, value: Any) -> bool:
        """Whether a field of this name was read and had this value."""
        read = Read.of(name, value)
        return read in self.blueprint.family.config.reads or read in self._reads

    def asks_for(self, name: str) -> bool:
        """Whether a field of this name was read, whatever it held."""
        return any(read.name == name for read in self.blueprint.family.config.reads) or name in self.names

    def knows(self, name: str) -> bool:
        """Whether the family reads a field of this name, here or in its usual small model."""
        return self.asks_for(name) or name in self._usual_names

    @cached_property
    def names(self) -> set[str]:
        """Those of all the fields that were read."""
        return {read.name for read in (*self.blueprint.family.config.reads, *self._reads)}

    def completed(self, make: Callable[[], Fields]) -> dict[Place, Any]:
        """The fields of a config with their defaults, or none if it is not valid."""
        # A family's own `complete` may raise anything when a field is taken away.
        with _quiet_transformers(), suppress(Exception):
            return leaves(self.kind.complete(make()))
        return {}

    def inert(
        self, places: list[Place], source: Fields, as_config: Callable[[Fields], Fields]
    ) -> list[Place]:
        """The `places` of `source` that can be dropped or changed without the family reading anything else.

        A field may reach the family under another name, or through one that is worked out from it.
        """

        def completed(fields: Fields) -> dict[Place, Any]:
            return self.completed(lambda: as_config(fields))

        if not 0 < len(places) <= _MOST_TRIED:
            return places
        read = {place: value for place, value in completed(source).items() if self.is_read(place[-1], value)}

        def matters(place: Place) -> bool:
            others = filter(None, map(completed, variants(source, place)))
            return any(other.get(at) != value for other in others for at, value in read.items())

        return [place for place in places if not matters(place)]

    @cached_property
    def _reads(self) -> set[Read]:
        """Builds the model again, since a family may read through configs that it makes and drops."""
        built = self.blueprint
        is_text_only = bool(built.family.config.get("language_model_only"))
        builds = [(built.task, is_text_only)]
        if (fullest := (Task(self.kind.tasks[0]), False)) not in builds:
            builds.append(fullest)
        return {read for build in builds for read in self._reads_of(lambda: self.fields, *build)}

    @cached_property
    def _usual_names(self) -> set[str]:
        reads = self._reads_of(lambda: self.kind.small({}), Task(self.kind.tasks[0]), False)
        return {read.name for read in reads}

    def _reads_of(self, make: Callable[[], Fields], task: Task, is_text_only: bool) -> set[Read]:
        # A part that was left out may be one that cannot be built.
        reads: set[Read] = set()
        with recording_reads(reads), _quiet_transformers(), suppress(Exception):
            config = Config(self.kind.complete(make()) | {"language_model_only": is_text_only})
            Blueprint(self.kind(config), task, self.blueprint.dtype, Layout())
        return reads


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def leaves(fields: Fields, section: Place = ()) -> dict[Place, Any]:
    """Every field that is not itself a section."""
    found: dict[Place, Any] = {}
    for name, value in fields.items():
        place = (*section, name)
        found |= leaves(value, place) if isinstance(value, dict) else {place: value}
    return found


def without(fields: Fields, places: Iterable[Place]) -> dict[str, Any]:
    copied = copy.deepcopy(dict(fields))
    for place in places:
        del _section_of(copied, place)[place[-1]]
    return copied


def variants(fields: Fields, place: Place) -> Iterator[dict[str, Any]]:
    """`fields` without one of them, and then with another value for it, in case its own is the default."""
    copied = without(fields, [place])
    yield copied
    value = _section_of(fields, place)[place[-1]]
    if isinstance(value, int | float | str):
        copied = copy.deepcopy(copied)
        _section_of(copied, place)[place[-1]] = not value if isinstance(value, bool) else value * 2 or 1
        yield copied


def _section_of(fields: Any, place: Place) -> Any:
    for name in place[:-1]:
        fields = fields[name]
    return fields


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """It would log complaints about configs that the user never wrote."""
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(level)
