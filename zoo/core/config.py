"""Typed reads of a checkpoint's config."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

# Far above any real model, and low enough that a damaged config is refused before it costs anything.
_COUNT_LIMIT = 4096
_COUNTS = ("layers", "layer", "heads", "head", "experts", "depth")
_SIZE_LIMIT = 2**27


class Read(NamedTuple):
    """That a field was read, and what it held. Its section is left out, since families rearrange those."""

    name: str
    value: str

    @classmethod
    def of(cls, name: str, value: Any) -> "Read":
        whole = isinstance(value, float) and value.is_integer()
        return cls(name, repr(int(value) if whole else value))


_recording: ContextVar[set[Read] | None] = ContextVar("recording", default=None)


@contextmanager
def recorded_reads() -> Iterator[set[Read]]:
    """Gathers the reads of all the configs that are made meanwhile."""
    reads: set[Read] = set()
    token = _recording.set(reads)
    try:
        yield reads
    finally:
        _recording.reset(token)


class Config:
    """A config's fields. A null one counts as absent, and a read with no default requires its field."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = dict(fields)
        shared = _recording.get()
        self.reads: set[Read] = set() if shared is None else shared  # its sections add theirs

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        self._note(name, value)
        return default if value is None else value

    def size(self, name: str, default: int | None = None) -> int:
        value = self._typed(name, default, (int,), "a whole number")
        limit = _COUNT_LIMIT if name.endswith(_COUNTS) else _SIZE_LIMIT
        if not 1 <= value <= limit:
            raise ValueError(f"the config's {name} is {value}, but must be from 1 to {limit}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._typed(name, default, (int, float), "a number")
        if not 0 <= value < 1e38 or math.isnan(value):
            raise ValueError(f"the config's {name} is {value}, but must be finite and not negative")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        return self._typed(name, default, (bool,), "true or false")

    def is_on(self, name: str) -> bool:
        """A flag that is true if absent. A null is false, since transformers tests the value as it stands."""
        return self.flag(name, name not in self.fields)

    def text(self, name: str, default: str | None = None) -> str:
        return self._typed(name, default, (str,), "a string")

    def section(self, name: str) -> "Config":
        """A nested config, which is empty if absent."""
        fields = self.fields.get(name)
        # Taking a section reads none of its fields.
        section = Config(fields if type(fields) is dict else self._typed(name, {}, (dict,), "an object"))
        section.reads = self.reads
        return section

    def refuse(self, *names: str) -> None:
        """Refuse fields that would change the maths in ways that are not built."""
        for name in names:
            if self.get(name):
                raise ValueError(f"the config's {name}={self.get(name)!r} is not supported")

    def require(self, name: str, value: Any) -> None:
        """Refuse a field that has any but the one value that is built."""
        if (found := self.get(name, value)) != value:
            raise ValueError(f"the config's {name} is {found!r:.80}, but only {value!r} is supported")

    def kinds(self, name: str, layers: int, known: tuple[str, ...]) -> list[str]:
        """A list that gives each layer one of the `known` kinds."""
        kinds = self.get(name)
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise ValueError(f"the config's {name} is {kinds!r:.80}, but must list {layers} layers")
        for kind in kinds:
            if kind not in known:
                raise ValueError(f"the config's {name} holds {kind!r}, which is not supported")
        return kinds

    def check_counts(self) -> None:
        """Refuse absurd counts, in nested configs too, before anything loops over them."""
        for name, value in self.fields.items():
            if isinstance(value, dict):
                Config(value).check_counts()
            elif str(name).endswith(_COUNTS) and type(value) is int and value > _COUNT_LIMIT:
                self.size(name)

    def check_dtypes(self) -> None:
        """Refuse a dtype that torch lacks, in nested configs too. transformers would not name the field."""
        for name, value in self.fields.items():
            if name not in ("dtype", "torch_dtype"):
                if isinstance(value, dict) and name in ("text_config", "vision_config"):
                    Config(value).check_dtypes()
            elif value is not None and not _is_dtype(value):
                raise ValueError(
                    f"the config's {name} is {value!r:.80}, but must be a dtype such as 'bfloat16'"
                )

    def _note(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for inner in value.items():
                self._note(*inner)
        else:
            self.reads.add(Read.of(name, value))

    def _typed(self, name: str, default: Any, types: tuple[type, ...], kind: str) -> Any:
        value = self.get(name, default)
        if value is None:
            raise ValueError(f"the config lacks {name}")
        if type(value) not in types:
            raise ValueError(f"the config's {name} is {value!r}, but must be {kind}")
        return value


def _is_dtype(value: Any) -> bool:
    if isinstance(value, dict):  # one for each part of the model
        return all(map(_is_dtype, value.values()))
    return isinstance(vars(torch).get(str(value).removeprefix("torch.")), torch.dtype)
