"""A tokenizer's tokens as bytes, and grammars compiled for them."""

import hashlib
import json
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from zoo.text.grammars.constraint import Constraint
from zoo.text.tokenization.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # no UTF-8 holds this byte, so llguidance knows a special token by it
_MASK_WORD_BITS = 32  # llguidance's masks are whole words
_CACHED_GRAMMARS = 64
# llguidance recurses along a chain of rules, and a few thousand overflow an ordinary stack, which kills the
# process. Only the pages of this stack that it touches take memory.
_COMPILER_STACK_BYTES = 2**29
_stack_size_lock = threading.Lock()  # the size of new threads' stacks is a setting of the whole process


class TokenTable:
    """Tokens match a grammar by the text that they decode to, and special ones only by their name.

    An added token such as `<think>` is text, but a Lark grammar may also name it. So llguidance knows it
    twice: as text at its own id, and as a special token at an alias, which is an id past the vocabulary.
    llguidance's end token comes after the aliases, since each request has stop tokens of its own.
    """

    def __init__(
        self, pieces: list[bytes], aliased_names: dict[int, str], tokenizer_json: str | None
    ) -> None:
        self.pieces = pieces  # each token's bytes, padded to a whole number of mask words
        self.aliased_names = aliased_names  # by the token's own id
        self.tokenizer_json = tokenizer_json  # if there is one, forced text is split as the model is used to
        self._compiled: OrderedDict[str, Future] = OrderedDict()  # by grammar, the latest used last
        self._compiled_lock = threading.Lock()
        self._tokenizer_lock = threading.Lock()

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "TokenTable":
        """The table of a tokenizer, for a model that has `vocabulary` logits."""
        backend = tokenizer.backend
        pieces, tokenizer_json = _read_pieces(backend, vocabulary)
        # A token that the model has no logit for is never drawn, so no text may be spelt with it.
        pieces = pieces[:vocabulary]
        padding = -vocabulary % _MASK_WORD_BITS
        pieces += [b""] * (vocabulary + padding - len(pieces))

        # An added token is decoded after another token, as a leading space may be dropped otherwise.
        context = backend.encode("a", add_special_tokens=False)
        context_text = tokenizer.decode(context)
        aliased_names = {}
        for token, entry in backend.added_tokens_decoder.items():
            if token >= vocabulary:
                continue
            text = tokenizer.decode([*context, token]).removeprefix(context_text)
            if not text:
                pieces[token] = _SPECIAL + entry.content.encode()
                continue
            pieces[token] = text.encode()
            if entry.content.startswith("<") and entry.content.endswith(">"):  # Lark can name only these
                aliased_names[token] = entry.content
        return cls(pieces, aliased_names, tokenizer_json)

    def __reduce__(self) -> tuple[type, tuple]:
        """A table goes to the ranks without its locks and compiled grammars."""
        return TokenTable, (self.pieces, self.aliased_names, self.tokenizer_json)

    @cached_property
    def key(self) -> str:
        """A hash of the contents, so that adapters with copies of one tokenizer can share a table."""
        contents = repr((self.pieces, self.aliased_names, self.tokenizer_json)).encode()
        return hashlib.blake2b(contents, digest_size=16).hexdigest()

    @cached_property
    def aliases(self) -> dict[int, int]:
        """The alias of each token that has one."""
        return {token: alias for alias, token in enumerate(self.aliased_names, start=len(self.pieces))}

    @property
    def end_id(self) -> int:
        """The id of llguidance's end token."""
        return len(self.pieces) + len(self.aliased_names)

    def is_special(self, token: int) -> bool:
        piece = self.pieces[token]
        return piece.startswith(_SPECIAL) and len(piece) > 1  # the byte alone is an ordinary token

    def decode(self, ids: Sequence[int]) -> str:
        """The very text that a grammar has matched, of which a tokenizer may drop the leading space."""
        text_ids = [token for token in ids if token < len(self.pieces) and not self.is_special(token)]
        return self._spelling(text_ids).decode(errors="replace")

    def tokenize(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, or as much of it as any can.

        They are those that the tokenizer gives, unless it normalises the text or finds a special token in it.
        """
        if self.tokenizer_json is not None:
            ids = self._model_tokenizer.tokenize_bytes(text)
            if self._spelling(ids) == text:
                return ids
        return self._tokenize_greedily(text)

    def compile(self, grammar: str) -> Future:
        """Start compiling in a thread, unless the grammar is cached. The future gives an `LLMatcher`.

        All requests with the grammar share that matcher, so only copies of it may consume tokens.
        """
        with self._compiled_lock:
            if grammar not in self._compiled:
                future: Future = Future()
                _start_with_large_stack(threading.Thread(target=self._compile_into, args=(future, grammar)))
                self._compiled[grammar] = future
            self._compiled.move_to_end(grammar)
            if len(self._compiled) > _CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
            return self._compiled[grammar]

    def check(self, constraint: Constraint) -> None:
        """Raise ValueError if the constraint cannot be followed with these tokens."""
        matcher = self.compile(constraint.grammar).result()
        fault = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
        if fault:
            raise ValueError(f"the {constraint.kind} cannot be used: {fault:.400}")
        for choice in constraint.choices:
            if not self._can_spell(choice.encode()):
                raise ValueError(f"the tokenizer has no tokens that spell the choice {choice!r:.80}")

    def _compile_into(self, future: Future, grammar: str) -> None:
        from llguidance import LLMatcher, LLParserLimits

        try:
            with self._tokenizer_lock:  # so that it is built only once
                tokenizer = self._grammar_tokenizer
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            matcher.compute_bitmask()
            future.set_result(matcher)
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error)

    def _can_spell(self, text: bytes) -> bool:
        return self._single_bytes.issuperset(text) or self._spelling(self.tokenize(text)) == text

    def _spelling(self, ids: Sequence[int]) -> bytes:
        """The bytes of `ids`. An id past the table gives a byte that is in no text."""
        return b"".join(self.pieces[token] if token < len(self.pieces) else _SPECIAL for token in ids)

    def _tokenize_greedily(self, text: bytes) -> list[int]:
        """Takes the longest token at each place, and stops where none fits."""
        ids = []
        start = 0
        while piece := self._longest_piece_at(text, start):
            ids.append(self._piece_ids[piece])
            start += len(piece)
        return ids

    def _longest_piece_at(self, text: bytes, start: int) -> bytes:
        furthest = min(len(text), start + self._max_piece_length)
        for stop in range(furthest, start, -1):
            if text[start:stop] in self._piece_ids:
                return text[start:stop]
        return b""

    @cached_property
    def _piece_ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces)}

    @cached_property
    def _max_piece_length(self) -> int:
        return max(map(len, self.pieces))

    @cached_property
    def _single_bytes(self) -> set[int]:
        """The bytes that are tokens by themselves."""
        return {piece[0] for piece in self.pieces if len(piece) == 1}

    @cached_property
    def _model_tokenizer(self) -> Any:
        """The model's own tokenizer, run by llguidance."""
        assert self.tokenizer_json is not None
        return _open_tokenizer_json(self.tokenizer_json)

    @cached_property
    def _grammar_tokenizer(self) -> Any:
        """This table, with its aliases, as the tokenizer for which grammars are compiled."""
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_TableAsTokenizer(self)))


