"""A call's arguments are what the model meant, or the call stays in the content."""

import enum
from functools import cache
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest

from tests.support.chatting import TEMPLATE, chat_tokenizer
from zoo.text.replies.reply import ReplyFormat, Turn

RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>",
                "value_parser": {"name": "json", "args": {"allow_non_json": True}},
            },
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


class Version(enum.StrEnum):
    old = "3.10"
    new = "true"


class Level(enum.IntEnum):
    low = 1


class Note(pydantic.BaseModel):
    python: Version
    maybe: Version | None
    level: Level
    width: Literal["auto"] | int
    text: str


OTHER_PROPERTIES = {
    "bare": {"enum": ["1", "2"]},
    "fixed": {"const": "007"},
    "wrapped": {"allOf": [{"$ref": "#/$defs/Version"}]},
    "digits": {"pattern": "^[0-9]+$"},
    "untyped": {"description": "Anything."},
    "circular": {"$ref": "#/properties/circular"},
}
SCHEMA = Note.model_json_schema()
SCHEMA["properties"] |= OTHER_PROPERTIES
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]


@cache
def reply_format(has_template):
    options = {"response_template": RESPONSE_TEMPLATE} if has_template else {}
    return ReplyFormat(chat_tokenizer(plain=["<tool_call>", "</tool_call>"], **options), TEMPLATE)


def message(text, has_template=False):
    replies = reply_format(has_template)
    turn = Turn(replies.tokenizer.encode("<|im_start|>assistant\n"), TOOLS)
    output = SimpleNamespace(text=text, token_ids=replies.tokenizer.encode(text))
    return replies.parser(turn).whole(output)


def tagged(body):
    return f"<tool_call>\n<function=note>\n{body}</function>\n</tool_call>"


def parameter(key, text):
    return f"<parameter={key}>\n{text}\n</parameter>\n"


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("python", "3.10", "3.10"),
        ("python", "true", "true"),
        ("maybe", "3.10", "3.10"),
        ("maybe", "3.9", "3.9"),
        ("maybe", "null", None),
        ("level", "1", 1),
        ("width", "80", 80),
        ("width", "auto", "auto"),
        ("bare", "2", "2"),
        ("fixed", "007", "007"),
        ("wrapped", "3.10", "3.10"),
        ("digits", "12", "12"),
        ("untyped", "[1.5]", [1.5]),
        ("untyped", "3.10", "3.10"),
        ("circular", "1", 1),
        ("text", "  Write <parameter=NAME> first.", "  Write <parameter=NAME> first."),
    ],
)
def test_a_value_in_tags_has_the_type_that_its_schema_gives(key, text, expected, has_template):
    (call,) = message(tagged(parameter(key, text)), has_template)["tool_calls"]
    value = call["function"]["arguments"][key]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "<parameter=text>\na\n" + parameter("level", 1),
        "<parameter=text>\na " + parameter("level", 1),
        "<parameter=text>\na\n" + parameter("unknown", 1),
        parameter("level", 1) + "<parameter=text>\na\n",
        parameter("text", "a") + parameter("text", "b"),
        parameter("text", "a\n</parameter>\nb"),
    ],
)
def test_tags_that_do_not_pair_up_are_no_call(body, has_template):
    assert message(tagged(body), has_template) == {"role": "assistant", "content": tagged(body)}


def test_a_response_template_that_is_set_after_the_first_reply_is_followed():
    replies = ReplyFormat(chat_tokenizer(), TEMPLATE)
    assert not replies.has_response_template
    replies.tokenizer.response_template = RESPONSE_TEMPLATE
    assert replies.has_response_template


@pytest.mark.parametrize(
    "fields",
    ['"arguments": {"a": 1, "a": 2}', '"arguments": {"a": 1e999}', '"arguments": {}, "parameters": {"a": 1}'],
)
def test_json_that_would_lose_a_value_is_no_call(fields):
    text = f'<tool_call>{{"name": "note", {fields}}}</tool_call>'
    assert message(text) == {"role": "assistant", "content": text}
