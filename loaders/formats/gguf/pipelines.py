"""A GGUF vocabulary in the form of the library that runs it: `tokenizer.json`, or SentencePiece's model.

Throughout, `prefix` and `suffix` are the special tokens that go before and after a plain text.
"""

import re
from collections import Counter
from typing import Any

from loaders.errors import CheckpointError
from loaders.formats.gguf.pre_tokenizers import PreTokenizer
from loaders.formats.gguf.vocabulary import PREFIX, TokenType, Vocabulary

Json = dict[str, Any]

_SPACE = "▁"  # how SentencePiece, and GGUF after it, spell a space
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# WordPiece makes an unknown token of a longer word, since its time grows with the length cubed.
_MAX_WORD_LENGTH = 512


def bpe_pipeline(
    vocabulary: Vocabulary, pre_tokenizer: PreTokenizer, prefix: list[int], suffix: list[int]
) -> Json:
    """The fields of `tokenizer.json` for BPE, over bytes or over characters."""
    splitters: list[Json] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    if pre_tokenizer.is_byte_level:
        normalizer = {"type": "NFC"} if pre_tokenizer.normalizes_to_nfc else None
        splitters.append(_BYTE_LEVEL)
        decoders = [*_added_token_respellings(vocabulary), _BYTE_LEVEL]
    else:
        normalizer = _replacement(" ", _SPACE)
        decoders = [_replacement(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]

    second_prefix = prefix
    if vocabulary.flag("add_sep_token") and "separator" in vocabulary.roles:
        second_prefix = [vocabulary.roles["separator"]]
    return _common_fields(vocabulary, prefix, second_prefix, suffix) | {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": decoders[0] if len(decoders) == 1 else {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "ignore_merges": pre_tokenizer.ignore_merges,
            "byte_fallback": not pre_tokenizer.is_byte_level,
            "vocab": _ids_in_use(vocabulary),
            "merges": _merges(vocabulary),
        },
    }


def wordpiece_pipeline(vocabulary: Vocabulary, prefix: list[int], suffix: list[int]) -> Json:
    """The fields of `tokenizer.json` for BERT's kind of vocabulary.

    GGUF marks the pieces that begin a word, where BERT marks those that continue one. So each word gets that
    mark before it is looked up.
    """
    lowercase = vocabulary.flag("normalizer.lowercase", True)
    word_marker = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": False}
    return _common_fields(vocabulary, prefix, second_prefix=[], suffix=suffix) | {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
            "strip_accents": vocabulary.flag("normalizer.strip_accents", lowercase),
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "BertPreTokenizer"}, word_marker]},
        "decoder": word_marker,
        "model": {
            "type": "WordPiece",
            "unk_token": vocabulary.tokens[vocabulary.roles["unknown"]],
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": _MAX_WORD_LENGTH,
            "vocab": _ids_in_use(vocabulary),
        },
    }


def sentencepiece_model(vocabulary: Vocabulary) -> bytes:
    """The contents of `tokenizer.model`."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    unknown = _unknown_id(vocabulary)
    bos = vocabulary.roles.get("bos", unknown)
    eos = vocabulary.roles.get("eos", unknown)
    scores = vocabulary.per_token("scores", 0.0, (float, int))
    model = ModelProto()
    for token, (text, token_type) in enumerate(_sentencepiece_pieces(vocabulary)):
        # SentencePiece wants exactly one unknown token, and takes only control tokens for BOS and EOS.
        if token == unknown:
            token_type = TokenType.UNKNOWN
        elif token_type == TokenType.UNKNOWN or token in (bos, eos):
            token_type = TokenType.CONTROL
        model.pieces.add(piece=text, score=scores[token], type=int(token_type))

    model.trainer_spec.model_type = TrainerSpec.BPE
    model.trainer_spec.byte_fallback = TokenType.BYTE in vocabulary.types
    model.trainer_spec.unk_id = unknown
    model.trainer_spec.unk_piece = model.pieces[unknown].piece
    model.trainer_spec.bos_piece = model.pieces[bos].piece
    model.trainer_spec.eos_piece = model.pieces[eos].piece
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.add_dummy_prefix = vocabulary.flag("add_space_prefix", True)
    return model.SerializeToString()


def _unknown_id(vocabulary: Vocabulary) -> int:
    """The token in that role, unless the file's types show that another one is the unknown token."""
    token = vocabulary.roles["unknown"]
    if vocabulary.types[token] != TokenType.UNKNOWN and TokenType.UNKNOWN in vocabulary.types:
        return vocabulary.types.index(TokenType.UNKNOWN)
    return token


