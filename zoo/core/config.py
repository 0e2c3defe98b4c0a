"""A model's config, as a family reads it.

Every read is recorded, so that a load can refuse a field which would change the maths and went unread.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from loaders.files.fields import Fields

# These limits are far above any real model, and low enough to refuse a damaged config before it costs much.
_COUNT_LIMIT = 4096
_SIZE_LIMIT = 2**27
_NUMBER_LIMIT = 1e38  # near the largest float32
_COUNT_SUFFIXES = ("layers", "layer", "heads", "head", "experts", "depth")


class Read(NamedTuple):
    """That a field was read, and what it held. Its section is left out, since families rearrange sections."""

    name: str
    value: str  # the repr, because a list cannot be hashed

    @classmethod
    def of(cls, name: str, value: Any) -> "Read":
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # 2.0 and 2 are the same setting
        return cls(name, repr(value))


_shared_reads: ContextVar[set[Read] | None] = ContextVar("shared_reads", default=None)


@contextmanager
def recording_reads(reads: set[Read]) -> Iterator[None]:
    """Every config that is made within the block adds its reads to `reads`, for as long as it lives."""
    token = _shared_reads.set(reads)
    try:
        yield
    finally:
        _shared_reads.reset(token)


class Config(Fields):
    """A config's fields. A null one counts as absent, and a read with no default requires its field."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        shared_reads = _shared_reads.get()
        self.reads: set[Read] = set() if shared_reads is None else shared_reads

    def size(self, name: str, default: int | None = None) -> int:
        value = self.typed(name, default, (int,), "a whole number")
        limit = _COUNT_LIMIT if name.endswith(_COUNT_SUFFIXES) else _SIZE_LIMIT
        if not 1 <= value <= limit:
            raise _wrong_value(name, value, f"from 1 to {limit}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.typed(name, default, (int, float), "a number")
        if not 0 <= value < _NUMBER_LIMIT:  # a NaN fails the comparison too
            raise _wrong_value(name, value, "finite and not negative")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        """A null gives the default, since transformers writes one for each flag that is unset."""
        return self.typed(name, default, (bool,), "true or false")

    def is_on(self, name: str) -> bool:
        """A flag that is true if absent. A null is false, since transformers tests the value as it stands."""
        return super().flag(name, default=True)

    def section(self, name: str) -> "Config":
        """A nested config, which is empty if absent. Its reads are recorded with this config's."""
        fields = self.fields.get(name)
        if type(fields) is not dict:  # `typed` would record every field of a dict as read
            fields = self.typed(name, {}, (dict,), "an object")
        section = Config(fields)
        section.reads = self.reads
        return section

    def refuse(self, *names: str) -> None:
        """Refuse fields that would change the maths in ways that are not built."""
        for name in names:
            if value := self.get(name):
                raise ValueError(f"the config's {name}={value!r} is not supported")

    def require(self, name: str, value: Any) -> None:
        """Refuse a field that has any but the one value that is built."""
        actual = self.get(name, value)
        if actual != value:
            raise ValueError(f"the config's {name} is {actual!r:.80}, but only {value!r} is supported")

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
            elif str(name).endswith(_COUNT_SUFFIXES) and type(value) is int and value > _COUNT_LIMIT:
                raise _wrong_value(name, value, f"from 1 to {_COUNT_LIMIT}")

    def check_dtypes(self) -> None:
        """Refuse a dtype that torch lacks, in nested configs too. transformers would not name the field."""
        for name, value in self.fields.items():
            if name in ("dtype", "torch_dtype") and value is not None and not _is_dtype(value):
                raise self.wrong(name, "a dtype such as 'bfloat16'")
            if name in ("text_config", "vision_config") and isinstance(value, dict):
                Config(value).check_dtypes()

    def lacking(self, name: str) -> Exception:
        return ValueError(f"the config lacks {name}")

    def wrong(self, name: str, wanted: str) -> Exception:
        return _wrong_value(name, self.fields.get(name), wanted)

    def _record_read(self, name: str) -> None:
        super()._record_read(name)
        self.reads.update(_reads_of(name, self.fields.get(name)))


def _reads_of(name: str, value: Any) -> Iterator[Read]:
    """Reading a whole object counts as reading each field within it."""
    if isinstance(value, dict):
        for inner_name, inner_value in value.items():
            yield from _reads_of(inner_name, inner_value)
    else:
        yield Read.of(name, value)


def _wrong_value(name: str, value: Any, wanted: str) -> ValueError:
    return ValueError(f"the config's {name} is {value!r:.80}, but must be {wanted}")


def _is_dtype(value: Any) -> bool:
    if isinstance(value, dict):  # one dtype for each part of the model
        return all(map(_is_dtype, value.values()))
    name = str(value).removeprefix("torch.")
    return isinstance(vars(torch).get(name), torch.dtype)
