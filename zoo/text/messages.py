"""Chat messages, in the form that transformers' chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
Messages = Sequence[Message]
Tools = Sequence[Mapping[str, Any]]


def content_parts(message: Message) -> list[Mapping[str, Any]]:
    """A message's content as a list of parts. A plain string is one part."""
    content = message.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content)


def function_of(tool: Mapping[str, Any]) -> Any:
    """The name and the rest of a tool or a call, which may or may not have OpenAI's "function" wrapper."""
    return tool.get("function", tool)


def with_decoded_arguments(message: Message) -> dict[str, Any]:
    """A copy of a message whose tool calls hold their arguments as objects, and not as JSON texts.

    OpenAI's format holds texts, which most templates would quote a second time. Arguments that are not
    valid JSON stay as they are.
    """
    calls = message.get("tool_calls")
    if not calls:
        return dict(message)
    return {**message, "tool_calls": [_decoded_call(call) for call in calls]}


def _decoded_call(call: Any) -> Any:
    match call:
        case {"function": {"arguments": text} as function}:
            try:
                arguments = json.loads(text or "{}")
            except (TypeError, ValueError, RecursionError):
                return call
            return {**call, "function": {**function, "arguments": arguments}}  # type: ignore[dict-item]
    return call
