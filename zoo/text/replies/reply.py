"""A reply as a chat message, from its tokens as they arrive."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from zoo.text.detokenizer import Detokenizer
from zoo.text.messages import Tools
from zoo.text.replies.parsers import (
    CALLS,
    CONTENT,
    REASONING,
    THINKING_MARKS,
    MarkParser,
    Piece,
    PlainParser,
    TemplateParser,
)
from zoo.text.replies.tool_calls import detect_call_format
from zoo.text.stop_texts import find_stop_text, without_start_of

_PROMPT_END_TOKENS = 8  # enough of a prompt's end to show whether it has opened the reasoning
_CALL_ID_LENGTH = 9  # Mistral's templates take no other length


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
    begun: str = ""  # the text of the final message, if the reply continues it
    is_plain: bool = False  # the reply is constrained, so that all of it is content
    stop_ids: Collection[int] = ()
    stop_texts: Sequence[str] = ()
    min_tokens: int = 0  # a stop text does not count within this many tokens


class ReplyFormat:
    """How one model writes its replies. `tokenizer` is transformers', and `template` its chat template.

    An output's text leaves out special tokens, but some models write their marks as such. A reply is then
    decoded a second time, with the marks that its parser must see.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special_tokens = {token: entry.content for token, entry in added.items() if entry.special}
        call_format = detect_call_format(template, {entry.content for entry in added.values()})
        self._call_format = call_format
        self._thinking_ids = self._special_ids({*THINKING_MARKS, *THINKING_MARKS.values()})
        self._call_ids = self._special_ids(
            {call_format.opening, call_format.closing, *call_format.inner_marks}
        )

    @property
    def has_response_template(self) -> bool:
        """Asked anew for each reply, since a program may set the tokenizer's at any time."""
        return bool(getattr(self.tokenizer, "response_template", None))

    def parser(self, turn: Turn) -> "ReplyParser":
        if turn.is_plain:
            return ReplyParser(turn, PlainParser(), self._continued_text(turn), detokenizer=None)
        if self.has_response_template:
            return self._template_parser(turn)
        return self._mark_parser(turn)

    def _template_parser(self, turn: Turn) -> "ReplyParser":
        prompt = self._decode(self._special_tokens, turn.prompt)
        parser = TemplateParser(self.tokenizer, prompt, turn.tools)
        return ReplyParser(turn, parser, "", self._detokenizer(self._special_tokens, turn))

    def _mark_parser(self, turn: Turn) -> "ReplyParser":
        if turn.tools:
            parser = MarkParser(self._call_format, turn.tools)
            shown_ids = self._thinking_ids | self._call_ids
        else:
            parser = MarkParser(None, turn.tools)
            shown_ids = self._thinking_ids
        start = self._continued_text(turn) or self._open_thinking_mark(turn)
        return ReplyParser(turn, parser, start, self._detokenizer(shown_ids, turn))

    def _continued_text(self, turn: Turn) -> str:
        """The text that the reply continues, as the prompt has it: some templates trim its end."""
        if turn.begun and self._prompt_end(turn)[-1:].isspace():
            return turn.begun
        return turn.begun.rstrip()

    def _open_thinking_mark(self, turn: Turn) -> str:
        """The mark with which the template has opened the reply's reasoning, or "" if it has not."""
        prompt_end = self._prompt_end(turn).rstrip()
        return next((mark for mark in THINKING_MARKS if prompt_end.endswith(mark)), "")

    def _prompt_end(self, turn: Turn) -> str:
        return self._decode(self._special_tokens, turn.prompt[-_PROMPT_END_TOKENS:])

    def _special_ids(self, marks: Collection[str | None]) -> set[int]:
        return {token for token, content in self._special_tokens.items() if content in marks}

    def _detokenizer(self, shown_ids: Collection[int], turn: Turn) -> Detokenizer | None:
        """A detokenizer that writes these special tokens. With none of them, the output's own text serves."""
        if not shown_ids:
            return None
        return Detokenizer(partial(self._decode, shown_ids), turn.prompt)

    def _decode(self, shown_ids: Collection[int], ids: Iterable[int]) -> str:
        """The text of `ids`, in which the only special tokens are those of `shown_ids`."""
        kept = [token for token in ids if token in shown_ids or token not in self._special_tokens]
        return self.tokenizer.decode(
            kept,
            skip_special_tokens=False,
            clean_up_tokenization_spaces=False,
            spaces_between_special_tokens=False,
        )


