"""The formats in which models write tool calls, for tokenizers that have no `response_template`."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from zoo.text.messages import Tools, function_of
from zoo.text.replies.arguments import JSON_DECODER, Parameters

Call = dict[str, Any]  # it has a "name", "arguments", and perhaps an "id"

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_FUNCTION_TAG = re.compile(r"<function=(?P<name>[^>\n]+)>(?P<parameters>.*)</function>", re.DOTALL)
_NAME_THEN_ARGUMENTS = re.compile(
    r"(?P<name>[\w.-]+)(?:\[CALL_ID\](?P<id>\w+))?(?:\[ARGS\])?(?P<arguments>\{.*)", re.DOTALL
)


@dataclass(frozen=True)
class CallFormat:
    """Calls follow the mark `opening`, up to `closing`, the next `opening` or the end of the reply."""

    opening: str
    closing: str | None
    read: Callable[[str, Tools], list[Call]]  # raises ValueError if the text between the marks is not calls
    may_omit_opening: bool = False  # a reply that is JSON from its start may be a call too
    inner_marks: tuple[str, ...] = ()  # special tokens within a call, which `read` must see


def detect_call_format(template: str, added_tokens: Container[str]) -> CallFormat:
    """The chat template counts for more than the tokens, since a fine-tune keeps its base's vocabulary."""
    for call_format in (HERMES, MISTRAL):
        if call_format.opening in template:
            return call_format
    for call_format in (MISTRAL, LLAMA_3):
        if call_format.opening in added_tokens:
            return call_format
    return HERMES


def _read_json_calls(text: str) -> list[Call]:
    """Objects with a name and arguments: one, a list of them, or several with semicolons between."""
    values: list[Any] = []
    while text := text.lstrip("; \n\r\t"):
        value, end = JSON_DECODER.raw_decode(text)
        values += value if isinstance(value, list) else [value]
        text = text[end:]
    if not values:
        raise ValueError("there is no call")
    return [_checked_call(value) for value in values]


def _checked_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call has no name")
    if value.keys() - _CALL_KEYS:
        raise ValueError("the object is something other than a call")
    if "arguments" in value and "parameters" in value:
        raise ValueError("a call has two sets of arguments")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = JSON_DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are not an object")
    call = {"name": value["name"], "arguments": arguments}
    if isinstance(value.get("id"), str):
        call["id"] = value["id"]
    return call


def _read_hermes(text: str, tools: Tools) -> list[Call]:
    """JSON, or the tags of Qwen3-Coder and later, whose values take their types from the tool."""
    tag = _FUNCTION_TAG.fullmatch(text.strip())
    if not tag:
        return _read_json_calls(text)
    arguments = Parameters(tools, tag["name"]).read_tags(tag["parameters"])
    return [{"name": tag["name"], "arguments": arguments}]


def _read_llama_3(text: str, tools: Tools) -> list[Call]:
    """JSON that names a tool. Other JSON is no call, since this format needs no mark before one."""
    calls = _read_json_calls(text)
    tool_names = [function_of(tool).get("name") for tool in tools]
    if any(call["name"] not in tool_names for call in calls):
        raise ValueError("the object names no tool")
    return calls


def _read_mistral(text: str, tools: Tools) -> list[Call]:
    """A JSON list or, since version 11 of Mistral's tokenizer, a name and then its arguments."""
    named_call = _NAME_THEN_ARGUMENTS.fullmatch(text.strip())
    if not named_call:
        return _read_json_calls(text)
    return [_checked_call(named_call.groupdict())]


HERMES = CallFormat("<tool_call>", "</tool_call>", _read_hermes)
LLAMA_3 = CallFormat("<|python_tag|>", None, _read_llama_3, may_omit_opening=True)
MISTRAL = CallFormat("[TOOL_CALLS]", None, _read_mistral, inner_marks=("[ARGS]", "[CALL_ID]"))
