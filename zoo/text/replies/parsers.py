"""Parsers that sort a reply's text, as it arrives, into content, reasoning and tool calls."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from zoo.text.replies.arguments import Parameters, Tools
from zoo.text.replies.tool_calls import CallForm

CONTENT, REASONING, CALLS = "content", "reasoning_content", "tool_calls"
REASONING_NAMES = (REASONING, "reasoning", "thinking")
THINKING_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_PARAMETER_TAGS = re.compile(r"\s*(?:<function=[^>]+>)?(\s*<parameter=.*?)(?:</function>\s*)?", re.DOTALL)


class Piece(NamedTuple):
    """More text of the field "content" or "reasoning_content", or one whole call of "tool_calls"."""

    field: str
    value: Any


class PlainParser:
    """All of the text is content."""

    reasoning_name = REASONING

    def feed(self, text: str, last: bool = False) -> Iterator[Piece]:
        if text:
            yield Piece(CONTENT, text)

    def other_fields(self) -> dict[str, Any]:
        """What a finished message holds besides its pieces."""
        return {}


class MarkParser(PlainParser):
    """Reasoning first, then content and, with a `form`, calls. Space beside a mark is dropped."""

    def __init__(self, form: CallForm | None, tools: Tools) -> None:
        self.form, self.tools = form, tools
        self._text = ""  # not yet sorted
        self._state = self._start
        self._closing = ""  # of the reasoning
        self._after_mark = self._has_content = False
        self._lead = ""  # what came between the content and the open call

    def feed(self, text: str, last: bool = False) -> Iterator[Piece]:
        self._text += text
        while True:
            before = (self._state, len(self._text))
            yield from (piece for piece in self._state(last) if piece.value)
            if before == (self._state, len(self._text)):
                return

    def _start(self, last: bool) -> list[Piece]:
        text = self._text.lstrip()
        for opening, closing in THINKING_MARKS.items():
            if text.startswith(opening):
                self._text, self._closing, self._after_mark = text.removeprefix(opening), closing, True
                self._state = self._reasoning
                return []
        if last or not any(opening.startswith(text) for opening in THINKING_MARKS):
            self._state = self._content
        return []

    def _reasoning(self, last: bool) -> list[Piece]:
        text, mark = self._until([self._closing], last)
        if mark:
            self._state = self._content
        return [Piece(REASONING, text)]

    def _content(self, last: bool) -> list[Piece]:
        form = self.form
        if form and form.unmarked and not self._has_content and self._text.lstrip().startswith("{"):
            self._state, self._lead = self._call, ""
            return []
        text, self._lead = self._until([form.opening] if form else [], last)
        self._has_content |= bool(text)
        if self._lead:
            self._state = self._call
        return [Piece(CONTENT, text)]

    def _call(self, last: bool) -> list[Piece]:
        assert self.form
        body, closing, rest = self._text.partition(self.form.closing or self.form.opening)
        if not closing and not last:
            return []
        if not self.form.closing:
            closing, rest = "", closing + rest
        self._text, self._state = rest, self._content
        try:
            calls = self.form.read(body, self.tools)
        except (ValueError, RecursionError):  # what is not a call is kept as it was written
            self._has_content, self._after_mark = True, False
            return [Piece(CONTENT, self._lead + body + closing)]
        self._after_mark = not self._has_content
        return [Piece(CALLS, call) for call in calls]

    def _until(self, marks: list[str], last: bool) -> tuple[str, str]:
        """Take the text that is surely before the mark, and any mark with its leading space."""
        if self._after_mark:
            self._text = self._text.lstrip()
            self._after_mark = not self._text
        for mark in marks:
            before, found, rest = self._text.partition(mark)
            if found:
                text, self._text, self._after_mark = before.rstrip(), rest, True
                return text, before[len(text) :] + mark
        text = self._text if last or not marks else without_start_of(self._text, marks).rstrip()
        self._text = self._text[len(text) :]
        return text, ""


class TemplateParser(PlainParser):
    """transformers' parser, for a tokenizer with a `response_template`. `prompt` may have begun the reply."""

    def __init__(self, tokenizer: Any, prompt: str, tools: Tools) -> None:
        self._tools = tools
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=_with_plain_types(tools) or None)
        fields = tokenizer.response_template["fields"]
        self.reasoning_name = next((name for name in REASONING_NAMES if name in fields), REASONING)
        self._events = list(self._parser.initial_events)
        self._message: dict[str, Any] = {}
        self._unsorted = ""  # the text since the last piece
        self._call_text = ""  # of the open region, if it is a call
        self._failed = False
        self._space: str | None = None  # held until more text follows; None at the start of a region
        self._streamed = False

    def feed(self, text: str, last: bool = False) -> Iterator[Piece]:
        self._unsorted += text
        try:
            if not self._failed:
                events, self._events = self._events + self._parser.feed(text), []
                yield from self._pieces(events)
                if last:
                    self._message, events = self._parser.finalize()
                    yield from self._pieces(events)
        except (ValueError, LookupError, TypeError, RecursionError):  # a call that is cut short or malformed
            self._failed = True
        if self._failed:
            text, self._unsorted = self._unsorted, ""
            yield from super().feed(text)

    def other_fields(self) -> dict[str, Any]:
        known = (CONTENT, CALLS, *REASONING_NAMES)
        return {name: value for name, value in self._message.items() if name not in known}

    def _pieces(self, events: Iterable[Mapping[str, Any]]) -> Iterator[Piece]:
        for event in events:
            field = REASONING if event["field"] in REASONING_NAMES else event["field"]
            is_text = field in (CONTENT, REASONING)
            if event["type"] == "region_open":
                self._space, self._streamed = None, False
                self._call_text = ""
            elif event["type"] == "region_chunk" and field == CALLS:
                self._call_text += event["text"]
            elif event["type"] == "region_chunk" and is_text and not event["dirty"]:
                self._unsorted, self._streamed = self._unsorted.partition(event["text"])[2], True
                text = event["text"].lstrip() if self._space is None else self._space + event["text"]
                if text:
                    self._space = text[len(text.rstrip()) :]
                if text.rstrip():
                    yield Piece(field, text.rstrip())
            elif event["type"] == "region_close" and field == CALLS:
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                calls = [_flat_call(call) for call in calls]
                if len(calls) == 1:
                    calls = [self._checked(calls[0])]
                yield from [Piece(CALLS, call) for call in calls]
                self._unsorted = ""
            elif event["type"] == "region_close" and is_text and not self._streamed and event["value"]:
                yield Piece(field, str(event["value"]))

    def _checked(self, call: dict[str, Any]) -> dict[str, Any]:
        """In tags, transformers' parser skips what does not pair up, and may take a string for a number."""
        parameters = Parameters(self._tools, call["name"])
        if tags := _PARAMETER_TAGS.fullmatch(self._call_text):
            return call | {"arguments": parameters.read_tags(tags[1])}
        if self._call_text.lstrip().startswith("<"):
            for value in dict(call["arguments"]).values():
                parameters.require_closed(value if isinstance(value, str) else "")
        return call


def _with_plain_types(tools: Tools) -> list[dict[str, Any]]:
    """transformers' parser reads only the types that a parameter names itself."""
    names = [tool.get("function", tool)["name"] for tool in tools]
    plain = []
    for name in names:
        parameters = {"type": "object", "properties": Parameters(tools, name).declared_types()}
        plain.append({"type": "function", "function": {"name": name, "parameters": parameters}})
    return plain


def _flat_call(call: Any) -> dict[str, Any]:
    function = dict(call).get("function", call)
    own_id = {"id": call["id"]} if "id" in call else {}
    return {"name": function["name"], "arguments": dict(function).get("arguments", {}), **own_id}


def without_start_of(text: str, marks: Iterable[str]) -> str:
    """`text` without an end that could grow into one of `marks`."""
    starts = (size for mark in marks for size in range(len(mark)) if text.endswith(mark[:size]))
    return text[: len(text) - max(starts, default=0)]
