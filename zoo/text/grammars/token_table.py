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
from zoo.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # no UTF-8 holds this byte, so llguidance knows a special token by it
_WORD_BITS = 32  # llguidance's masks are whole words
_KEPT_GRAMMARS = 64
# llguidance recurses along a chain of rules, and a few thousand overflow an ordinary stack, which kills the
# process. Only the pages that it touches take memory.
_COMPILER_STACK_BYTES = 2**29
_stack_size_lock = threading.Lock()


class TokenTable:
    """Tokens match a grammar by the text that they decode to, and special ones only by their name.

    An added token such as `<think>` is text, but a Lark grammar may name it too. So llguidance knows it
    twice: at its own id as text, and past the vocabulary as a special token. Its end token also lies there,
    since each request has ends of its own.
    """

    def __init__(self, pieces: list[bytes], nameable: dict[int, str], tokenizer_json: str | None) -> None:
        self.pieces = pieces  # for each token. The length is a multiple of `_WORD_BITS`
        self.nameable = nameable  # the tokens that are known twice
        self.tokenizer_json = tokenizer_json  # to split text as the model is used to
        self._compiled: OrderedDict[str, Future] = OrderedDict()
        self._lock = threading.Lock()
        self._building = threading.Lock()

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> "TokenTable":
        backend = tokenizer.backend
        tokenizer_json = None
        if hasattr(backend, "backend_tokenizer"):
            fields = json.loads(backend.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
            tokenizer_json = json.dumps(fields)
            pieces = _pieces(_own_tokenizer(tokenizer_json))
        elif hasattr(backend, "token_bytes"):
            pieces = backend.token_bytes(vocabulary)
        else:
            raise ValueError(f"an output cannot be constrained with a {type(backend).__name__}")
        # A token that the model has no row for is never drawn, so no text may be spelt with it.
        pieces = pieces[:vocabulary]
        pieces += [b""] * (vocabulary + -vocabulary % _WORD_BITS - len(pieces))
        # A token is decoded after another, as a leading space may be dropped otherwise.
        context = backend.encode("a", add_special_tokens=False)
        nameable = {}
        for token, entry in backend.added_tokens_decoder.items():
            if token >= vocabulary:
                continue
            text = tokenizer.decode([*context, token]).removeprefix(tokenizer.decode(context))
            pieces[token] = text.encode() or _SPECIAL + entry.content.encode()
            if text and entry.content.startswith("<") and entry.content.endswith(">"):
                nameable[token] = entry.content
        return cls(pieces, nameable, tokenizer_json)

    def __reduce__(self) -> tuple[type, tuple]:
        return TokenTable, (self.pieces, self.nameable, self.tokenizer_json)

    @cached_property
    def key(self) -> str:
        """The same for equal tables, so that adapters with a copy of one tokenizer share one."""
        contents = repr((self.pieces, self.nameable, self.tokenizer_json)).encode()
        return hashlib.blake2b(contents, digest_size=16).hexdigest()

    @cached_property
    def aliases(self) -> dict[int, int]:
        """For each token that is known twice, its second id."""
        return {token: len(self.pieces) + place for place, token in enumerate(self.nameable)}

    @property
    def end(self) -> int:
        """llguidance's end token."""
        return len(self.pieces) + len(self.nameable)

    def is_special(self, token: int) -> bool:
        return self.pieces[token].startswith(_SPECIAL) and len(self.pieces[token]) > 1

    def decode(self, ids: Sequence[int]) -> str:
        """The very text that a grammar has matched. A tokenizer may drop its leading space."""
        spoken = (token for token in ids if token < len(self.pieces) and not self.is_special(token))
        return b"".join(self.pieces[token] for token in spoken).decode(errors="replace")

    def split(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`, or as much of it as any can.

        They are the tokenizer's own, unless it would normalise the text or read a special token in it.
        """
        if self.tokenizer_json is not None:
            ids = self._own_tokenizer.tokenize_bytes(text)
            if self._spelling(ids) == text:
                return ids
        return self._longest_matches(text)

    def compile(self, grammar: str) -> Future:
        """Start compiling in a thread, unless that was done lately. Only copies of the result may advance."""
        with self._lock:
            if grammar not in self._compiled:
                future: Future = Future()
                _start_with_large_stack(threading.Thread(target=self._compile, args=(grammar, future)))
                self._compiled[grammar] = future
            self._compiled.move_to_end(grammar)
            if len(self._compiled) > _KEPT_GRAMMARS:
                self._compiled.popitem(last=False)
            return self._compiled[grammar]

    def check(self, constraint: Constraint) -> None:
        matcher = self.compile(constraint.grammar).result()
        if fault := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(f"the {constraint.kind} cannot be used: {fault:.400}")
        for choice in constraint.choices:
            text = choice.encode()
            if not self._single_bytes.issuperset(text) and self._spelling(self.split(text)) != text:
                raise ValueError(f"the tokenizer has no tokens that spell the choice {choice!r:.80}")

    def _compile(self, grammar: str, future: Future) -> None:
        from llguidance import LLMatcher, LLParserLimits

        try:
            with self._building:
                tokenizer = self._llguidance_tokenizer
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            matcher.compute_bitmask()
            future.set_result(matcher)
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error)

    def _spelling(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.pieces[token] if token < len(self.pieces) else _SPECIAL for token in ids)

    def _longest_matches(self, text: bytes) -> list[int]:
        ids = []
        start = 0
        while start < len(text):
            stops = range(min(len(text), start + self._longest_piece), start, -1)
            stop = next((stop for stop in stops if text[start:stop] in self._ids), None)
            if stop is None:
                break
            ids.append(self._ids[text[start:stop]])
            start = stop
        return ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces)}

    @cached_property
    def _longest_piece(self) -> int:
        return max(map(len, self.pieces))

    @cached_property
    def _single_bytes(self) -> set[int]:
        return {piece[0] for piece in self.pieces if len(piece) == 1}

    @cached_property
    def _own_tokenizer(self) -> Any:
        assert self.tokenizer_json is not None
        return _own_tokenizer(self.tokenizer_json)

    @cached_property
    def _llguidance_tokenizer(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Wrapped(self)))


class _Wrapped:
    """A table in the form that llguidance asks for. It calls this to spell text that a grammar forces."""

    bos_token_id = None

    def __init__(self, table: TokenTable) -> None:
        names = [*table.nameable.values(), "<end of the grammar>"]
        self.tokens = table.pieces + [_SPECIAL + name.encode() for name in names]
        self.eos_token_id = table.end
        self._table = weakref.proxy(table)  # the garbage collector cannot free a cycle through Rust

    def __call__(self, text: bytes) -> list[int]:
        return self._table.split(text)


def _own_tokenizer(tokenizer_json: str) -> Any:
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(tokenizer_json, slices=[])
    except ValueError as error:
        raise ValueError(f"an output cannot be constrained with this tokenizer: {error}") from None


def _pieces(tokenizer: Any) -> list[bytes]:
    """Those of llguidance's tokenizer, but none for its special tokens."""
    tokens = range(tokenizer.vocab_size)
    return [b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token]) for token in tokens]


def _start_with_large_stack(thread: threading.Thread) -> None:
    with _stack_size_lock:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
