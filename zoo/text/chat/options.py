"""The options that go with a conversation: tools, the template's variables, and continuing a message."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zoo.core.checks import one_of
from zoo.core.prompt import Prompt
from zoo.text.chat.histories import whole_history
from zoo.text.messages import Messages, Tools, content_parts, function_of
from zoo.text.prompts import PromptReader
from zoo.text.tokenization.tokenizer import Tokenizer

_CHAT_OPTIONS = ("tools", "continue_final_message", "template_options")
# These constraints leave a reply no room for reasoning or tool calls. A Lark `grammar` can allow both.
_PLAIN_CONSTRAINTS = ("json_schema", "regex", "choices")
# The template's variables travel as keyword arguments, through functions that have these parameters.
_RESERVED_NAMES = {"self", "messages", "conversations", "reply", "name"}


@dataclass(frozen=True)
class ChatSettings:
    """A request's chat options, checked."""

    tools: Tools
    continues: bool  # the reply continues the final message
    variables: Mapping[str, Any]  # everything that goes to the template besides the messages
    is_plain: bool  # the reply is constrained, so that all of it is content

    def prompt(self, reader: PromptReader, messages: Messages, name: str) -> Prompt:
        """The conversation's prompt. Raises ValueError if the template would drop a message."""
        messages = reader.checked_messages(messages, name)
        messages = whole_history(reader.tokenizer, messages, name, self.variables)
        return reader.chat(messages, name, reply=not self.continues, **self.variables)

    def begun(self, messages: Messages) -> str:
        """The text that the reply continues."""
        if not self.continues:
            return ""
        return "".join(part["text"] for part in content_parts(messages[-1]) if part["type"] == "text")


def read_chat_options(
    options: Mapping[str, Any], tokenizer: Tokenizer
) -> tuple[ChatSettings, dict[str, Any]]:
    """Split a request's options into its chat settings and the rest, which are for sampling."""
    set_options = {name: value for name, value in options.items() if value is not None}
    continues = set_options.get("continue_final_message", False)
    continues = bool(one_of("continue_final_message", continues, (False, True)))
    tools = _read_tools(set_options.get("tools", []))
    variables = _read_variables(set_options.get("template_options", {}), tokenizer)
    if tools:
        if "tools" not in tokenizer.template_text:
            raise ValueError(f"the chat template in {tokenizer.folder} has no place for tools")
        variables["tools"] = tools
    if continues:
        variables["continue_final_message"] = True
    is_plain = any(name in set_options for name in _PLAIN_CONSTRAINTS)
    return ChatSettings(tools, continues, variables, is_plain), _sampling_options(options)


def without_chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for a prompt that is no conversation. Raises ValueError if a chat option is set."""
    misplaced = [name for name in _CHAT_OPTIONS if options.get(name)]
    if misplaced:
        raise ValueError(
            f"{', '.join(misplaced)} can only go with a conversation, which is a list of messages"
        )
    return _sampling_options(options)


def _sampling_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _CHAT_OPTIONS}


def _read_tools(tools: Any) -> Tools:
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list of functions or of their descriptions, not {tools!r:.80}")
    return [_describe_function(tool) if inspect.isroutine(tool) else _checked_tool(tool) for tool in tools]


def _describe_function(function: Any) -> Mapping[str, Any]:
    """A tool's description, from a Python function's signature and docstring."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ValueError(f"the tool {function.__name__} cannot be described: {error}") from None


def _checked_tool(tool: Any) -> Mapping[str, Any]:
    function = function_of(tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool is a function, or a dict that describes one by name, unlike {tool!r:.80}")
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError(f"the parameters of the tool {function['name']} must be a JSON schema")
    return tool


def _read_variables(variables: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    """A copy of `template_options`, which may set only variables that the template reads.

    An argument of `apply_chat_template` is refused: `chat_template`, say, would let a request to the server
    bring its own program.
    """
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise ValueError(
            f"template_options must be a dict of the template's variables, not {variables!r:.80}"
        )
    if not variables:
        return {}

    arguments = set(inspect.signature(tokenizer.backend.apply_chat_template).parameters)
    arguments.discard("documents")  # this argument is only passed on to the template
    reserved = sorted(variables.keys() & (arguments | _RESERVED_NAMES))
    if reserved:
        raise ValueError(f"template_options cannot set {', '.join(reserved)}")

    template_words = set(re.findall(r"\w+", tokenizer.template_text))
    unread = sorted(variables.keys() - template_words)
    if unread:
        raise ValueError(
            f"the chat template reads no variable {unread[0]!r:.80}, so it would have no effect; "
            "leave it out of template_options (a request's chat_template_kwargs)"
        )
    return dict(variables)
