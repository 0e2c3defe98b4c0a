"""A transformers tokenizer around a vocabulary that is read with its own library."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from transformers import AddedToken, PreTrainedTokenizer

from loaders.files.folder import Files
from loaders.formats.vocabularies import Vocabulary


class NativeTokenizer(PreTrainedTokenizer):
    """Text between added tokens is encoded by the library alone, so its ids are exactly the library's.

    `settings` are the fields of a `tokenizer_config.json`.
    """

    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocabulary: Vocabulary, settings: Mapping[str, Any], files: Files) -> None:
        self.vocabulary = vocabulary
        self.piece_ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
        added = {token: AddedToken(vocabulary.pieces[token], special=True) for token in vocabulary.specials}
        added |= dict(_added_tokens(settings, files))
        self.skipped = {token for token, entry in added.items() if entry.special}
        ends = {"bos_token": vocabulary.bos, "eos_token": next(iter(vocabulary.stops), None)}
        self.before = [vocabulary.bos] if settings.get("add_bos_token") and vocabulary.bos is not None else []
        self.after = vocabulary.stops[:1] if settings.get("add_eos_token") else []
        template = settings.get("chat_template")
        if files.has("chat_template.jinja"):
            template = files.read("chat_template.jinja").decode("utf-8-sig")
        super().__init__(
            added_tokens_decoder=added,
            chat_template=template,
            name_or_path=str(files.path),
            **{name: added[token] for name, token in ends.items() if token in added},
        )

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary.pieces)

    def get_vocab(self) -> dict[str, int]:
        return self.piece_ids | self.added_tokens_encoder

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        texts = [token_ids_0] if token_ids_1 is None else [token_ids_0, token_ids_1]
        return [token for ids in texts for token in (*self.before, *ids, *self.after)]

    def token_bytes(self, least: int) -> list[bytes]:
        """Those of at least `least` tokens. llguidance knows a special one by its first byte, 0xFF."""
        tokens = [self.vocabulary.bytes_of(token) for token in range(self.vocab_size)]
        tokens += [b""] * (max(least, len(self), max(self.added_tokens_decoder, default=0) + 1) - len(tokens))
        for token, entry in self.added_tokens_decoder.items():
            tokens[token] = b"\xff" + entry.content.encode()
        return tokens

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def _tokenize(self, text: str, **options: Any) -> list[str]:
        return [self.vocabulary.pieces[token] for token in self.vocabulary.encode(text)]

    def _convert_token_to_id(self, token: str) -> int | None:
        return self.piece_ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        # A model may have more rows than its tokenizer has tokens.
        return self.vocabulary.pieces[index] if index < self.vocab_size else ""

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **options: Any) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        kept = (token for token in ids if not (skip_special_tokens and token in self.skipped))
        runs = groupby(kept, lambda token: token is None or token in self.skipped or token >= self.vocab_size)
        return "".join(
            "".join(self.convert_ids_to_tokens([token for token in run if token is not None]))
            if spelt
            else self.vocabulary.decode(list(run))
            for spelt, run in runs
        )


def _added_tokens(settings: Mapping[str, Any], files: Files) -> Iterator[tuple[int, AddedToken]]:
    """Tokens beyond the vocabulary, and new names for some within it."""
    specials = settings.get("additional_special_tokens") or []
    for content, token in files.object("added_tokens.json").items():
        yield token, AddedToken(content, special=content in specials)
    for token, entry in (settings.get("added_tokens_decoder") or {}).items():
        options = {name: bool(entry.get(name)) for name in ("special", "lstrip", "rstrip")}
        yield int(token), AddedToken(entry["content"], **options)
