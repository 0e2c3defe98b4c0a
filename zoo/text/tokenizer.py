"""A checkpoint's tokenizer, read without running its code."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from loaders.files import CheckpointError

Messages = Sequence[Mapping[str, Any]]
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model")


class Tokenizer:
    """Reads its files when first used, since a caller with token ids needs none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def present(self) -> bool:
        return any((self.folder / name).is_file() for name in _VOCABULARIES)

    @cached_property
    def backend(self) -> Any:
        """The transformers tokenizer."""
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # a damaged file can raise anything
            raise CheckpointError(f"the tokenizer in {self.folder} cannot be read: {error}") from error

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with the special tokens that the model expects around a plain text."""
        return self.backend(list(texts), verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def chat(self, messages: Messages, reply: bool = True) -> list[int] | Mapping[str, Any]:
        """A conversation as a prompt, which if `reply` ends where the assistant's next turn begins."""
        from jinja2 import TemplateError

        if not self.backend.chat_template:
            raise ValueError(f"the tokenizer in {self.folder} has no chat template")
        try:
            text = self.backend.apply_chat_template(messages, add_generation_prompt=reply, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from None
        # The template writes any special tokens itself.
        return self.backend(text, add_special_tokens=False, verbose=False)["input_ids"]
