"""Making sure that all of a conversation reaches the model. A template skips what it has no place for."""

from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from zoo.text.processors import content_parts
from zoo.text.tokenizer import Messages, Tokenizer

_INSTRUCTING = ("system", "developer")


def whole_history(tokenizer: Tokenizer, messages: Messages, name: str, **variables: Any) -> Messages:
    """`messages` in a form of which the template drops nothing. `variables` go to the template.

    Where a template has one place for instructions, those that open the conversation share it.
    """
    reply = not variables.pop("continue_final_message", False)

    def render(shown: Messages, **changes: Any) -> str:
        return tokenizer.render(shown, reply, **variables | changes)

    tools = variables.get("tools")
    joined = _with_joined_instructions(messages)
    if joined is None:
        fault = _fault(render, messages, tools, 0)
    elif _is_whole(render, messages, tools):
        return messages
    else:
        fault = _fault(render, joined, tools, len(messages) - len(joined))
    if fault:
        raise ValueError(f"in {name}, the chat template would drop {fault}")
    return joined or messages


def _is_whole(render: Callable[..., str], messages: Messages, tools: Any) -> bool:
    try:
        return not _fault(render, messages, tools, 0)
    except ValueError:  # some templates refuse a second system message
        return False


def _with_joined_instructions(messages: Messages) -> Messages | None:
    """None if that would change nothing."""
    leading = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    parts = [part for message in leading for part in content_parts(message)]
    if [message["role"] for message in leading] in ([], ["system"]):
        return None
    if any(part["type"] != "text" for part in parts):
        return None
    text = "\n\n".join(part["text"] for part in parts)
    in_parts = not isinstance(leading[0].get("content"), str)
    content = [{"type": "text", "text": text}] if in_parts else text
    return [{**leading[0], "role": "system", "content": content}, *messages[len(leading) :]]


def _fault(render: Callable[..., str], messages: Messages, tools: Any, skipped: int) -> str | None:
    """What the template drops first, with the way out. `skipped` messages were joined to the first.

    A text cannot simply be looked for, since a template may trim or escape it, and another message may hold
    the same. So each gets a mark of its own.
    """
    faults: dict[str, str] = {}  # by mark

    def marked(text: str, fault: str) -> str:
        mark = f"zq{len(faults)}xmarkqz"
        faults[mark] = fault
        return text + mark

    numbers = [0, *range(1 + skipped, len(messages) + skipped)]
    probe = [_marked_message(*pair, marked) for pair in zip(messages, numbers, strict=True)]
    try:
        text = render(probe)
    except ValueError:
        render(messages)  # raises its own refusal, unless it was the marks that the template could not take
        return None
    # In one pass, since a conversation may have thousands of messages.
    found = {f"zq{piece.rpartition('zq')[2]}xmarkqz" for piece in text.split("xmarkqz")[:-1]}
    lost = next((fault for mark, fault in faults.items() if mark not in found), None)
    if lost or not tools or tools[0].get("function", tools[0])["name"] in text:
        return lost
    return "the tools; describe them in a message instead" if render(probe, tools=None) == text else None


def _marked_message(
    message: Mapping[str, Any], number: int, marked: Callable[[str, str], str]
) -> Mapping[str, Any]:
    role = message["role"]
    calls = message.get("tool_calls")
    if calls and isinstance(calls, list | tuple):
        # The words beside a call are not checked. Like past reasoning, many formats leave them out.
        fault = (
            f"a tool call of message {number}; give each call a message of its own, or write it as content"
        )
        return {**message, "tool_calls": [_marked_call(call, fault, marked) for call in calls]}
    place = "the first system message or a user's message" if role in _INSTRUCTING else "a user's message"
    fault = f"the text of message {number}, whose role is {role!r:.40}; put that text in {place}"
    content = message.get("content")
    if not content:
        return message
    if isinstance(content, str):
        return {**message, "content": marked(content, fault)}
    parts = [
        {**part, "text": marked(part["text"], fault)} if part["type"] == "text" and part["text"] else part
        for part in content
    ]
    return {**message, "content": parts}


def _marked_call(call: Any, fault: str, marked: Callable[[str, str], str]) -> Any:
    if not isinstance(call, Mapping):
        return call
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _marked_call(call["function"], fault, marked)}
    return {**call, "name": marked(call["name"], fault)} if isinstance(call.get("name"), str) else call
