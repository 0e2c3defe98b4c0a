"""A chat template, asked what it does with a record's messages.

Templates are programs: some move the system text, some open the answer with a tag, and some drop reasoning.
We learn what one does with a text by putting a mark in its place.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from zoo.data.records.fields import is_empty
from zoo.data.records.omissions import CALLS, REASONING, Omissions
from zoo.text.tokenizer import Messages, Tokenizer

MARK = "ZooMark"


class Template:
    """A tokenizer's chat template, with one record's variables."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.variables = variables

    def render(self, messages: Messages, reply: bool = False) -> str:
        return self.tokenizer.render(messages, reply, **self.variables)

    def probe(self, messages: Messages, reply: bool = False) -> str:
        """Messages of our own making, or "" if the template refuses them: that is not the record's fault."""
        with suppress(ValueError):
            return self.render(messages, reply)
        return ""

    def adapted(self, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The messages, with contents and arguments in the forms that this template takes."""
        joined = [{**message, "content": self._joined(message["content"])} for message in messages]
        if not any(_called_functions(joined)):
            return joined
        # Files hold arguments as objects or as JSON texts, and most templates write only one form rightly.
        as_objects = deepcopy(joined)
        for function in _called_functions(as_objects):
            with suppress(TypeError, ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"] or "{}")
        if self._takes_objects(as_objects):
            return as_objects
        as_texts = deepcopy(joined)
        for function in _called_functions(as_texts):
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return as_texts if self.probe(as_texts) else as_objects

    def note_lost_context(self, prompt: Messages, omissions: Omissions) -> None:
        """Note the messages and variables that the template does not write into a prompt."""
        marks = {
            index: f"{MARK}{index}x"
            for index, message in enumerate(prompt)
            if message["role"] != "assistant" and message["content"].strip()
        }
        marked = [{**each, "content": marks.get(index, each["content"])} for index, each in enumerate(prompt)]
        written = self.probe(marked, reply=True)
        for index, mark in marks.items():
            if written and mark not in written:
                role = prompt[index]["role"]
                omissions.add(role, f"the chat template leaves out a message from {role!r}")
        for key in ("tools", "documents"):
            if self.variables.get(key):
                others = {name: value for name, value in self.variables.items() if name != key}
                if self.render(prompt, True) == Template(self.tokenizer, others).probe(prompt, True):
                    omissions.add(key, f'the chat template leaves out "{key}"')

    def note_lost_calls(self, before: Messages, message: Mapping[str, Any], omissions: Omissions) -> None:
        """Some templates write no calls, and some only the first."""
        for key in message.keys() & CALLS:
            without = {name: value for name, value in message.items() if name != key}
            if self.render([*before, message]) == self.probe([*before, without]):
                omissions.add(key, f'the chat template leaves out the assistant\'s "{key}"')
        marked = deepcopy(dict(message))
        marks = []
        for index, function in enumerate(_called_functions([marked])):
            mark = f"{MARK}{index}x"
            marks.append(mark)
            if is_empty(function["arguments"]):
                function["name"] = mark
            else:
                function["arguments"] = mark if isinstance(function["arguments"], str) else {"x": mark}
        written = self.probe([*before, marked]) if marks else ""
        if written and not all(mark in written for mark in marks):
            omissions.add("tool_calls", 'the chat template leaves out some of the assistant\'s "tool_calls"')

    def note_lost_reasoning(self, before: Messages, message: Mapping[str, Any], omissions: Omissions) -> None:
        keys = [key for key in REASONING if key in message]
        written = self.probe([*before, {**message, **dict.fromkeys(keys, MARK)}]) if keys else ""
        if written and MARK not in written:
            advice = 'it may want it in the content, or a switch in "chat_template_kwargs"'
            omissions.add(keys[0], f'the chat template leaves out the assistant\'s "{keys[0]}" ({advice})')

    def _joined(self, content: str | list[str]) -> str:
        """As in `chat`: parts are joined in the template's way, or else by line breaks."""
        if isinstance(content, str):
            return content
        parts = [{"type": "text", "text": MARK}] * 2
        found = re.search(rf"{MARK}(\s*){MARK}", self.probe([{"role": "user", "content": parts}], True))
        return (found[1] if found else "\n").join(content)

    def _takes_objects(self, messages: list[dict[str, Any]]) -> bool:
        """A template that expects a text fails on an object, or prints it as Python does."""
        marked = deepcopy(messages)
        for function in _called_functions(marked):
            function["arguments"] = {MARK: MARK}
        written = self.probe(marked)
        return bool(written) and str({MARK: MARK}) not in written


def _called_functions(messages: Messages) -> Iterator[dict[str, Any]]:
    for message in messages:
        for call in message.get("tool_calls", ()):
            match call:
                case {"function": {"arguments": _} as function}:
                    yield function  # type: ignore[misc]