def _sentencepiece_pieces(vocabulary: Vocabulary) -> list[tuple[str, int]]:
    """Each token's text and type. A duplicate or an invalid type, which SentencePiece refuses, is unused."""
    pieces = []
    seen = set()
    for token, (text, token_type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
        if token_type == TokenType.USER_DEFINED:
            text = text.replace(" ", _SPACE)
        if text in seen or not TokenType.NORMAL <= token_type <= TokenType.BYTE:
            text = f"[UNUSED{token}]"
            token_type = TokenType.UNUSED
        seen.add(text)
        pieces.append((text, token_type))
    return pieces


def _common_fields(
    vocabulary: Vocabulary, prefix: list[int], second_prefix: list[int], suffix: list[int]
) -> Json:
    """The added tokens and the post-processor. `second_prefix` goes before the second text of a pair."""

    def special_tokens(ids: list[int]) -> list[Json]:
        return [{"SpecialToken": {"id": vocabulary.tokens[token], "type_id": 0}} for token in ids]

    first_text = [*special_tokens(prefix), {"Sequence": {"id": "A", "type_id": 0}}, *special_tokens(suffix)]
    second_text = [
        *special_tokens(second_prefix),
        {"Sequence": {"id": "B", "type_id": 0}},
        *special_tokens(suffix),
    ]
    definitions = {}
    for token in (*prefix, *second_prefix, *suffix):
        text = vocabulary.tokens[token]
        definitions[text] = {"id": text, "ids": [token], "tokens": [text]}
    return {
        "version": "1.0",
        "added_tokens": [entry | {"id": token} for token, entry in vocabulary.added_tokens().items()],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first_text,
            "pair": first_text + second_text,
            "special_tokens": definitions,
        },
    }


def _ids_in_use(vocabulary: Vocabulary) -> dict[str, int]:
    """Each token's id, except for the last ones that pad the vocabulary, whose made-up names are no text."""
    if len(vocabulary.ids) < len(vocabulary.tokens):
        duplicate, _ = Counter(vocabulary.tokens).most_common(1)[0]
        raise CheckpointError(f"{vocabulary.fields.where} has the token {duplicate!r:.80} more than once")
    count = len(vocabulary.tokens)
    while count and vocabulary.types[count - 1] == TokenType.UNUSED:
        count -= 1
    return {text: token for text, token in vocabulary.ids.items() if token < count}


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """A merge that is listed twice keeps its first rank, as in llama.cpp. tokenizers would take the last."""
    pairs = []
    for merge in dict.fromkeys(vocabulary.fields.listed(f"{PREFIX}merges")):
        cut = merge.find(" ", 1)  # the first half may itself be a space
        if cut > 0:
            pairs.append((merge[:cut], merge[cut + 1 :]))
    return pairs


def _added_token_respellings(vocabulary: Vocabulary) -> list[Json]:
    """Decoder steps that spell added tokens in the byte-level alphabet, where they would be misread.

    `ü` is also that alphabet's letter for one byte, so the byte-level decoder would turn a token such as
    `über` into invalid UTF-8.
    """
    from tokenizers.pre_tokenizers import ByteLevel

    alphabet = set(ByteLevel.alphabet())
    byte_level = ByteLevel(add_prefix_space=False, use_regex=False)
    steps = []
    for entry in vocabulary.added_tokens().values():
        text = entry["content"]
        if not text.isascii() and alphabet.issuperset(text):
            spelling, _offsets = byte_level.pre_tokenize_str(text)[0]
            steps.append(_replacement(rf"\A{re.escape(text)}\z", spelling, kind="Regex"))
    return steps


def _replacement(pattern: str, content: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}
