"""How a model is spoken to, which each live adapter may have changed."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from zoo.checkpoint.prompt_files import PromptFiles
from zoo.text.prompts import PromptReader


class Prompting:
    """`reader` has the tokenizer and its chat template. `changes` are those of `generation_config=`."""

    def __init__(self, reader: PromptReader, files: PromptFiles, changes: Mapping[str, Any]) -> None:
        self.reader, self.files, self._changes = reader, files, changes

    @property
    def generation(self) -> dict[str, Any]:
        """The generation config, with the stop tokens."""
        self.files.require_generation_config(self._changes, "generation")
        return self.files.generation


class Promptings:
    """The model's `own`, and one for each adapter, which lives as long as the adapter's files do."""

    def __init__(
        self, family: Any, reader: PromptReader, files: PromptFiles, changes: Mapping[str, Any]
    ) -> None:
        self._family = family
        self.own = Prompting(reader, files, changes)
        self._changes = changes
        self._others: WeakKeyDictionary[PromptFiles, Prompting] = WeakKeyDictionary()

    def of(self, files: PromptFiles) -> Prompting:
        if files is self.own.files:
            return self.own
        if files not in self._others:
            changed = PromptFiles(files.text, files.generation | dict(self._changes))
            self._others[files] = Prompting(self._reader(files), changed, self._changes)
        return self._others[files]

    def _reader(self, files: PromptFiles) -> PromptReader:
        """A tokenizer is large, and most adapters of one model have the same, so they share it."""
        for known in [self.own, *self._others.values()]:
            if known.files.has_text_of(files):
                return known.reader
        family = self._family
        return PromptReader(family, files.tokenizer(family), self.own.reader.max_length)
