"""Vocabulary files that are run by their own libraries: SentencePiece's, Llama 3's and Mistral's Tekken."""

import re
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Files

# A field of a `tokenizer_config.json` that has no vocabulary beside it. It says why zoo could not write one.
REFUSAL_FIELD = "zoo_refusal"

# Llama 3's file holds neither the pattern that splits its text nor its special tokens.
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIAL_COUNT = 256
_LLAMA3_SPECIAL_NAMES = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}
_LLAMA3_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\s*\n")  # a token in base64, and its id

# The first special tokens of a Tekken file that lists none, as the early ones do.
_TEKKEN_SPECIAL_NAMES = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)

# tiktoken's matcher overflows on a run of spaces, or of other characters, that is much longer than this.
_MAX_RUN_LENGTH = 25_000


class Vocabulary(ABC):
    """Encodes and decodes plain text. It neither adds special tokens nor finds them in a text."""

    pieces: list[str]  # each token's name, by id
    specials: Sequence[int]
    bos: int | None
    stops: list[int]  # the tokens that end generation, beginning with the EOS token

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

        model = SentencePieceProcessor()
        model.load_from_serialized_proto(data)
        self.model = model
        ids = list(range(model.get_piece_size()))
        self.pieces = model.id_to_piece(ids)
        self.specials = [token for token in ids if model.is_control(token) or model.is_unknown(token)]
        self.bos = model.bos_id() if model.bos_id() >= 0 else None
        self.stops = [model.eos_id()] if model.eos_id() >= 0 else []

    def encode(self, text: str) -> list[int]:
        return self.model.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids)

    def bytes_of(self, token: int) -> bytes:
        piece = self.pieces[token]
        if self.model.is_byte(token):
            return bytes.fromhex(piece.removeprefix("<0x").removesuffix(">"))
        return piece.replace("▁", " ").encode()


class Tiktoken(Vocabulary):
    """`ids` gives each ordinary token's id, and `pattern` splits a text into words.

    `special_names` names some of the range `specials`, by their offset in it.
    """

    def __init__(
        self, ids: dict[bytes, int], pattern: str, specials: range, special_names: Mapping[int, str]
    ) -> None:
        size = len(ids) + len(specials)
        if sorted([*ids.values(), *specials]) != list(range(size)):
            raise ValueError("its tokens are not numbered consecutively")
        if not all(bytes([byte]) in ids for byte in range(256)):
            raise ValueError("some bytes have no token")
        self.ids = ids
        self.pattern = pattern
        self.specials = specials
        self.pieces = [""] * size
        for piece, token in ids.items():
            self.pieces[token] = piece.decode("latin-1")  # a character for each byte
        for offset, token in enumerate(specials):
            self.pieces[token] = special_names.get(offset, f"<SPECIAL_{token}>")

    @cached_property
    def model(self) -> Any:
        from tiktoken import Encoding

        return Encoding("vocabulary", pat_str=self.pattern, mergeable_ranks=self.ids, special_tokens={})

    def encode(self, text: str) -> list[int]:
        ids = []
        for part in _split_long_runs(text):
            ids += self.model.encode_ordinary(part)
        return ids

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids)

    def bytes_of(self, token: int) -> bytes:
        return self.pieces[token].encode("latin-1")


class Llama3(Tiktoken):
    """The `tokenizer.model` of Llama 3, which is a text file. Its special tokens follow the ordinary ones."""

    def __init__(self, data: bytes) -> None:
        lines = [line.split() for line in data.splitlines() if line]
        ids = {b64decode(piece): int(token) for piece, token in lines}
        specials = range(len(ids), len(ids) + _LLAMA3_SPECIAL_COUNT)
        super().__init__(ids, _LLAMA3_PATTERN, specials, _LLAMA3_SPECIAL_NAMES)
        special_ids = {name: specials[offset] for offset, name in _LLAMA3_SPECIAL_NAMES.items()}
        self.bos = special_ids["<|begin_of_text|>"]
        self.stops = [special_ids[name] for name in ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")]


class Tekken(Tiktoken):
    """Mistral's `tekken.json`. Its special tokens come first, and it lists more tokens than the model has."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        config = stored["config"]
        special_count = config["default_num_special_tokens"]
        if not 3 <= special_count <= 2**16:
            raise ValueError(f"it claims {special_count} special tokens")
        entries = stored["vocab"][: config["default_vocab_size"] - special_count]
        ids = {b64decode(entry["token_bytes"]): special_count + entry["rank"] for entry in entries}
        if stored.get("special_tokens"):
            special_names = {entry["rank"]: entry["token_str"] for entry in stored["special_tokens"]}
        else:
            special_names = dict(enumerate(_TEKKEN_SPECIAL_NAMES))
        super().__init__(ids, config["pattern"], range(special_count), special_names)
        self.bos = 1
        self.stops = [2]


def vocabulary_file(files: Files) -> str | None:
    """The name of the file that `read_vocabulary` should read, if there is one."""
    for name in ["tekken.json", *files.glob("tokenizer.model.v*"), "tokenizer.model"]:
        if files.has(name):
            return name
    return None


def read_vocabulary(files: Files, name: str) -> Vocabulary:
    try:
        if name.endswith(".json"):
            return Tekken(files.object(name))
        # Llama 3's file has the same name as SentencePiece's.
        data = files.read(name)
        return Llama3(data) if _LLAMA3_LINE.match(data[:1024]) else SentencePiece(data)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{files.path / name} is not a tokenizer's vocabulary: {error!r}") from None


def _split_long_runs(text: str) -> Iterator[str]:
    """The text in parts, which are cut only within runs that are too long for tiktoken."""
    start = 0
    for run in re.finditer(r"\s+|\S+", text):
        for cut in range(run.start() + _MAX_RUN_LENGTH, run.end(), _MAX_RUN_LENGTH):
            yield text[start:cut]
            start = cut
    yield text[start:]
