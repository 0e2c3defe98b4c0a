"""A transformers tokenizer around a vocabulary that its own library runs: SentencePiece or tiktoken.

transformers' backends for these files do not serve. `SentencePieceBackend` decodes a byte token as its name,
such as `<0x0A>`, and strips the text. `MistralCommonBackend` reads `[INST]` in a rendered chat as plain text.
"""

from collections.abc import Mapping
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
        added_tokens = _added_tokens(vocabulary, settings, files)
        self.special_ids = {token for token, entry in added_tokens.items() if entry.special}

        self.prefix_ids: list[int] = []  # these go before each plain text
        self.suffix_ids: list[int] = []  # and these after it
        named_tokens = {}
        if vocabulary.bos is not None:
            named_tokens["bos_token"] = added_tokens[vocabulary.bos]
            if settings.get("add_bos_token"):
                self.prefix_ids = [vocabulary.bos]
        if vocabulary.stops:
            eos = vocabulary.stops[0]
            named_tokens["eos_token"] = added_tokens[eos]
            if settings.get("add_eos_token"):
                self.suffix_ids = [eos]

        template = settings.get("chat_template")
        if files.has("chat_template.jinja"):
            template = files.read("chat_template.jinja").decode("utf-8-sig")
        super().__init__(
            added_tokens_decoder=added_tokens,
            chat_template=template,
            name_or_path=str(files.path),
            **named_tokens,
        )

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary.pieces)

    def get_vocab(self) -> dict[str, int]:
        return self.piece_ids | self.added_tokens_encoder

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        """Each text of a pair gets its own BOS and EOS, as in Llama. The base class has no such pattern."""
        ids = [*self.prefix_ids, *token_ids_0, *self.suffix_ids]
        if token_ids_1 is not None:
            ids += [*self.prefix_ids, *token_ids_1, *self.suffix_ids]
        return ids

    def get_special_tokens_mask(
        self,
        token_ids_0: list[int],
        token_ids_1: list[int] | None = None,
        already_has_special_tokens: bool = False,
    ) -> list[int]:
        """1 for each token that `build_inputs_with_special_tokens` adds, and 0 for the others."""
        if already_has_special_tokens:
            return super().get_special_tokens_mask(token_ids_0, token_ids_1, already_has_special_tokens=True)
        mask = []
        for ids in (token_ids_0, token_ids_1):
            if ids is not None:
                mask += [1] * len(self.prefix_ids) + [0] * len(ids) + [1] * len(self.suffix_ids)
        return mask

    def token_bytes(self, min_count: int) -> list[bytes]:
        """Each token's bytes, for llguidance, padded with empty ones to at least `min_count` tokens.

        An added token begins with 0xFF, by which llguidance knows a special token.
        """
        pieces = [self.vocabulary.bytes_of(token) for token in range(self.vocab_size)]
        last_added = max(self.added_tokens_decoder, default=0)
        count = max(min_count, len(self), last_added + 1)
        pieces += [b""] * (count - len(pieces))
        for token, entry in self.added_tokens_decoder.items():
            pieces[token] = b"\xff" + entry.content.encode()
        return pieces

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        ids = self.convert_tokens_to_ids(tokens)
        return self._decode(ids)

    def _tokenize(self, text: str, **options: Any) -> list[str]:
        return [self.vocabulary.pieces[token] for token in self.vocabulary.encode(text)]

    def _convert_token_to_id(self, token: str) -> int | None:
        return self.piece_ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        # A model may have more rows than its tokenizer has tokens.
        return self.vocabulary.pieces[index] if index < self.vocab_size else ""

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **options: Any) -> str:
        """The library decodes each run of ordinary tokens. The others are written as their names."""
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        if skip_special_tokens:
            ids = [token for token in ids if token not in self.special_ids]
        texts = []
        for is_ordinary, run in groupby(ids, self._is_ordinary):
            if is_ordinary:
                texts.append(self.vocabulary.decode(list(run)))
            else:
                texts += self.convert_ids_to_tokens([token for token in run if token is not None])
        return "".join(texts)

    def _is_ordinary(self, token: int | None) -> bool:
        """`token` is None for a piece that `convert_tokens_to_ids` did not know."""
        return token is not None and token not in self.special_ids and token < self.vocab_size


def _added_tokens(vocabulary: Vocabulary, settings: Mapping[str, Any], files: Files) -> dict[int, AddedToken]:
    """The vocabulary's special tokens, then those of the checkpoint's files, which may rename a piece."""
    added_tokens = {
        token: AddedToken(vocabulary.pieces[token], special=True) for token in vocabulary.specials
    }
    special_names = settings.get("additional_special_tokens") or []
    for content, token in files.object("added_tokens.json").items():
        added_tokens[token] = AddedToken(content, special=content in special_names)
    for token, entry in (settings.get("added_tokens_decoder") or {}).items():
        options = {name: bool(entry.get(name)) for name in ("special", "lstrip", "rstrip")}
        added_tokens[int(token)] = AddedToken(entry["content"], **options)
    return added_tokens
