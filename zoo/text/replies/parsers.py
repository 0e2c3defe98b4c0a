"""Parsers that sort a reply's text, as it arrives, into content, reasoning and tool calls."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from zoo.text.messages import Tools, function_of
from zoo.text.replies.arguments import Parameters
from zoo.text.replies.tool_calls import Call, CallFormat
from zoo.text.stop_texts import without_start_of

# The fields of an assistant's message.
CONTENT = "content"
REASONING = "reasoning_content"
CALLS = "tool_calls"
_REASONING_NAMES = (REASONING, "reasoning", "thinking")  # templates differ in what they call that field

# Each mark that opens a reply's reasoning, with the one that closes it.
THINKING_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_PARAMETER_TAGS = re.compile(r"\s*(?:<function=[^>]+>)?(\s*<parameter=.*?)(?:</function>\s*)?", re.DOTALL)


class Piece(NamedTuple):
    """More text of the field "content" or "reasoning_content", or one whole call of "tool_calls"."""

    field: str
    value: Any


class PlainParser:
    """The simplest parser, to which all of the text is content."""

    reasoning_name = REASONING  # the key under which the finished message holds its reasoning

    def feed(self, text: str, is_last: bool = False) -> Iterator[Piece]:
        """The pieces that are certain, now that `text` has followed what came before."""
        if text:
            yield Piece(CONTENT, text)

    def other_fields(self) -> dict[str, Any]:
        """What a finished message holds besides its pieces."""
        return {}


class MarkParser(PlainParser):
    """Reads any reasoning, and then content with calls in it. Without a `call_format` it reads no calls.

    It is a state machine. Each `_read_` method is a state, which takes what it can of the buffer and may
    name the next state. White space beside a mark is dropped.
    """

    def __init__(self, call_format: CallFormat | None, tools: Tools) -> None:
        self._call_format = call_format
        self._tools = tools
        self._buffer = ""  # the text that is not yet sorted
        self._state = self._read_start
        self._reasoning_closing = ""
        self._call_opening = ""  # the open call's mark, with the space before it
        self._is_after_mark = False  # so that leading space is dropped
        self._has_content = False

    def feed(self, text: str, is_last: bool = False) -> Iterator[Piece]:
        self._buffer += text
        while True:
            state = self._state
            buffered = len(self._buffer)
            for piece in state(is_last):
                if piece.value:
                    yield piece
            needs_more_text = self._state == state and len(self._buffer) == buffered
            if needs_more_text:
                return

    def _read_start(self, is_last: bool) -> list[Piece]:
        """Waits until the text shows whether it opens with reasoning."""
        text = self._buffer.lstrip()
        for opening, closing in THINKING_MARKS.items():
            if text.startswith(opening):
                self._buffer = text.removeprefix(opening)
                self._reasoning_closing = closing
                self._is_after_mark = True
                self._state = self._read_reasoning
                return []
        could_become_mark = any(opening.startswith(text) for opening in THINKING_MARKS)
        if is_last or not could_become_mark:
            self._state = self._read_content
        return []

    def _read_reasoning(self, is_last: bool) -> list[Piece]:
        text, closing = self._take_until(self._reasoning_closing, is_last)
        if closing:
            self._state = self._read_content
        return [Piece(REASONING, text)]

    def _read_content(self, is_last: bool) -> list[Piece]:
        if self._is_at_unmarked_call():
            self._call_opening = ""
            self._state = self._read_call
            return []
        mark = self._call_format.opening if self._call_format else None
        text, self._call_opening = self._take_until(mark, is_last)
        if text:
            self._has_content = True
        if self._call_opening:
            self._state = self._read_call
        return [Piece(CONTENT, text)]

    def _read_call(self, is_last: bool) -> list[Piece]:
        """Waits for the whole call. Text that proves to be no call becomes content, marks and all."""
        call_format = self._call_format
        assert call_format is not None
        body, end_mark, rest = self._buffer.partition(call_format.closing or call_format.opening)
        if not end_mark and not is_last:
            return []
        if call_format.closing:
            closing = end_mark
            self._buffer = rest
        else:  # the mark that ended this call opens the next one
            closing = ""
            self._buffer = end_mark + rest
        self._state = self._read_content

        try:
            calls = call_format.read(body, self._tools)
        except (ValueError, RecursionError):
            self._has_content = True
            self._is_after_mark = False
            return [Piece(CONTENT, self._call_opening + body + closing)]
        self._is_after_mark = not self._has_content
        return [Piece(CALLS, call) for call in calls]

    def _is_at_unmarked_call(self) -> bool:
        if self._call_format is None or not self._call_format.may_omit_opening or self._has_content:
            return False
        return self._buffer.lstrip().startswith("{")

    def _take_until(self, mark: str | None, is_last: bool) -> tuple[str, str]:
        """Take from the buffer the text that surely comes before `mark`, and the mark if it has arrived.

        Returns that text, and the mark with the space before it, or else "".
        """
        if self._is_after_mark:
            self._buffer = self._buffer.lstrip()
            self._is_after_mark = not self._buffer
        if mark and mark in self._buffer:
            before, _, self._buffer = self._buffer.partition(mark)
            self._is_after_mark = True
            text = before.rstrip()
            return text, before.removeprefix(text) + mark
        text = self._buffer
        if mark and not is_last:
            text = without_start_of(text, [mark]).rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, ""


class TemplateParser(PlainParser):
    """Wraps transformers' parser, for a tokenizer with a `response_template`.

    That parser reports regions of the text, each of which is one field, as they open, grow and close. It is
    given the `prompt`, which may have opened the first region. If it fails, the rest of the text is content.
    """

    def __init__(self, tokenizer: Any, prompt: str, tools: Tools) -> None:
        self._tools = tools
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=_with_plain_types(tools) or None)
        fields = tokenizer.response_template["fields"]
        self.reasoning_name = next((name for name in _REASONING_NAMES if name in fields), REASONING)
        self._initial_events = list(self._parser.initial_events)
        self._message: dict[str, Any] = {}  # transformers' result, once the reply has ended
        self._unsorted_text = ""  # all that has come since the last piece
        self._has_failed = False
        # These describe the open region.
        self._call_text = ""
        self._has_streamed = False
        self._trailing_space: str | None = None  # held back until more text follows; None before any text

    def feed(self, text: str, is_last: bool = False) -> Iterator[Piece]:
        self._unsorted_text += text
        if not self._has_failed:
            try:
                yield from self._parse(text, is_last)
            except (ValueError, LookupError, TypeError, RecursionError):  # a call is cut short or malformed
                self._has_failed = True
        if self._has_failed:
            content = self._unsorted_text
            self._unsorted_text = ""
            yield from super().feed(content)

    def other_fields(self) -> dict[str, Any]:
        sent_as_pieces = (CONTENT, CALLS, *_REASONING_NAMES)
        return {name: value for name, value in self._message.items() if name not in sent_as_pieces}

    def _parse(self, text: str, is_last: bool) -> Iterator[Piece]:
        events = self._initial_events + self._parser.feed(text)
        self._initial_events = []
        yield from self._pieces_of(events)
        if is_last:
            self._message, events = self._parser.finalize()
            yield from self._pieces_of(events)

    def _pieces_of(self, events: Iterable[Mapping[str, Any]]) -> Iterator[Piece]:
        for event in events:
            field = REASONING if event["field"] in _REASONING_NAMES else event["field"]
            if event["type"] == "region_open":
                self._call_text = ""
                self._has_streamed = False
                self._trailing_space = None
            elif field == CALLS:
                yield from self._on_call_event(event)
            elif field in (CONTENT, REASONING):
                yield from self._on_text_event(field, event)

    def _on_text_event(self, field: str, event: Mapping[str, Any]) -> Iterator[Piece]:
        # A "dirty" chunk is raw text that transformers parses further, so its region is sent when it closes.
        if event["type"] == "region_chunk" and not event["dirty"]:
            _, _, self._unsorted_text = self._unsorted_text.partition(event["text"])
            self._has_streamed = True
            if text := self._without_outer_space(event["text"]):
                yield Piece(field, text)
        elif event["type"] == "region_close" and not self._has_streamed and event["value"]:
            yield Piece(field, str(event["value"]))

    def _without_outer_space(self, chunk: str) -> str:
        """What to send of a chunk, so that the region's pieces add up to its stripped text."""
        text = chunk.lstrip() if self._trailing_space is None else self._trailing_space + chunk
        stripped = text.rstrip()
        if text:
            self._trailing_space = text[len(stripped) :]
        return stripped

    def _on_call_event(self, event: Mapping[str, Any]) -> Iterator[Piece]:
        if event["type"] == "region_chunk":
            self._call_text += event["text"]
        elif event["type"] == "region_close":
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
            calls = [_unwrapped_call(value) for value in values]
            if len(calls) == 1:
                calls = [self._with_checked_tags(calls[0])]
            for call in calls:
                yield Piece(CALLS, call)
            self._unsorted_text = ""

    def _with_checked_tags(self, call: Call) -> Call:
        """Read a call again if it is written in tags. Raises ValueError if they do not pair up.

        transformers' parser skips such tags, and may take a string for a number.
        """
        parameters = Parameters(self._tools, call["name"])
        if tags := _PARAMETER_TAGS.fullmatch(self._call_text):
            return call | {"arguments": parameters.read_tags(tags[1])}
        is_in_other_tags = self._call_text.lstrip().startswith("<")
        if is_in_other_tags:
            for value in dict(call["arguments"]).values():
                if isinstance(value, str):
                    parameters.require_closed(value)
        return call


def _with_plain_types(tools: Tools) -> list[dict[str, Any]]:
    """The tools for transformers' parser, which reads only the types that a parameter names itself."""
    plain_tools = []
    for tool in tools:
        name = function_of(tool)["name"]
        parameters = {"type": "object", "properties": Parameters(tools, name).declared_types()}
        plain_tools.append({"type": "function", "function": {"name": name, "parameters": parameters}})
    return plain_tools


def _unwrapped_call(value: Any) -> Call:
    """`value` is whatever JSON the model wrote."""
    function = function_of(value) if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError("a call is not an object")
    call = {"name": function["name"], "arguments": function.get("arguments", {})}
    if "id" in value:
        call["id"] = value["id"]
    return call
