"""The names and patterns by which a quantization_config picks layers.

A mixture of experts has tens of thousands of layers, and its config may list thousands of names. Both
classes here therefore keep an index, so that no layer is tried against the whole list.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import combinations
from typing import Self

from loaders.errors import CheckpointError

_TOWERS = r"(vision_tower|vision_model|visual|multi_modal_projector)\."
# Each respelling is also tried on the names that those before it gave.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^model\.language_model\.", "language_model.model."),
        (r"^language_model\.model\.", "model."),
        (r"^model\.(?=layers\.|embed_tokens)", "model.language_model."),
        (r"^language_model\.lm_head", "lm_head"),
        (r"^lm_head", "language_model.lm_head"),
        (rf"^model\.(?={_TOWERS})", ""),
        (r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model."),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        (rf"^(?={_TOWERS})", "model."),
        (r"\.block_sparse_moe\.", ".mlp."),
    )
]
_NUMBER = re.compile(r"[0-9]+")
# A pattern of these plain kinds matches only names that contain every number that the pattern contains.
_PLAIN_REGEX = re.compile(r"(?:[\w^$]|\\\.|\.[*+]?)*")
_PLAIN_GLOB = re.compile(r"[^\[]*")


def spellings(layer: str) -> list[str]:
    """A layer's name, and then those that it has in other versions of transformers.

    A tool's config has the names of the model in memory, while the tensors are saved under older ones.
    """
    # All of a layer's experts are respelt alike, so the cached part ends before the expert's number.
    module, separator, expert = layer.partition(".experts.")
    return [name + expert for name in _spellings(module + separator)]


@lru_cache(maxsize=1024)
def _spellings(layer: str) -> tuple[str, ...]:
    names = [layer]
    for pattern, replacement in _RESPELLINGS:
        for name in tuple(names):
            respelt = pattern.sub(replacement, name)
            if respelt not in names:
                names.append(respelt)
    return tuple(names)


class Modules:
    """A list of modules. Each name may leave out outer modules, as "mlp.gate" or "layers.1" does."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = {tuple(name.split(".")) for name in names}
        self._lengths_by_first_part: dict[str, set[int]] = defaultdict(set)
        for parts in self._names:
            self._lengths_by_first_part[parts[0]].add(len(parts))

    def include(self, names: Sequence[str]) -> bool:
        """Whether a layer with any of these `names` is one of the modules, or lies within one."""
        for name in names:
            parts = tuple(name.split("."))
            for start, first in enumerate(parts):
                lengths = self._lengths_by_first_part.get(first, ())
                if any(parts[start : start + length] in self._names for length in lengths):
                    return True
        return False


class Patterns:
    """Patterns that match from the start of a name. Each is filed under the numbers that it requires."""

    def __init__(self) -> None:
        self._by_numbers: dict[tuple[str, ...], list[tuple[int, re.Pattern[str]]]] = defaultdict(list)

    @classmethod
    def of_regexes(cls, regexes: Iterable[str]) -> Self:
        patterns = cls()
        for index, regex in enumerate(regexes):
            numbers = _NUMBER.findall(regex) if _PLAIN_REGEX.fullmatch(regex) else []
            patterns._add(index, regex, numbers)
        return patterns

    @classmethod
    def of_globs(cls, globs: Iterable[str]) -> Self:
        patterns = cls()
        for index, glob in enumerate(globs):
            numbers = _NUMBER.findall(glob) if _PLAIN_GLOB.fullmatch(glob) else []
            patterns._add(index, translate(glob), numbers)
        return patterns

    def first_match(self, names: Sequence[str]) -> int | None:
        """The index of the first pattern that matches any of a layer's `names`, which share their numbers."""
        if not self._by_numbers:
            return None
        matching = []
        for numbers in _index_keys(names[0]):
            for index, pattern in self._by_numbers.get(numbers, ()):
                if any(map(pattern.match, names)):
                    matching.append(index)
        return min(matching, default=None)

    def _add(self, index: int, regex: str, required_numbers: list[str]) -> None:
        try:
            pattern = re.compile(regex)
        except re.error as error:
            raise CheckpointError(f"quantization_config has the bad pattern {regex!r}: {error}") from None
        # The first two numbers are enough to tell a layer and an expert.
        self._by_numbers[tuple(required_numbers[:2])].append((index, pattern))


def _index_keys(name: str) -> Iterator[tuple[str, ...]]:
    """Every key under which a pattern that matches `name` can be filed."""
    numbers = set()
    # A pattern such as ".*1.*" matches a part of a number, so every run of digits within one counts.
    for number in _NUMBER.findall(name):
        for start, stop in combinations(range(len(number) + 1), 2):
            numbers.add(number[start:stop])
    yield ()
    for first in numbers:
        yield (first,)
        for second in numbers:
            yield first, second
