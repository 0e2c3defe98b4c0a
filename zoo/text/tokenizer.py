"""A checkpoint's tokenizer, read without running its code."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from loaders.files import companions
from loaders.files.companions import TextFiles
from loaders.files.folder import Folder
from loaders.formats.vocabularies import read_vocabulary, vocabulary_file
from zoo.text.replies.reply import ReplyFormat

Messages = Sequence[Mapping[str, Any]]
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "sentencepiece.bpe.model")


class Tokenizer:
    """Parses its files when first used, since a caller with token ids needs none.

    `adds_bos` holds for a bare vocabulary file, unless a `tokenizer_config.json` says otherwise.
    """

    def __init__(self, folder: Path, adds_bos: bool = True) -> None:
        self.folder, self.adds_bos = folder, adds_bos
        self._as_read: tuple[Any, Any] | None = None  # the template and the tokens, once `backend` is open

    @cached_property
    def files(self) -> TextFiles:
        """The folder's files, in memory. `zoo.load` sets them to those that came with the weights."""
        folder = Folder(self.folder)
        names = companions.present(folder, (*companions.ALL, "config.json"))
        return TextFiles(self.folder, companions.contents(folder, names))

    @cached_property
    def present(self) -> bool:
        return any(map(self.files.has, _VOCABULARIES)) or vocabulary_file(self.files) is not None

    @property
    def stop_ids(self) -> list[int]:
        """Tokens that end an answer, though the generation config may not list them."""
        return []

    def settings(self) -> dict[str, Any]:
        """The fields of `tokenizer_config.json`."""
        return {"add_bos_token": self.adds_bos} | self.files.object("tokenizer_config.json")

    @cached_property
    def backend(self) -> Any:
        """The transformers tokenizer."""
        self.files.require(companions.TOKENIZER, "the tokenizer")
        try:
            backend = self._open()
        except Exception as error:  # a damaged file can raise anything
            raise CheckpointError(f"the tokenizer in {self.folder} cannot be read: {error}") from error
        self._as_read = (copy.copy(backend.chat_template), _tokens(backend))
        return backend

    @property
    def has_new_template(self) -> bool:
        """Whether the program has given `backend` another chat template than that of the files."""
        return self._as_read is not None and self.backend.chat_template != self._as_read[0]

    @property
    def has_new_tokens(self) -> bool:
        """Whether the program has added tokens to `backend`, or named other special ones."""
        return self._as_read is not None and _tokens(self.backend) != self._as_read[1]

    @property
    def template_text(self) -> str:
        """The chat template's source, or that of all of them."""
        self._require_template()
        return str(self.backend.chat_template or "")

    @cached_property
    def replies(self) -> ReplyFormat:
        return ReplyFormat(self.backend, self.template_text)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with the special tokens that the model expects around a plain text."""
        return self.backend(list(texts), verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode(ids, skip_special_tokens=True)

    @cached_property
    def _decode(self) -> Callable[..., str]:
        """A stream decodes at every token, and transformers' checks cost five times what decoding does."""
        from transformers import PreTrainedTokenizerFast

        kind = type(self.backend)
        if (kind.decode, kind._decode) == (PreTrainedTokenizerFast.decode, PreTrainedTokenizerFast._decode):
            return self.backend.backend_tokenizer.decode
        return partial(self.backend.decode, clean_up_tokenization_spaces=False)

    def chat(self, messages: Messages, reply: bool = True, **variables: Any) -> list[int] | Mapping[str, Any]:
        """A conversation as a prompt, which if `reply` ends where the assistant's next turn begins.

        `variables`, such as `tools`, go to the template.
        """
        text = self.render(messages, reply, **variables)
        # The template writes any special tokens itself.
        return self.backend(text, add_special_tokens=False, verbose=False)["input_ids"]

    def render(self, messages: Messages, reply: bool, **variables: Any) -> str:
        """The text that `chat` tokenises."""
        from jinja2 import TemplateError

        self._require_template()
        if not self.backend.chat_template:
            raise ValueError(f"the tokenizer in {self.folder} has no chat template")
        try:
            return self.backend.apply_chat_template(
                messages, add_generation_prompt=reply, tokenize=False, **variables
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from None

    def _require_template(self) -> None:
        if not self.has_new_template:
            self.files.require(["*.jinja", "*/*.jinja"], "a conversation")

    def _open(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
        from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

        from zoo.text.tokenization.native import NativeTokenizer

        settings = self.settings()
        named = settings.get("tokenizer_class")
        is_own_class = named and not any(map(tokenizer_class_from_name, [named, named.removesuffix("Fast")]))
        is_bare = not named and not any(map(self.files.has, _VOCABULARIES))
        if (is_own_class or is_bare) and (file := vocabulary_file(self.files)):
            return NativeTokenizer(read_vocabulary(self.files, file), settings, self.files)
        with self.files.on_disk() as folder:
            if is_own_class and self.files.has("tokenizer.json"):
                tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            else:
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.name_or_path = str(self.folder)
        return tokenizer


def _tokens(backend: Any) -> tuple[dict[str, Any], dict[str, int]]:
    return dict(backend.special_tokens_map), dict(backend.added_tokens_encoder)
