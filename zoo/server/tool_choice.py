"""Calls that a request demands: the reply is held to their JSON, whichever form the model would choose."""

import json
import secrets
from typing import Any

from zoo.server.bodies import ChatBody, Function, Json, NamedTool
from zoo.server.errors import refused
from zoo.text.replies.parsers import CALLS, CONTENT, Piece
from zoo.text.replies.reply import Tokens

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def forced_schema(body: ChatBody) -> Json | None:
    """The schema of a named tool's arguments, or for "required" of a list of calls. Otherwise None."""
    functions = [tool.function for tool in body.tools]
    choice = body.tool_choice
    if isinstance(choice, NamedTool):
        for function in functions:
            if function.name == choice.function.name:
                return _arguments(function)
        raise refused("tool_choice", f"names {choice.function.name!r:.80}, which is not among the tools")
    if choice == "auto" and any(function.strict for function in functions):
        raise refused(
            "tools.function.strict", 'is followed only if tool_choice is "required" or names a tool'
        )
    if choice != "required":
        return None
    if not functions:
        raise refused("tool_choice", 'is "required", but there are no tools')
    calls = [_call(function.name, f"#/$defs/tool{index}") for index, function in enumerate(functions)]
    arguments = {
        f"tool{index}": _moved(_arguments(function), f"#/$defs/tool{index}")
        for index, function in enumerate(functions)
    }
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": arguments}
    return schema if body.parallel_tool_calls else schema | {"maxItems": 1}


def _arguments(function: Function) -> Json:
    return {"type": "object"} | (function.parameters or _NO_ARGUMENTS)


def _call(name: str, arguments: str) -> Json:
    properties = {"name": {"const": name}, "arguments": {"$ref": arguments}}
    return _NO_ARGUMENTS | {"properties": properties, "required": list(properties)}


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references to its own parts hold when it lies at `root`."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    target = schema.get("$ref")
    if isinstance(target, str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved


class ForcedCalls:
    """Parses a reply to `forced_schema`. One that is cut short stays content."""

    def __init__(self, body: ChatBody) -> None:
        self._name = body.tool_choice.function.name if isinstance(body.tool_choice, NamedTool) else None
        self._text = ""

    def feed(self, delta: Tokens) -> list[Piece]:
        self._text += delta.text
        return []

    def finish(self) -> list[Piece]:
        try:
            value = json.loads(self._text)
        except (ValueError, RecursionError):
            return [Piece(CONTENT, self._text)]
        functions = value if self._name is None else [{"name": self._name, "arguments": value}]
        pieces = []
        for function in functions:
            call_id = secrets.token_hex(5)[:9]  # Mistral's templates take only ids of nine characters
            pieces.append(Piece(CALLS, {"id": call_id, "type": "function", "function": function}))
        return pieces
