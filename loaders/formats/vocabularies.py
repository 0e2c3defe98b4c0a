"""Vocabulary files that are read with their own libraries: SentencePiece, Llama 3's and Tekken."""

import re
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Files

# In a `tokenizer_config.json` with no vocabulary beside it: why zoo could not write the model's own.
REFUSAL_FIELD = "zoo_refusal"
# Llama 3's file holds neither the pattern that splits its text nor its special tokens.
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIALS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}
_TEKKEN_SPECIALS = dict(enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]))  # if the file lists none
_LONGEST_RUN = 25_000  # of spaces, or of other characters: tiktoken's matcher overflows on much more


class Vocabulary(ABC):
    pieces: list[str]  # by id
    specials: Sequence[int]
    bos: int | None
    stops: list[int]  # the end of a text first

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def bytes_of(self, token: int) -> bytes:
        """What a token that is not special adds to a text."""


class SentencePiece(Vocabulary):
    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.model = model = SentencePieceProcessor()
        model.load_from_serialized_proto(data)
        ids = range(model.get_piece_size())
        self.pieces = model.id_to_piece(list(ids))
        self.specials = [token for token in ids if model.is_control(token) or model.is_unknown(token)]
        self.bos = model.bos_id() if model.bos_id() >= 0 else None
        self.stops = [model.eos_id()] if model.eos_id() >= 0 else []

    def encode(self, text: str) -> list[int]:
        return self.model.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids)

    def bytes_of(self, token: int) -> bytes:
        piece = self.pieces[token]
        return bytes.fromhex(piece[3:5]) if self.model.is_byte(token) else piece.replace("▁", " ").encode()


class Tiktoken(Vocabulary):
    """Byte strings by id, and a range of special tokens, of which `names` knows some by their place in it."""

    def __init__(
        self, ranks: dict[bytes, int], pattern: str, specials: range, names: Mapping[int, str]
    ) -> None:
        if sorted([*ranks.values(), *specials]) != list(range(len(ranks) + len(specials))):
            raise ValueError("its tokens are not numbered consecutively")
        if not all(bytes([byte]) in ranks for byte in range(256)):
            raise ValueError("some bytes have no token")
        self.ranks, self.pattern, self.specials = ranks, pattern, specials
        pieces = {token: piece.decode("latin-1") for piece, token in ranks.items()}
        pieces |= {token: names.get(place, f"<SPECIAL_{token}>") for place, token in enumerate(specials)}
        self.pieces = [pieces[token] for token in range(len(pieces))]

    @cached_property
    def model(self) -> Any:
        from tiktoken import Encoding

        return Encoding("vocabulary", pat_str=self.pattern, mergeable_ranks=self.ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        runs = re.finditer(r"\s+|\S+", text)
        cuts = [cut for run in runs for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN)]
        parts = (text[start:stop] for start, stop in pairwise([0, *cuts, len(text)]))
        return [token for part in parts for token in self.model.encode_ordinary(part)]

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids)

    def bytes_of(self, token: int) -> bytes:
        return self.pieces[token].encode("latin-1")


class Llama3(Tiktoken):
    def __init__(self, data: bytes) -> None:
        lines = (line.split() for line in data.splitlines() if line)
        ranks = {b64decode(piece): int(rank) for piece, rank in lines}
        specials = range(len(ranks), len(ranks) + 256)
        super().__init__(ranks, _LLAMA3_PATTERN, specials, _LLAMA3_SPECIALS)
        self.bos, self.stops = specials[0], [specials[1], specials[8], specials[9]]


class Tekken(Tiktoken):
    def __init__(self, stored: Mapping[str, Any]) -> None:
        config = stored["config"]
        if not 3 <= (first := config["default_num_special_tokens"]) <= 2**16:
            raise ValueError(f"it claims {first} special tokens")
        tokens = stored["vocab"][: config["default_vocab_size"] - first]
        ranks = {b64decode(token["token_bytes"]): first + token["rank"] for token in tokens}
        names = {token["rank"]: token["token_str"] for token in stored.get("special_tokens") or []}
        super().__init__(ranks, config["pattern"], range(first), names or _TEKKEN_SPECIALS)
        self.bos, self.stops = 1, [2]


def vocabulary_file(files: Files) -> str | None:
    return next(
        filter(files.has, ["tekken.json", *files.glob("tokenizer.model.v*"), "tokenizer.model"]), None
    )


def read_vocabulary(files: Files, name: str) -> Vocabulary:
    try:
        if name.endswith(".json"):
            return Tekken(files.object(name))
        data = files.read(name)
        is_text = re.match(rb"[A-Za-z0-9+/=]+ \d+\s*\n", data[:1024])
        return Llama3(data) if is_text else SentencePiece(data)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{files.path / name} is not a tokenizer's vocabulary: {error!r}") from None
