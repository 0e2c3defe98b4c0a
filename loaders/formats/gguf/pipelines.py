"""A GGUF vocabulary in the form of the library that runs it: `tokenizer.json`, or SentencePiece's model."""

import re
from collections import Counter
from typing import Any

from loaders.errors import CheckpointError
from loaders.formats.gguf.pre_tokenizers import PreTokenizer
from loaders.formats.gguf.vocabulary import PREFIX, TokenType, Vocabulary

_SPACE = "▁"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_LONGEST_WORD = 512  # WordPiece calls a longer one unknown, since its time grows with the length cubed


def byte_pairs(
    vocabulary: Vocabulary, pre_tokenizer: PreTokenizer, before: list[int], after: list[int]
) -> dict[str, Any]:
    """`before` and `after` are the tokens that go around a plain text."""
    splits: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    normalizer: dict[str, Any] | None = None
    if pre_tokenizer.byte_level:
        splits.append(_BYTE_LEVEL)
        decoders = [*_as_bytes(vocabulary), _BYTE_LEVEL]
        if pre_tokenizer.composes:
            normalizer = {"type": "NFC"}
    else:
        normalizer = _replacement(" ", _SPACE)
        decoders = [_replacement(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    between = before
    if vocabulary.flag("add_sep_token") and "separator" in vocabulary.roles:
        between = [vocabulary.roles["separator"]]
    return _shared_parts(vocabulary, before, between, after) | {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "decoder": decoders[0] if len(decoders) == 1 else {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "ignore_merges": pre_tokenizer.ignore_merges,
            "byte_fallback": not pre_tokenizer.byte_level,
            "vocab": _ids_in_use(vocabulary),
            "merges": _merges(vocabulary),
        },
    }


def word_pieces(vocabulary: Vocabulary, before: list[int], after: list[int]) -> dict[str, Any]:
    """BERT's kind. GGUF marks the pieces that begin a word, where BERT marks those that continue one."""
    lowercase = vocabulary.flag("normalizer.lowercase", True)
    marks_words = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": False}
    return _shared_parts(vocabulary, before, [], after) | {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
            "strip_accents": vocabulary.flag("normalizer.strip_accents", lowercase),
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "BertPreTokenizer"}, marks_words]},
        "decoder": marks_words,
        "model": {
            "type": "WordPiece",
            "unk_token": vocabulary.tokens[vocabulary.roles["unknown"]],
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": _LONGEST_WORD,
            "vocab": _ids_in_use(vocabulary),
        },
    }


def sentencepiece(vocabulary: Vocabulary) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    roles = vocabulary.roles
    unknown = roles["unknown"]
    if vocabulary.types[unknown] != TokenType.UNKNOWN and TokenType.UNKNOWN in vocabulary.types:
        unknown = vocabulary.types.index(TokenType.UNKNOWN)
    ends = [roles.get(role, unknown) for role in ("bos", "eos")]
    scores = vocabulary.per_token("scores", 0.0, (float, int))
    model = ModelProto()
    seen = set()
    for token, (text, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
        if kind == TokenType.USER_DEFINED:
            text = text.replace(" ", _SPACE)
        if text in seen or not TokenType.NORMAL <= kind <= TokenType.BYTE:  # the library refuses these
            text = f"[UNUSED{token}]"
            kind = TokenType.UNUSED
        seen.add(text)
        # The library wants exactly one unknown token, and takes only control tokens for a text's ends.
        if token == unknown:
            kind = TokenType.UNKNOWN
        elif kind == TokenType.UNKNOWN or token in ends:
            kind = TokenType.CONTROL
        model.pieces.add(piece=text, score=scores[token], type=int(kind))
    model.trainer_spec.model_type = TrainerSpec.BPE
    model.trainer_spec.byte_fallback = TokenType.BYTE in vocabulary.types
    model.trainer_spec.unk_id = unknown
    model.trainer_spec.unk_piece = model.pieces[unknown].piece
    model.trainer_spec.bos_piece = model.pieces[ends[0]].piece
    model.trainer_spec.eos_piece = model.pieces[ends[1]].piece
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.add_dummy_prefix = vocabulary.flag("add_space_prefix", True)
    return model.SerializeToString()


def _shared_parts(
    vocabulary: Vocabulary, before: list[int], between: list[int], after: list[int]
) -> dict[str, Any]:
    """`between` stands in place of `before` for the second text of a pair."""
    tokens = vocabulary.tokens

    def template(first: list[int], sequence: str) -> list[dict[str, Any]]:
        parts = [{"SpecialToken": {"id": tokens[token], "type_id": 0}} for token in (*first, *after)]
        parts.insert(len(first), {"Sequence": {"id": sequence, "type_id": 0}})
        return parts

    specials = {
        tokens[token]: {"id": tokens[token], "ids": [token], "tokens": [tokens[token]]}
        for token in (*before, *between, *after)
    }
    return {
        "version": "1.0",
        "added_tokens": [entry | {"id": token} for token, entry in vocabulary.added_tokens().items()],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template(before, "A"),
            "pair": template(before, "A") + template(between, "B"),
            "special_tokens": specials,
        },
    }


def _ids_in_use(vocabulary: Vocabulary) -> dict[str, int]:
    """Without the tokens that pad the vocabulary to the model's rows, whose made-up names are no text."""
    if len(vocabulary.ids) < len(vocabulary.tokens):
        ((text, _),) = Counter(vocabulary.tokens).most_common(1)
        raise CheckpointError(f"{vocabulary.fields.where} has the token {text!r:.80} more than once")
    count = len(vocabulary.tokens)
    while count and vocabulary.types[count - 1] == TokenType.UNUSED:
        count -= 1
    return {text: token for text, token in vocabulary.ids.items() if token < count}


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Of a merge that is listed twice llama.cpp takes the first rank, where the library takes the last."""
    pairs = []
    for merge in dict.fromkeys(vocabulary.fields.listed(f"{PREFIX}merges")):
        cut = merge.find(" ", 1)  # the first half may itself be a space
        if cut > 0:
            pairs.append((merge[:cut], merge[cut + 1 :]))
    return pairs


def _as_bytes(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """Steps that respell added tokens such as `ü`, which the byte-level decoder would take for one byte."""
    from tokenizers.pre_tokenizers import ByteLevel

    alphabet = set(ByteLevel.alphabet())
    byte_level = ByteLevel(add_prefix_space=False, use_regex=False)
    steps = []
    for entry in vocabulary.added_tokens().values():
        text = entry["content"]
        if not text.isascii() and alphabet.issuperset(text):
            ((spelling, _),) = byte_level.pre_tokenize_str(text)
            steps.append(_replacement(rf"\A{re.escape(text)}\z", spelling, kind="Regex"))
    return steps


def _replacement(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}