class ReplyParser:
    """Parses one reply. Feed it the request's deltas in order, then finish it.

    `start` is the part of the reply that the prompt holds. It goes into `message`, but into no piece that is
    returned. With a `detokenizer` the text is made from the deltas' tokens, and their own text is ignored.
    """

    def __init__(self, turn: Turn, parser: PlainParser, start: str, detokenizer: Detokenizer | None) -> None:
        self._turn = turn
        self._parser = parser
        self._marked_text = _MarkedText(turn, detokenizer) if detokenizer else None
        self._values: dict[str, list[Any]] = {CONTENT: [], REASONING: [], CALLS: []}  # of the pieces so far
        self._parse(start)

    def feed(self, delta: Tokens) -> list[Piece]:
        text = self._marked_text.add(delta.token_ids) if self._marked_text else delta.text
        return self._parse(text)

    def finish(self) -> list[Piece]:
        """The pieces that were held back in case they began a mark."""
        text = self._marked_text.finish() if self._marked_text else ""
        return self._parse(text, is_last=True)

    def whole(self, output: Tokens) -> dict[str, Any]:
        """The message of a reply that has ended, parsed at once."""
        self.feed(output)
        self.finish()
        return self.message

    @property
    def message(self) -> dict[str, Any]:
        """The reply so far, in the form that chat templates take."""
        message = {
            "role": "assistant",
            CONTENT: "".join(self._values[CONTENT]),
            **self._parser.other_fields(),
        }
        if reasoning := "".join(self._values[REASONING]):
            message[self._parser.reasoning_name] = reasoning
        if calls := self._values[CALLS]:
            message[CALLS] = list(calls)
        return message

    def _parse(self, text: str, is_last: bool = False) -> list[Piece]:
        pieces = []
        for field, value in self._parser.feed(text, is_last):
            if field == CALLS:
                value = self._in_openai_form(value)
            self._values[field].append(value)
            pieces.append(Piece(field, value))
        return pieces

    def _in_openai_form(self, call: Mapping[str, Any]) -> dict[str, Any]:
        call_id = call.get("id") or _derive_call_id(self._turn.prompt, index=len(self._values[CALLS]))
        function = {"name": call["name"], "arguments": call["arguments"]}
        return {"id": call_id, "type": "function", "function": function}


class _MarkedText:
    """A reply's text with its marks. Like the output's own text, it leaves out the stop token or text."""

    def __init__(self, turn: Turn, detokenizer: Detokenizer) -> None:
        self._turn = turn
        self._detokenizer = detokenizer
        self._stop_ids = frozenset(turn.stop_ids)
        self._pending_stop: int | None = None  # the last token, if it is a stop token
        self._decoded_tokens = 0
        self._returned_characters = 0
        self._unstoppable_characters = 0  # those of the first `min_tokens` tokens

    def add(self, token_ids: Iterable[int]) -> str:
        """Returns the new text, short of any ending that could begin a stop text."""
        for token in token_ids:
            # A stop token that another token follows was ordinary text, which a grammar needed.
            if self._pending_stop is not None:
                self._decode(self._pending_stop)
                self._pending_stop = None
            if token in self._stop_ids:
                self._pending_stop = token
            else:
                self._decode(token)
        return self._take_new_text(is_last=False)

    def finish(self) -> str:
        """Returns the text that was held back."""
        self._detokenizer.finish()
        return self._take_new_text(is_last=True)

    def _decode(self, token: int) -> None:
        self._detokenizer.add(token)
        self._decoded_tokens += 1
        if self._decoded_tokens <= self._turn.min_tokens:
            self._unstoppable_characters = len(self._detokenizer.text)

    def _take_new_text(self, is_last: bool) -> str:
        text = self._detokenizer.text[self._returned_characters :]
        unstoppable = self._unstoppable_characters - self._returned_characters
        stop_start = find_stop_text(text, self._turn.stop_texts, searched=unstoppable)
        if stop_start is not None:
            text = text[:stop_start]
        elif not is_last:
            text = without_start_of(text, self._turn.stop_texts)
        self._returned_characters += len(text)
        return text


def _derive_call_id(prompt: Sequence[int], index: int) -> str:
    """An id for a call that has none.

    It is not random: under a launcher every rank runs the program, and all must build the same conversation.
    """
    return hashlib.blake2b(f"{prompt}{index}".encode()).hexdigest()[:_CALL_ID_LENGTH]
