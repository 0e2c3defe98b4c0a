"""A model's tokenizer, templates and generation config, and how an adapter's own replace them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loaders.files import companions
from loaders.files.companions import TextFiles
from loaders.files.folder import Folder
from zoo.definition.family import Family
from zoo.text.stop_texts import stop_list
from zoo.text.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class PromptFiles:
    """What it takes to turn a prompt into tokens and to end its answer, held in memory."""

    text: TextFiles | None  # the files of the tokenizer, templates and processor, or None for random weights
    generation: dict[str, Any]  # the defaults of generation

    def tokenizer(self, family: Family) -> Tokenizer | None:
        """A new tokenizer, which reads the files as they were at loading."""
        if self.text is None:
            return None
        tokenizer = family.tokenizer(self.text.path)
        if tokenizer.folder == self.text.path:  # a user's family may take its tokenizer from elsewhere
            tokenizer.files = self.text
        return tokenizer

    def has_text_of(self, other: "PromptFiles") -> bool:
        """Whether one tokenizer would serve both."""
        if self.text is None or other.text is None:
            return self.text is other.text
        names = {*self.text.contents, *other.text.contents} - {companions.GENERATION}
        is_same = all(self.text.contents.get(name) == other.text.contents.get(name) for name in names)
        return is_same and self.text.absent == other.text.absent

    def require_generation_config(self, changes: Mapping[str, Any], purpose: str) -> None:
        """Refuse to go on if the file could not be downloaded, unless the `changes` give the stop tokens."""
        if self.text and "eos_token_id" not in changes:
            self.text.require([companions.GENERATION], purpose)

    def with_adapter(self, folder: Folder, family: Family) -> "PromptFiles":
        """The files that the adapter in `folder` was trained with: its own, and the base's for the rest."""
        adapter_files = companions.text_files(folder)
        generation = self.generation | adapter_files.object(companions.GENERATION)
        if generation.get("eos_token_id") is None:
            generation["eos_token_id"] = self.generation.get("eos_token_id")
        if self.text is None:
            return PromptFiles(None, generation)

        adapted = PromptFiles(self.text.replaced_by(adapter_files), generation)
        # Other trainers save no generation config, so a new EOS token shows only in their tokenizer.
        if not adapter_files.has(companions.GENERATION) and _has_new_eos(adapter_files, self.text):
            adapted._add_eos_to_stop_tokens(family)
        return adapted

    def _add_eos_to_stop_tokens(self, family: Family) -> None:
        tokenizer = self.tokenizer(family)
        if tokenizer is None or not tokenizer.present:
            return
        stop_ids = stop_list(self.generation["eos_token_id"])
        eos_id = tokenizer.backend.eos_token_id
        if eos_id is not None and eos_id not in stop_ids:
            self.generation["eos_token_id"] = [*stop_ids, eos_id]


def _has_new_eos(adapter_files: TextFiles, base_files: TextFiles) -> bool:
    return _eos_token(adapter_files) not in (None, _eos_token(base_files))


def _eos_token(files: TextFiles) -> str | None:
    token = files.object("tokenizer_config.json").get("eos_token")
    return token.get("content") if isinstance(token, dict) else token
