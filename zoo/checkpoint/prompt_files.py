"""A model's tokenizer, templates and generation config, and what an adapter makes of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loaders.files import companions
from loaders.files.companions import TextFiles
from loaders.files.folder import Folder
from zoo.definition.family import Family
from zoo.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class PromptFiles:
    text: TextFiles | None  # None for random weights
    generation: dict[str, Any]

    def tokenizer(self, family: Family) -> Tokenizer | None:
        """A new one, which reads the files as they were at loading."""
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
        """Offline it may be absent. Stop tokens among the caller's `changes` then stand in for it."""
        if self.text and "eos_token_id" not in changes:
            self.text.require([companions.GENERATION], purpose)

    def with_adapter(self, folder: Folder, family: Family) -> "PromptFiles":
        """What the adapter in `folder` was trained with, as far as it has files of its own."""
        own = companions.text_files(folder)
        generation = self.generation | own.object(companions.GENERATION)
        if generation.get("eos_token_id") is None:
            generation["eos_token_id"] = self.generation.get("eos_token_id")
        adapted = PromptFiles(self.text and self.text.replaced_by(own), generation)
        # Other trainers save no generation config, and show a new end of answers only in the tokenizer.
        if (
            self.text
            and not own.has(companions.GENERATION)
            and _end_text(own) not in (None, _end_text(self.text))
        ):
            adapted._stop_at_end_of_text(family)
        return adapted

    def _stop_at_end_of_text(self, family: Family) -> None:
        tokenizer = self.tokenizer(family)
        if tokenizer is None or not tokenizer.present:
            return
        stored = self.generation["eos_token_id"]
        stops = [stored] if isinstance(stored, int) else list(stored or ())
        end = tokenizer.backend.eos_token_id
        if end is not None and end not in stops:
            self.generation["eos_token_id"] = [*stops, end]


def _end_text(files: TextFiles) -> str | None:
    token = files.object("tokenizer_config.json").get("eos_token")
    return token.get("content") if isinstance(token, dict) else token
