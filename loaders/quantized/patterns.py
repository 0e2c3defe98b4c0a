"""The names and patterns by which a quantization_config picks layers.

A mixture has tens of thousands of layers and its config may list thousands, so none is tried against all.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from functools import lru_cache
from typing import Self

from loaders.errors import CheckpointError

_TOWERS = r"(vision_tower|vision_model|visual|multi_modal_projector)\."
# Each is tried on the names that those before it gave.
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
# In these, every number is a part of each name that matches.
_PLAIN_REGEX = re.compile(r"(?:[\w^$]|\\\.|\.[*+]?)*")
_PLAIN_GLOB = re.compile(r"[^\[]*")


def spellings(layer: str) -> list[str]:
    """A layer's name, and then those that it has in other versions of transformers.

    A tool's config has the names of the model in memory, while the tensors are saved under older ones.
    """
    stack, mark, expert = layer.partition(".experts.")  # all of a layer's experts are respelt alike
    return [name + expert for name in _spellings(stack + mark)]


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
    """Names of modules, each of which may leave out the modules around it."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._by_first_part: dict[str, set[int]] = defaultdict(set)  # how many parts such names have
        self._names = {tuple(name.split(".")) for name in names}
        for parts in self._names:
            self._by_first_part[parts[0]].add(len(parts))

    def hold(self, names: Sequence[str]) -> bool:
        """Whether a layer with any of these `names` is one of the modules, or lies within one."""
        for name in names:
            parts = tuple(name.split("."))
            for start, first in enumerate(parts):
                lengths = self._by_first_part.get(first, ())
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
            patterns._add(index, regex, regex if _PLAIN_REGEX.fullmatch(regex) else "")
        return patterns

    @classmethod
    def of_globs(cls, globs: Iterable[str]) -> Self:
        patterns = cls()
        for index, glob in enumerate(globs):
            patterns._add(index, translate(glob), glob if _PLAIN_GLOB.fullmatch(glob) else "")
        return patterns

    def first_match(self, names: Sequence[str]) -> int | None:
        """The index of the first pattern that matches any of a layer's `names`, which share their numbers."""
        if not self._by_numbers:
            return None
        candidates = (each for key in _keys(names[0]) for each in self._by_numbers.get(key, ()))
        return min((index for index, pattern in candidates if any(map(pattern.match, names))), default=None)

    def _add(self, index: int, regex: str, plain_text: str) -> None:
        try:
            pattern = re.compile(regex)
        except re.error as error:
            raise CheckpointError(f"quantization_config has the bad pattern {regex!r}: {error}") from None
        # Two numbers tell a layer and an expert.
        self._by_numbers[tuple(_NUMBER.findall(plain_text)[:2])].append((index, pattern))


def _keys(name: str) -> Iterator[tuple[str, ...]]:
    """Every key under which a pattern that matches `name` can be filed. It may match a part of a number."""
    numbers = {
        number[start:stop]
        for number in _NUMBER.findall(name)
        for start in range(len(number))
        for stop in range(start + 1, len(number) + 1)
    }
    yield ()
    for first in numbers:
        yield (first,)
        yield from ((first, second) for second in numbers)
