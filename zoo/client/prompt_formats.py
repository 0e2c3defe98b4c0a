"""A model's tokenizer, chat template and generation config. Each live adapter may bring its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.prompt_files import PromptFiles
from zoo.text.prompts import PromptReader


@dataclass(frozen=True, eq=False)
class PromptFormat:
    reader: PromptReader  # with the tokenizer and its chat template
    files: PromptFiles
    overrides: Mapping[str, Any]  # the caller's `generation_config=`, which `files` include

    @property
    def generation(self) -> dict[str, Any]:
        """The generation config, with the stop tokens."""
        self.files.require_generation_config(self.overrides, "generation")
        return self.files.generation


class PromptFormats:
    """The model's `default` format, and one for each adapter, which lives as long as the adapter's files."""

    def __init__(self, checkpoint: Checkpoint, max_length: int) -> None:
        self._family = checkpoint.family
        self._max_length = max_length
        self._overrides = checkpoint.generation_changes
        self._by_files: WeakKeyDictionary[PromptFiles, PromptFormat] = WeakKeyDictionary()

        # The program may change these two, and a save then writes them as they are.
        self.tokenizer = checkpoint.tokenizer()
        self.generation = checkpoint.generation_fields() | self._overrides
        reader = PromptReader(self._family, self.tokenizer, max_length)
        files = replace(checkpoint.prompt_files, generation=self.generation)
        self.default = PromptFormat(reader, files, self._overrides)

    def of(self, files: PromptFiles) -> PromptFormat:
        if files is self.default.files:
            return self.default
        if files not in self._by_files:
            overridden = PromptFiles(files.text, files.generation | dict(self._overrides))
            self._by_files[files] = PromptFormat(self._reader(files), overridden, self._overrides)
        return self._by_files[files]

    def _reader(self, files: PromptFiles) -> PromptReader:
        """A tokenizer is large, and most adapters of one model have the same, so they share it."""
        for known in [self.default, *self._by_files.values()]:
            if known.files.has_text_of(files):
                return known.reader
        return PromptReader(self._family, files.tokenizer(self._family), self._max_length)
