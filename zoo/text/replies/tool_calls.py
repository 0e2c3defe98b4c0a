"""The forms in which models write tool calls, for tokenizers that do not state their own."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from zoo.text.replies.arguments import DECODER, Parameters, Tools

Call = dict[str, Any]  # with a name, arguments, and perhaps an id

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\](\w+))?(?:\[ARGS\])?(\{.*)", re.DOTALL)


@dataclass(frozen=True)
class CallForm:
    """Calls follow `opening`, up to `closing`, the next `opening` or the end of the reply."""

    opening: str
    closing: str | None
    read: Callable[[str, Tools], list[Call]]  # raises ValueError if the text is not calls
    unmarked: bool = False  # a reply that is JSON from its start may be a call too
    inner_marks: tuple[str, ...] = ()


def call_form(template: str, tokens: Container[str]) -> CallForm:
    """The template speaks first, since fine-tunes keep the vocabulary of their base."""
    for form in (HERMES, MISTRAL):
        if form.opening in template:
            return form
    return next((form for form in (MISTRAL, LLAMA_3) if form.opening in tokens), HERMES)


def json_calls(text: str, tools: Tools) -> list[Call]:
    """Objects with a name and arguments: one, a list of them, or several with semicolons between."""
    values: list[Any] = []
    while text := text.lstrip("; \n\r\t"):
        value, end = DECODER.raw_decode(text)
        values, text = values + (value if isinstance(value, list) else [value]), text[end:]
    if not values:
        raise ValueError("there is no call")
    return [_call(value) for value in values]


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call has no name")
    if value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("the object is something other than a call")
    if "arguments" in value and "parameters" in value:
        raise ValueError("a call has two sets of arguments")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are not an object")
    own_id = {"id": value["id"]} if isinstance(value.get("id"), str) else {}
    return {"name": value["name"], "arguments": arguments, **own_id}


def _hermes(text: str, tools: Tools) -> list[Call]:
    """JSON, or the tags of Qwen3-Coder and later, whose values take their types from the tool."""
    if not (function := _FUNCTION.fullmatch(text.strip())):
        return json_calls(text, tools)
    name, body = function.groups()
    return [{"name": name, "arguments": Parameters(tools, name).read_tags(body)}]


def _llama_3(text: str, tools: Tools) -> list[Call]:
    """With no mark before it, JSON is a call only if it names a tool."""
    calls, names = json_calls(text, tools), [tool.get("function", tool).get("name") for tool in tools]
    if any(call["name"] not in names for call in calls):
        raise ValueError("the object names no tool")
    return calls


def _mistral(text: str, tools: Tools) -> list[Call]:
    """A JSON list or, since version 11 of its tokenizer, a name and then its arguments."""
    if named := _NAMED.fullmatch(text.strip()):
        return [_call({"name": named[1], "id": named[2], "arguments": named[3]})]
    return json_calls(text, tools)


HERMES = CallForm("<tool_call>", "</tool_call>", _hermes)
LLAMA_3 = CallForm("<|python_tag|>", None, _llama_3, unmarked=True)
MISTRAL = CallForm("[TOOL_CALLS]", None, _mistral, inner_marks=("[ARGS]", "[CALL_ID]"))
