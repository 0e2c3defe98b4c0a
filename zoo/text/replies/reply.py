"""A reply as a chat message, from its tokens as they arrive."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from zoo.text.detokenizer import Detokenizer
from zoo.text.replies.arguments import Tools
from zoo.text.replies.parsers import (
    CALLS,
    CONTENT,
    REASONING,
    THINKING_MARKS,
    MarkParser,
    Piece,
    PlainParser,
    TemplateParser,
    without_start_of,
)
from zoo.text.replies.tool_calls import call_form

_CUE_TOKENS = 8  # enough of a prompt's end to show whether it has opened the reasoning
_THINKING = {*THINKING_MARKS, *THINKING_MARKS.values()}
_ID_LENGTH = 9  # Mistral's templates take no other


class Tokens(Protocol):
    """A `zoo.Delta` or a `zoo.Output`."""

    @property
    def text(self) -> str: ...

    @property
    def token_ids(self) -> list[int]: ...


@dataclass(frozen=True)
class Turn:
    """What is known of a reply before it is written."""

    prompt: Sequence[int]
    tools: Tools = ()
    begun: str = ""  # the text that it continues
    is_plain: bool = False  # held to a pattern, so that all of it is content
    stop_ids: Collection[int] = ()
    stop_texts: Sequence[str] = ()
    min_tokens: int = 0  # within which no stop text counts


class ReplyFormat:
    """How one model writes its replies. `tokenizer` is transformers', and `template` its chat template."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        added = tokenizer.added_tokens_decoder
        self.tokenizer = tokenizer
        self.special = {token: entry.content for token, entry in added.items() if entry.special}
        self.form = form = call_form(template, {entry.content for entry in added.values()})
        marks = {form.opening, form.closing, *form.inner_marks, *_THINKING}
        self.marks = {token for token, content in self.special.items() if content in marks}

    @property
    def is_stated(self) -> bool:
        """A program may give the tokenizer its `response_template` at any time."""
        return bool(getattr(self.tokenizer, "response_template", None))

    def parser(self, turn: Turn) -> "ReplyParser":
        if self.is_stated and not turn.is_plain:
            stated = TemplateParser(self.tokenizer, self._decode(self.special, turn.prompt), turn.tools)
            return ReplyParser(turn, stated, "", self._detokenizer(self.special, turn))
        cue = self._decode(self.special, turn.prompt[-_CUE_TOKENS:])
        begun = turn.begun if cue[-1:].isspace() else turn.begun.rstrip()  # some templates trim it
        if turn.is_plain:
            return ReplyParser(turn, PlainParser(), begun, None)
        begun = begun or next((mark for mark in THINKING_MARKS if cue.rstrip().endswith(mark)), "")
        thinking = {token for token in self.marks if self.special[token] in _THINKING}
        parser = MarkParser(self.form if turn.tools else None, turn.tools)
        return ReplyParser(
            turn, parser, begun, self._detokenizer(self.marks if turn.tools else thinking, turn)
        )

    def _detokenizer(self, shown: Collection[int], turn: Turn) -> Detokenizer | None:
        """One that keeps the special tokens that a parser must see. None if an output's own text will do."""
        return Detokenizer(partial(self._decode, shown), turn.prompt) if shown else None

    def _decode(self, shown: Collection[int], ids: Iterable[int]) -> str:
        kept = [token for token in ids if token in shown or token not in self.special]
        return self.tokenizer.decode(
            kept,
            skip_special_tokens=False,
            clean_up_tokenization_spaces=False,
            spaces_between_special_tokens=False,
        )


class ReplyParser:
    """Feed it a request's deltas in order, then finish it. The pieces add up to what is new in `message`."""

    def __init__(self, turn: Turn, parser: PlainParser, begun: str, detokenizer: Detokenizer | None) -> None:
        self._turn, self._parser, self._detokenizer = turn, parser, detokenizer
        self._fields: dict[str, list[Any]] = {CONTENT: [], REASONING: [], CALLS: []}
        self._tokens = 0
        self._stop_ids = frozenset(turn.stop_ids)
        self._held: list[int] = []  # the last token, if it is a stop token
        # Characters of the detokenizer's: those that were parsed, and those of the first `min_tokens`.
        self._read = self._unstoppable = 0
        self._keep(parser.feed(begun))

    def feed(self, delta: Tokens) -> list[Piece]:
        if self._detokenizer is None:
            return self._keep(self._parser.feed(delta.text))
        for token in delta.token_ids:
            # A stop token that another token follows was text, which a grammar needed.
            self._held.append(token)
            spoken = self._held[:-1] if token in self._stop_ids else self._held
            self._held = self._held[len(spoken) :]
            for spoken_token in spoken:
                self._detokenizer.add(spoken_token)
                self._tokens += 1
                if self._tokens <= self._turn.min_tokens:
                    self._unstoppable = len(self._detokenizer.text)
        return self._keep(self._parser.feed(self._unread(self._detokenizer.text, last=False)))

    def finish(self) -> list[Piece]:
        """The pieces that were held back in case they began a mark."""
        if self._detokenizer is None:
            return self._keep(self._parser.feed("", last=True))
        self._detokenizer.finish()
        return self._keep(self._parser.feed(self._unread(self._detokenizer.text, last=True), last=True))

    def whole(self, output: Tokens) -> dict[str, Any]:
        self.feed(output)
        self.finish()
        return self.message

    @property
    def message(self) -> dict[str, Any]:
        """The reply so far, in the form that chat templates take."""
        fields = self._fields
        others = {self._parser.reasoning_name: "".join(fields[REASONING]), CALLS: list(fields[CALLS])}
        message = {"role": "assistant", CONTENT: "".join(fields[CONTENT])} | self._parser.other_fields()
        return message | {name: value for name, value in others.items() if value}

    def _unread(self, text: str, last: bool) -> str:
        """The new text, short of any stop text."""
        text, stops = text[self._read :], self._turn.stop_texts
        passed = self._unstoppable - self._read
        if found := [at for stop in stops if (at := text.find(stop, max(passed + 1 - len(stop), 0))) >= 0]:
            text = text[: min(found)]
        elif not last:
            text = without_start_of(text, stops)
        self._read += len(text)
        return text

    def _keep(self, pieces: Iterable[Piece]) -> list[Piece]:
        kept = []
        for field, value in pieces:
            kept.append(Piece(field, self._tool_call(value) if field == CALLS else value))
            self._fields[field].append(kept[-1].value)
        return kept

    def _tool_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = {"name": call["name"], "arguments": call["arguments"]}
        own_id = call.get("id") or call_id(self._turn.prompt, len(self._fields[CALLS]))
        return {"id": own_id, "type": "function", "function": function}


def call_id(prompt: Sequence[int], index: int) -> str:
    """Not random, since launched ranks must go on to make the same conversation."""
    return hashlib.blake2b(f"{prompt}{index}".encode()).hexdigest()[:_ID_LENGTH]
