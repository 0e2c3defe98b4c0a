"""The options that constrain an output, as llguidance's grammars."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zoo.text.grammars.schemas import enforceable_schema

KINDS = ("json_schema", "regex", "choices", "grammar")
MOST_CHARACTERS = 2**20
# Unlimited white space would let a model that has lost its way fill the context with it.
_JSON = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}


class Constraint(NamedTuple):
    kind: str  # the option that gave it
    grammar: str  # as llguidance takes it
    choices: Sequence[str] = ()


def read_constraint(options: Mapping[str, Any]) -> Constraint | None:
    """The one constraint among `options`, if any."""
    given = [kind for kind in KINDS if kind in options]
    if not given:
        return None
    if len(given) > 1:
        raise ValueError(f"an output takes one constraint, not {' and '.join(given)}")
    from llguidance import LLMatcher

    kind = given[0]
    value = options[kind]
    if kind == "choices":
        return Constraint(kind, LLMatcher.grammar_from_lark(_checked(kind, _choices(value))), value)
    if kind == "regex":
        return Constraint(kind, LLMatcher.grammar_from_regex(_checked(kind, value)))
    if kind == "grammar":
        return Constraint(kind, LLMatcher.grammar_from_lark(_checked(kind, value)))
    schema = _schema(value)
    try:
        return Constraint(kind, LLMatcher.grammar_from_json_schema(schema, _JSON))  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"the json_schema cannot be used: {error}") from None


def _checked(kind: str, text: Any) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{kind} must be a text, not {text!r:.80}")
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the {kind} has {len(text)} characters, and the limit is {MOST_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the {kind} is not valid Unicode: {error}") from None
    return text


def _schema(value: Any) -> str:
    is_class = hasattr(value, "model_json_schema")
    schema = value.model_json_schema() if is_class else value
    if not isinstance(schema, dict | str):
        raise ValueError(f"json_schema must be a dict, its JSON or a pydantic class, not {value!r:.80}")
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None
    _checked("json_schema", text)
    try:
        own_copy = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None
    try:
        return json.dumps(enforceable_schema(own_copy, folds_duplicates=is_class))
    except RecursionError:
        raise ValueError("the json_schema is nested too deeply") from None


def _choices(value: Any) -> str:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    if not is_list or not value or not all(isinstance(choice, str) for choice in value):
        raise ValueError(f"choices must be a list of texts, with at least one, not {value!r:.80}")
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    # Lark's literals are JSON's strings, except that DEL must be escaped too.
    return "start: CHOICE\nCHOICE: " + literals.replace("\x7f", r"\u007f")
