"""The options that constrain an output, as llguidance's grammars."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zoo.text.grammars.schemas import enforceable_schema

KINDS = ("json_schema", "regex", "choices", "grammar")  # the names of the options
_MAX_CHARACTERS = 2**20
# Unlimited white space would let a model that has lost its way fill the context with it.
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}


class Constraint(NamedTuple):
    kind: str  # the option that gave it
    grammar: str  # as llguidance takes it
    choices: Sequence[str] = ()


def read_constraint(options: Mapping[str, Any]) -> Constraint | None:
    """The one constraint among `options`, if any."""
    kinds = [kind for kind in KINDS if kind in options]
    if not kinds:
        return None
    if len(kinds) > 1:
        raise ValueError(f"an output takes one constraint, not {' and '.join(kinds)}")
    from llguidance import LLMatcher

    (kind,) = kinds
    value = options[kind]
    if kind == "choices":
        lark = _checked_text(kind, _choices_as_lark(value))
        return Constraint(kind, LLMatcher.grammar_from_lark(lark), choices=value)
    if kind == "regex":
        return Constraint(kind, LLMatcher.grammar_from_regex(_checked_text(kind, value)))
    if kind == "grammar":
        return Constraint(kind, LLMatcher.grammar_from_lark(_checked_text(kind, value)))
    schema = _enforceable_json(value)
    try:
        return Constraint(kind, LLMatcher.grammar_from_json_schema(schema, _JSON_OPTIONS))
    except ValueError as error:
        raise ValueError(f"the json_schema cannot be used: {error}") from None


def _checked_text(kind: str, text: Any) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{kind} must be a text, not {text!r:.80}")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"the {kind} has {len(text)} characters, and the limit is {_MAX_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the {kind} is not valid Unicode: {error}") from None
    return text


def _enforceable_json(value: Any) -> str:
    """The JSON of a schema that llguidance enforces exactly, from the value of the option `json_schema`."""
    is_pydantic_class = hasattr(value, "model_json_schema")
    schema = value.model_json_schema() if is_pydantic_class else value
    if not isinstance(schema, dict | str):
        raise ValueError(f"json_schema must be a dict, its JSON or a pydantic class, not {value!r:.80}")
    schema = _copy_through_json(schema)
    try:
        return json.dumps(enforceable_schema(schema, reader_drops_duplicates=is_pydantic_class))
    except RecursionError:
        raise ValueError("the json_schema is nested too deeply") from None


def _copy_through_json(schema: dict[str, Any] | str) -> Any:
    """A copy that may be changed in place. Its size is checked while it is a text."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None
    _checked_text("json_schema", text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None


def _choices_as_lark(choices: Any) -> str:
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
    if not is_list or not choices or not all(isinstance(choice, str) for choice in choices):
        raise ValueError(f"choices must be a list of texts, with at least one, not {choices!r:.80}")
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    # Lark's literals are JSON's strings, except that DEL must be escaped too.
    return "start: CHOICE\nCHOICE: " + literals.replace("\x7f", r"\u007f")