class _TableAsTokenizer:
    """What llguidance's `TokenizerWrapper` takes. It is called to tokenise text that a grammar forces."""

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        names = [*table.aliased_names.values(), "<end of the grammar>"]
        self.tokens = table.pieces + [_SPECIAL + name.encode() for name in names]
        self.eos_token_id = table.end_id
        self._table = weakref.proxy(table)  # the garbage collector cannot free a cycle through Rust

    def __call__(self, text: bytes) -> list[int]:
        return self._table.tokenize(text)


def _read_pieces(backend: Any, vocabulary: int) -> tuple[list[bytes], str | None]:
    """The bytes of each token of a transformers tokenizer, and its `tokenizer.json` if it has one."""
    if hasattr(backend, "backend_tokenizer"):
        fields = json.loads(backend.backend_tokenizer.to_str())
        tokenizer_json = json.dumps(fields | {"padding": None, "truncation": None})
        tokenizer = _open_tokenizer_json(tokenizer_json)
        pieces = [
            b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
            for token in range(tokenizer.vocab_size)
        ]
        return pieces, tokenizer_json
    if hasattr(backend, "token_bytes"):
        return backend.token_bytes(vocabulary), None
    raise ValueError(f"an output cannot be constrained with a {type(backend).__name__}")


def _open_tokenizer_json(tokenizer_json: str) -> Any:
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(tokenizer_json, slices=[])
    except ValueError as error:
        raise ValueError(f"an output cannot be constrained with this tokenizer: {error}") from None


def _start_with_large_stack(thread: threading.Thread) -> None:
    with _stack_size_lock:
        usual_size = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual_size)
