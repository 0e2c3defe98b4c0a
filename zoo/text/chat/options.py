"""The options that go with a conversation."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zoo.core.checks import one_of
from zoo.core.prompt import Prompt
from zoo.text.chat.histories import whole_history
from zoo.text.processors import content_parts
from zoo.text.prompts import PromptReader
from zoo.text.replies.arguments import Tools
from zoo.text.tokenizer import Messages, Tokenizer

_NAMES = ("tools", "continue_final_message", "template_options")
_PATTERNS = ("json_schema", "regex", "choices")


@dataclass(frozen=True)
class ChatSettings:
    tools: Tools
    continues: bool
    variables: Mapping[str, Any]  # all that goes to the template
    is_plain: bool  # the reply is held to a pattern

    def prompt(self, reader: PromptReader, messages: Messages, name: str) -> Prompt:
        """It holds every message, or the conversation is refused."""
        checked = reader.checked_messages(messages, name)
        whole = whole_history(reader.tokenizer, checked, name, **self.variables)
        return reader.chat(whole, name, not self.continues, **self.variables)

    def begun(self, messages: Messages) -> str:
        """The text that the reply continues."""
        parts = content_parts(messages[-1]) if self.continues else []
        return "".join(part["text"] for part in parts if part["type"] == "text")


def read_chat_options(
    options: Mapping[str, Any], tokenizer: Tokenizer
) -> tuple[ChatSettings, dict[str, Any]]:
    given = {name: value for name, value in options.items() if value is not None}
    continues = one_of("continue_final_message", given.get("continue_final_message", False), (False, True))
    tools = _tools(given.get("tools", []))
    variables = _variables(given.get("template_options", {}), tokenizer)
    if tools:
        if "tools" not in tokenizer.template_text:
            raise ValueError(f"the chat template in {tokenizer.folder} has no place for tools")
        variables["tools"] = tools
    if continues:
        variables["continue_final_message"] = True
    settings = ChatSettings(tools, bool(continues), variables, any(name in given for name in _PATTERNS))
    return settings, _sampling(options)


def without_chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a prompt that is no conversation."""
    if given := [name for name in _NAMES if options.get(name)]:
        raise ValueError(f"{', '.join(given)} can only go with a conversation, which is a list of messages")
    return _sampling(options)


def _sampling(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _NAMES}


def _tools(tools: Any) -> Tools:
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list of functions or of their descriptions, not {tools!r:.80}")
    return [_described(tool) for tool in tools]


def _described(tool: Any) -> Mapping[str, Any]:
    if inspect.isroutine(tool):
        from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

        try:
            return get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise ValueError(f"the tool {tool.__name__} cannot be described: {error}") from None
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool is a function, or a dict that describes one by name, unlike {tool!r:.80}")
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError(f"the parameters of the tool {function['name']} must be a JSON schema")
    return tool


def _variables(given: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    """Only the template's own variables: `chat_template`, say, would let a request bring its own program."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"template_options must be a dict of the template's variables, not {given!r:.80}")
    if given:
        arguments = inspect.signature(tokenizer.backend.apply_chat_template).parameters.keys() - {"documents"}
        ours = {"self", "messages", "conversations", "reply", "name"}
        if taken := sorted(given.keys() & (arguments | ours)):
            raise ValueError(f"template_options cannot set {', '.join(taken)}")
        words = set(re.findall(r"\w+", tokenizer.template_text))
        if unread := sorted(given.keys() - words):
            raise ValueError(
                f"the chat template reads no variable {unread[0]!r:.80}, so it would have no effect; "
                "leave it out of template_options (a request's chat_template_kwargs)"
            )
    return dict(given)
