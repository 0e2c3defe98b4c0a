"""Reading the arguments that a model writes in a tool call, whether as JSON or in tags.

In tags, such as `<parameter=version>3.10</parameter>`, every value is bare text, and only the tool's schema
tells the string "3.10" from the number 3.1.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from zoo.text.grammars.schemas import Schema, branches, referent
from zoo.text.messages import Tools, function_of

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # models write these too
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength", "format"}
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# The tag that opens a parameter: Qwen's, or GLM's, which a tokenizer's `response_template` may use.
_OPENING_TAG = re.compile(
    r"(?P<line_start>^|\n)?(?:<parameter=(?P<qwen_key>[^>\n]+)>|<arg_key>(?P<glm_key>[^<]+)</arg_key>)"
)


class Parameters:
    """The parameters of the tool called `name`. A tool that is not among `tools` has none."""

    def __init__(self, tools: Tools, name: str) -> None:
        self._root = _parameters_schema(tools, name)
        self._declared: dict[str, list[Schema]] = {}  # for each parameter, the schemas that describe it
        self._additional: list[Schema] = []  # the schemas that describe any other parameter
        for schema in self._expand(self._root):
            properties = schema.get("properties")
            if isinstance(properties, dict):
                for key, property_schema in properties.items():
                    self._declared.setdefault(key, []).extend(self._expand(property_schema))
            self._additional += self._expand(schema.get("additionalProperties"))

    def read_tags(self, text: str) -> dict[str, Any]:
        """The arguments in a run of `<parameter=...>` tags. Raises ValueError if it is anything else."""
        if _PARAMETER.sub("", text).strip():
            raise ValueError("a call holds something other than parameters")
        pairs = [(key, self._read_value(key, value)) for key, value in _PARAMETER.findall(text)]
        return _dict_without_conflicts(pairs)

    def require_closed(self, value: str) -> None:
        """Raise ValueError if a value lacked its closing tag, and so has run on over the next parameter.

        A value may mention a tag, but not at the start of a line, and not one that could name a parameter.
        """
        for tag in _OPENING_TAG.finditer(value):
            key = tag["qwen_key"] or tag["glm_key"]
            could_be_parameter = key in self._declared or not self._declared
            if tag["line_start"] is not None or could_be_parameter:
                raise ValueError("a parameter is not closed")

    def declared_types(self) -> dict[str, Schema]:
        """A schema for each parameter that only lists its types, with `$ref` and `enum` resolved."""
        return {key: {"type": _types_of_any(schemas)} for key, schemas in self._declared.items()}

    def _read_value(self, key: str, text: str) -> Any:
        """The text itself if the parameter's schema takes it, and otherwise the JSON that it spells."""
        self.require_closed(text)
        schemas = self._declared.get(key, self._additional)
        types = set(_types_of_any(schemas))
        if text == "null" and "null" in types:
            return None
        if not schemas or types == {"string"} or any(_takes_string(schema, text) for schema in schemas):
            return text
        try:
            value = JSON_DECODER.decode(_PYTHON_CONSTANTS.get(text, text))
        except ValueError:
            return text
        if types == {"string", "null"}:
            return None if value is None else text
        # With no type to go by, a number that would lose a digit was meant as text.
        if not types and isinstance(value, float) and json.dumps(value) != text.strip():
            return text
        return value

    def _expand(self, schema: Any, seen: set[int] | None = None) -> Iterator[Schema]:
        """The schema, and each one that it refers to or is made of. `seen` guards against cycles."""
        if seen is None:
            seen = set()
        if not isinstance(schema, dict) or id(schema) in seen:
            return
        seen.add(id(schema))
        yield schema
        if target := referent(schema, self._root):
            yield from self._expand(target, seen)
        for keyword in ("anyOf", "oneOf", "allOf"):
            for branch in branches(schema, keyword):
                yield from self._expand(branch, seen)


def _parameters_schema(tools: Tools, name: str) -> Schema:
    for tool in tools:
        function = function_of(tool)
        if function.get("name") == name:
            return function.get("parameters") or {}
    return {}


def _listed_values(schema: Schema) -> list[Any] | None:
    """The only values that the schema allows, or None if it does not list them."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _types(schema: Schema) -> list[str]:
    """The JSON types that a schema names or implies. The list is empty if the schema does not say."""
    declared = schema.get("type")
    if isinstance(declared, list):
        types = [str(name) for name in declared]
    elif declared is not None:
        types = [str(declared)]
    elif values := _listed_values(schema):
        types = [_JSON_TYPES.get(type(value), "null") for value in values]
    elif schema.keys() & _STRING_KEYWORDS:
        types = ["string"]
    else:
        types = []
    if schema.get("nullable"):
        types.append("null")
    return types


def _types_of_any(schemas: Sequence[Schema]) -> list[str]:
    """The types of all the schemas, in order and each once."""
    types = []
    for schema in schemas:
        types += _types(schema)
    return list(dict.fromkeys(types))


def _takes_string(schema: Schema, text: str) -> bool:
    values = _listed_values(schema)
    return "string" in _types(schema) and (values is None or text in values)


def _dict_without_conflicts(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Raises ValueError if a key has two different values, of which `dict` would silently keep the last."""
    values = dict(pairs)
    if any(values[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return values


def _finite_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


# For JSON that a model wrote. It refuses what would lose a value, but takes newlines that are not escaped.
JSON_DECODER = json.JSONDecoder(
    strict=False,
    parse_constant=_finite_float,
    parse_float=_finite_float,
    object_pairs_hook=_dict_without_conflicts,
)
