"""Finding out what a chat template does with a record's messages.

Templates are programs: some move the system text, some open the answer with a tag, and some drop reasoning.
To learn what one does with a text, we put a placeholder in the text's place, and look for it in the output.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from zoo.data.records.field_names import CALLS, REASONING
from zoo.data.records.fields import is_empty
from zoo.data.records.omissions import Omissions
from zoo.text.messages import Messages, with_decoded_arguments
from zoo.text.tokenization.tokenizer import Tokenizer

PLACEHOLDER = "ZooMark"


def numbered_placeholder(number: int) -> str:
    """One of many placeholders, none of which contains another."""
    return f"{PLACEHOLDER}{number}x"


class Template:
    """A tokenizer's chat template, with one record's variables."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.variables = variables

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        return self.tokenizer.render(messages, add_generation_prompt, **self.variables)

    def probe(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        """Render messages that we made up. A refusal gives "", since it is not the record's fault."""
        try:
            return self.render(messages, add_generation_prompt)
        except ValueError:
            return ""

    def adapt(self, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The messages, with their contents and calls' arguments in the forms that this template takes."""
        joined = [{**message, "content": self._join_parts(message["content"])} for message in messages]
        if not any(_called_functions(joined)):
            return joined
        # Files hold arguments as objects or as JSON texts, and most templates write only one form rightly.
        with_objects = [with_decoded_arguments(message) for message in joined]
        if self._takes_arguments_as_objects(with_objects):
            return with_objects
        with_texts = _with_arguments_as_texts(joined)
        return with_texts if self.probe(with_texts) else with_objects

    def _join_parts(self, content: str | list[str]) -> str:
        """Join a content's texts as `model.chat` does: in the template's way, or else by line breaks."""
        if isinstance(content, str):
            return content
        part = {"type": "text", "text": PLACEHOLDER}
        text = self.probe([{"role": "user", "content": [part, part]}], add_generation_prompt=True)
        match = re.search(rf"{PLACEHOLDER}(\s*){PLACEHOLDER}", text)
        separator = match[1] if match else "\n"
        return separator.join(content)

    def _takes_arguments_as_objects(self, messages: list[dict[str, Any]]) -> bool:
        """A template that expects a JSON text fails on an object, or prints it as Python does."""
        arguments = {PLACEHOLDER: PLACEHOLDER}
        probed = deepcopy(messages)
        for function in _called_functions(probed):
            function["arguments"] = arguments
        text = self.probe(probed)
        return bool(text) and str(arguments) not in text

    def note_lost_messages(self, prompt: Messages, omissions: Omissions) -> None:
        """Note the messages of a prompt, other than the assistant's, that the template does not write."""
        roles_by_placeholder = {}
        probed = []
        for index, message in enumerate(prompt):
            if message["role"] != "assistant" and message["content"].strip():
                placeholder = numbered_placeholder(index)
                roles_by_placeholder[placeholder] = message["role"]
                message = {**message, "content": placeholder}
            probed.append(message)
        text = self.probe(probed, add_generation_prompt=True)
        for placeholder, role in roles_by_placeholder.items():
            if text and placeholder not in text:
                omissions.add(role, f"the chat template leaves out a message from {role!r}")

    def note_lost_variables(self, prompt: Messages, omissions: Omissions) -> None:
        """Note the tools and documents without which the template writes the same prompt."""
        for key in ("tools", "documents"):
            if not self.variables.get(key):
                continue
            text = self.render(prompt, add_generation_prompt=True)
            template_without = Template(self.tokenizer, _without(self.variables, key))
            if text == template_without.probe(prompt, add_generation_prompt=True):
                omissions.add(key, f'the chat template leaves out "{key}"')

    def note_lost_calls(self, earlier: Messages, message: Mapping[str, Any], omissions: Omissions) -> None:
        """Note the calls in `message` that are not written. Some templates write none, and some the first."""
        for key in message.keys() & CALLS:
            if self.render([*earlier, message]) == self.probe([*earlier, _without(message, key)]):
                omissions.add(key, f'the chat template leaves out the assistant\'s "{key}"')

        probed = deepcopy(dict(message))
        placeholders = []
        for index, function in enumerate(_called_functions([probed])):
            placeholder = numbered_placeholder(index)
            placeholders.append(placeholder)
            if is_empty(function["arguments"]):
                function["name"] = placeholder
            elif isinstance(function["arguments"], str):
                function["arguments"] = placeholder
            else:
                function["arguments"] = {"x": placeholder}
        if not placeholders:
            return
        text = self.probe([*earlier, probed])
        if text and not all(placeholder in text for placeholder in placeholders):
            omissions.add("tool_calls", 'the chat template leaves out some of the assistant\'s "tool_calls"')

    def note_lost_reasoning(
        self, earlier: Messages, message: Mapping[str, Any], omissions: Omissions
    ) -> None:
        """Note the reasoning of `message`, if the template does not write it even in the last turn."""
        keys = [key for key in REASONING if key in message]
        if not keys:
            return
        probed = {**message, **dict.fromkeys(keys, PLACEHOLDER)}
        text = self.probe([*earlier, probed])
        if text and PLACEHOLDER not in text:
            advice = 'it may want it in the content, or a switch in "chat_template_kwargs"'
            omissions.add(keys[0], f'the chat template leaves out the assistant\'s "{keys[0]}" ({advice})')


def _with_arguments_as_texts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages = deepcopy(messages)
    for function in _called_functions(messages):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def _called_functions(messages: Messages) -> Iterator[dict[str, Any]]:
    """The `function` of each call that has arguments. Changing one changes the message."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            match call:
                case {"function": {"arguments": _} as function}:
                    yield function  # type: ignore[misc]


def _without(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}
