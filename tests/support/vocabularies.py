"""Small vocabulary files of each kind."""

import io
import json
from base64 import b64encode
from functools import cache

import sentencepiece

_CORPUS = ["the tide comes in and the tide goes out", "then the moon rises over the water", "hello there"]
BYTE_PIECES = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"12", b"123", b"1234"]


@cache
def _sentencepiece_model():
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return file.getvalue()


def write_sentencepiece(path):
    """Returns SentencePiece's own processor for the file, as a reference."""
    path.write_bytes(_sentencepiece_model())
    return sentencepiece.SentencePieceProcessor(model_proto=_sentencepiece_model())


def write_llama3(path):
    lines = [f"{b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(BYTE_PIECES)]
    path.write_text("".join(lines))


def write_tekken(path):
    """Ten special tokens come first, and the last piece is not used."""
    config = {
        "pattern": r" ?\S+|\s+",
        "default_num_special_tokens": 10,
        "default_vocab_size": 10 + len(BYTE_PIECES) - 1,
    }
    vocab = [
        {"rank": rank, "token_bytes": b64encode(piece).decode()} for rank, piece in enumerate(BYTE_PIECES)
    ]
    path.write_text(json.dumps({"config": config, "vocab": vocab}))
