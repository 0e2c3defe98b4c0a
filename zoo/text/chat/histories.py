"""Making sure that all of a conversation reaches the model.

A chat template silently skips what it has no place for. A message's text cannot simply be looked for in the
prompt, since a template may trim or escape it, and another message may hold the same text. So a copy of the
conversation is rendered with a unique marker after each text, and the markers are looked for.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from zoo.text.messages import Message, Messages, content_parts, function_of
from zoo.text.tokenization.tokenizer import Tokenizer

_INSTRUCTION_ROLES = ("system", "developer")
# A marker is a number between these. They hold only letters, which no template trims or escapes.
_MARKER_START = "zq"
_MARKER_END = "xmarkqz"


def whole_history(
    tokenizer: Tokenizer, messages: Messages, name: str, variables: Mapping[str, Any]
) -> Messages:
    """`messages` in a form of which the template drops nothing. Raises ValueError if there is no such form.

    Where a template has only one place for instructions, those that open the conversation are joined.
    `name` is what the error calls the conversation, and `variables` go to the template.
    """
    probe = _TemplateProbe(tokenizer, variables)
    joined = _with_joined_instructions(messages)
    if joined is not None and probe.keeps_all_of(messages):
        return messages
    history = joined or messages
    loss = probe.first_loss(history, joined_count=len(messages) - len(history))
    if loss:
        raise ValueError(f"in {name}, the chat template would drop {loss}")
    return history


def _with_joined_instructions(messages: Messages) -> Messages | None:
    """The conversation with its opening instructions in one system message.

    Returns None if that would change nothing, or if the instructions hold more than text.
    """
    instructions = list(takewhile(lambda message: message["role"] in _INSTRUCTION_ROLES, messages))
    roles = [message["role"] for message in instructions]
    if roles in ([], ["system"]):
        return None
    parts = []
    for message in instructions:
        parts += content_parts(message)
    if any(part["type"] != "text" for part in parts):
        return None

    first = instructions[0]
    text = "\n\n".join(part["text"] for part in parts)
    content = text if isinstance(first.get("content"), str) else [{"type": "text", "text": text}]
    system_message = {**first, "role": "system", "content": content}
    return [system_message, *messages[len(instructions) :]]


class _TemplateProbe:
    """Finds what a tokenizer's template, with one request's variables, drops of a conversation."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = dict(variables)
        # A final message that the reply continues is rendered here as a finished one.
        self._opens_reply = not self._variables.pop("continue_final_message", False)

    def keeps_all_of(self, messages: Messages) -> bool:
        try:
            return self.first_loss(messages) is None
        except ValueError:  # some templates refuse a second system message
            return False

    def first_loss(self, messages: Messages, joined_count: int = 0) -> str | None:
        """What the template drops first, with advice, or None if it drops nothing.

        `joined_count` of the caller's messages were joined to the first. The advice numbers messages as the
        caller does.
        """
        markers = _Markers()
        numbers = [0, *range(1 + joined_count, len(messages) + joined_count)]
        marked = [markers.mark_message(*pair) for pair in zip(messages, numbers, strict=True)]
        try:
            text = self._render(marked)
        except ValueError:
            # This raises the template's own refusal, unless it was only the markers that it could not take.
            self._render(messages)
            return None
        if loss := markers.first_loss_in(text):
            return loss
        if self._drops_tools(marked, text):
            return "the tools; describe them in a message instead"
        return None

    def _drops_tools(self, messages: Messages, text: str) -> bool:
        """`text` is what the template makes of `messages` when it is given the tools."""
        tools = self._variables.get("tools")
        if not tools or function_of(tools[0])["name"] in text:
            return False
        return self._render(messages, tools=None) == text

    def _render(self, messages: Messages, **changed_variables: Any) -> str:
        variables = self._variables | changed_variables
        return self._tokenizer.render(messages, self._opens_reply, **variables)


class _Markers:
    """Puts markers into copies of messages, and knows what is lost if one of them does not come through."""

    def __init__(self) -> None:
        self._losses: dict[str, str] = {}  # by the number in the marker

    def mark_message(self, message: Message, number: int) -> Message:
        calls = message.get("tool_calls")
        if calls and isinstance(calls, list | tuple):
            # The content beside a call gets no marker. Like past reasoning, many formats leave it out.
            advice = "give each call a message of its own, or write it as content"
            loss = f"a tool call of message {number}; {advice}"
            return {**message, "tool_calls": [self._mark_call(call, loss) for call in calls]}

        content = message.get("content")
        if not content:
            return message
        role = message["role"]
        place = "a user's message"
        if role in _INSTRUCTION_ROLES:
            place = f"the first system message or {place}"
        loss = f"the text of message {number}, whose role is {role!r:.40}; put that text in {place}"
        if isinstance(content, str):
            return {**message, "content": self._mark_text(content, loss)}
        return {**message, "content": [self._mark_part(part, loss) for part in content]}

    def first_loss_in(self, text: str) -> str | None:
        """The loss of the first marker that a rendered conversation lacks."""
        # The text is searched once for all markers, since a conversation may have thousands of messages.
        *before_each_end, _ = text.split(_MARKER_END)
        rendered_numbers = {piece.rpartition(_MARKER_START)[2] for piece in before_each_end}
        for number, loss in self._losses.items():
            if number not in rendered_numbers:
                return loss
        return None

    def _mark_text(self, text: str, loss: str) -> str:
        number = str(len(self._losses))
        self._losses[number] = loss
        return f"{text}{_MARKER_START}{number}{_MARKER_END}"

    def _mark_part(self, part: Mapping[str, Any], loss: str) -> Mapping[str, Any]:
        if part["type"] != "text" or not part["text"]:
            return part
        return {**part, "text": self._mark_text(part["text"], loss)}

    def _mark_call(self, call: Any, loss: str) -> Any:
        if not isinstance(call, Mapping):
            return call
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": self._mark_call(call["function"], loss)}
        if isinstance(call.get("name"), str):
            return {**call, "name": self._mark_text(call["name"], loss)}
        return call
