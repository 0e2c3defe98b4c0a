"""The values of a call that is written in tags, where only the tool's schema tells "3.10" from 3.1."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zoo.text.grammars.schemas import Schema, branches, referent

Tools = Sequence[Mapping[str, Any]]

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_OF_STRINGS = {"pattern", "minLength", "maxLength", "format"}
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# Qwen's, and GLM's, which a tokenizer may state as its form.
_OPENING_TAG = re.compile(r"(^|\n)?(?:<parameter=([^>\n]+)>|<arg_key>([^<]+)</arg_key>)")


class Parameters:
    """Those of the tool `name`. A tool that is not among `tools` has none."""

    def __init__(self, tools: Tools, name: str) -> None:
        described = (tool.get("function", tool) for tool in tools)
        self._root = next(
            (each.get("parameters") or {} for each in described if each.get("name") == name), {}
        )
        self._declared: dict[str, list[Schema]] = {}
        self._others: list[Schema] = []
        for form in self._forms(self._root):
            properties = form.get("properties")
            for key, schema in properties.items() if isinstance(properties, dict) else ():
                self._declared.setdefault(key, []).extend(self._forms(schema))
            self._others += self._forms(form.get("additionalProperties"))

    def read_tags(self, text: str) -> dict[str, Any]:
        """The arguments in a run of `<parameter=...>` tags. Raises ValueError if it is anything else."""
        if _PARAMETER.sub("", text).strip():
            raise ValueError("a call holds something other than parameters")
        return _without_duplicates(
            [(key, self._value(key, value)) for key, value in _PARAMETER.findall(text)]
        )

    def _value(self, key: str, text: str) -> Any:
        """The text itself if the schema takes it, and otherwise the JSON that it spells."""
        self.require_closed(text)
        forms = self._declared.get(key, self._others)
        kinds = {kind for form in forms for kind in _kinds(form)}
        if text == "null" and "null" in kinds:
            return None
        if not forms or kinds == {"string"} or any(_takes(form, text) for form in forms):
            return text
        try:
            value = DECODER.decode(_PYTHON_CONSTANTS.get(text, text))
        except ValueError:
            return text
        if kinds == {"string", "null"}:
            return None if value is None else text
        # With no type to go by, a number that would lose a digit was meant as text.
        is_changed = not kinds and isinstance(value, float) and json.dumps(value) != text.strip()
        return text if is_changed else value

    def require_closed(self, text: str) -> None:
        """A value whose closing tag is missing runs on over the next parameter."""
        for tag in _OPENING_TAG.finditer(text):
            if tag[1] is not None or (tag[2] or tag[3]) in self._declared or not self._declared:
                raise ValueError("a parameter is not closed")

    def declared_types(self) -> dict[str, Schema]:
        """Each parameter's types, for a parser that follows neither `$ref` nor `enum`."""
        types = {}
        for key, forms in self._declared.items():
            types[key] = {"type": list(dict.fromkeys(kind for form in forms for kind in _kinds(form)))}
        return types

    def _forms(self, schema: Any, seen: set[int] | None = None) -> Iterator[Schema]:
        """The schema, and each one that it refers to or is made of."""
        seen = set() if seen is None else seen
        if not isinstance(schema, dict) or id(schema) in seen:
            return
        seen.add(id(schema))
        yield schema
        if target := referent(schema, self._root):
            yield from self._forms(target, seen)
        for keyword in "anyOf", "oneOf", "allOf":
            for branch in branches(schema, keyword):
                yield from self._forms(branch, seen)


def _listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _kinds(schema: Schema) -> list[str]:
    """The JSON types that a schema names or implies. None at all means that it does not say."""
    declared = schema.get("type")
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    if declared is not None:
        kinds = list(map(str, declared)) if isinstance(declared, list) else [str(declared)]
    elif values := _listed_values(schema):
        kinds = [names.get(type(value), "null") for value in values]
    else:
        kinds = ["string"] if schema.keys() & _OF_STRINGS else []
    return [*kinds, "null"] if schema.get("nullable") else kinds


def _takes(schema: Schema, text: str) -> bool:
    values = _listed_values(schema)
    return "string" in _kinds(schema) and (values is None or text in values)


def _without_duplicates(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """A dict would silently keep the last of two values."""
    values = dict(pairs)
    if any(values[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return values


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text} is not a finite number")
    return float(text)


# It is not strict, since models leave newlines unescaped.
DECODER = json.JSONDecoder(
    strict=False, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_without_duplicates
)
