"""JSON schemas, rewritten into what llguidance enforces exactly, and refused if it could not get through."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MOST_PROPERTIES = 5000  # the time to compile grows with their square
# llguidance fails once 2,000 rules are open at one place. A property that may be skipped opens four.
_MOST_OPEN_RULES = 1900
_RULES_OF_A_PROPERTY = 4
_MOST_LISTED_ARRAYS = 400

_HOLD_ONE = ("items", "additionalItems", "additionalProperties", "contains", "not", "propertyNames")
_HOLD_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_HOLD_A_DICT = ("properties", "patternProperties", "$defs", "definitions")

_HEX = "[0-9a-fA-F]"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURFOLD = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURFOLD}|{_FOURFOLD}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
_BASE64 = "(X{4})*(X[AQgw]==|X{2}[AEIMQUYcgkosw048]=)?"
# Formats that pydantic writes and llguidance lacks, and those in which it lets 29 February 2023 or a
# 61st second pass. None is any text.
_FORMAT_PATTERNS: dict[str, str | None] = {
    **dict.fromkeys(("path", "binary", "password")),
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "base64": _BASE64.replace("X", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("X", "[A-Za-z0-9_-]"),
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
}


def enforceable_schema(root: Any, folds_duplicates: bool) -> Any:
    """Changes `root` in place. `folds_duplicates` says that its reader makes a set of an array."""
    parts = list(_parts(root))
    properties = sum(len(_field(part, "properties", dict)) for part in parts)
    if properties > MOST_PROPERTIES:
        raise ValueError(f"the json_schema has {properties} properties, and the limit is {MOST_PROPERTIES}")
    for part in parts:
        _spell_out_format(part)
        _spell_out_uniqueness(part, root, folds_duplicates)
        _require_few_optional_properties(part)
    known: dict[int, int] = {}
    for part in parts:
        _require_few_alternatives(part, root, known)
    return root


def referent(schema: Schema, root: Any) -> Schema:
    """The part of `root` that the schema's `$ref` points at. Empty if there is no such part."""
    reference = _field(schema, "$ref", str)
    start, *steps = unquote(reference).split("/")
    found = root if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        name = step.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def branches(schema: Schema, keyword: str) -> list[Schema]:
    """The schemas that a keyword such as `anyOf` lists."""
    return [branch for branch in _field(schema, keyword, list) if isinstance(branch, dict)]


def _field(schema: Schema, keyword: str, kind: type) -> Any:
    """A value of another type counts as empty here, since llguidance reports it."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _parts(schema: Any) -> Iterator[Schema]:
    """The schema and all those within it."""
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get(keyword) for keyword in _HOLD_ONE]
    for keyword in _HOLD_A_LIST:
        inner += branches(schema, keyword)
    for keyword in _HOLD_A_DICT:
        inner += _field(schema, keyword, dict).values()
    for part in inner:
        yield from _parts(part)


def _spell_out_format(schema: Schema) -> None:
    name = _field(schema, "format", str)
    if name not in _FORMAT_PATTERNS:
        return
    del schema["format"]
    pattern = _FORMAT_PATTERNS[name]
    if name == "binary" and "maxLength" in schema:
        pattern = r"[\x00-\x7e]*"  # the limit is on bytes, and llguidance counts characters
    if pattern is not None:
        schema["allOf"] = [*_field(schema, "allOf", list), {"pattern": f"^({pattern})$"}]


def _spell_out_uniqueness(schema: Schema, root: Any, folds_duplicates: bool) -> None:
    """No grammar remembers the items so far, so the arrays without duplicates are listed if they are few."""
    if not isinstance(schema.get("uniqueItems"), bool):
        return
    if not schema.pop("uniqueItems") or schema.get("maxItems") in (0, 1):
        return
    arrays = _distinct_arrays(schema, root)
    if arrays:
        schema["allOf"] = [*_field(schema, "allOf", list), {"enum": arrays}]
    elif not folds_duplicates or _field(schema, "minItems", int) > 1:
        raise ValueError(
            "the json_schema's uniqueItems can be enforced only for items with a few possible values; "
            "ask for a plain list, and drop its duplicates afterwards"
        )


def _distinct_arrays(schema: Schema, root: Any) -> list[list[Any]]:
    """Empty if they are too many to list."""
    if schema.get("type") != "array" or "prefixItems" in schema:
        return []
    items = _field(schema, "items", dict)
    values = _possible_values(items) or _possible_values(referent(items, root))
    longest = min(_field(schema, "maxItems", int) or len(values), len(values))
    lengths = range(max(_field(schema, "minItems", int), 0), longest + 1)
    if not values or sum(math.perm(len(values), length) for length in lengths) > _MOST_LISTED_ARRAYS:
        return []
    return [list(array) for length in lengths for array in itertools.permutations(values, length)]


def _possible_values(schema: Schema) -> list[Any]:
    """Empty unless they are few."""
    values = _field(schema, "enum", list)
    least = schema.get("minimum", schema.get("exclusiveMinimum"))
    most = schema.get("maximum", schema.get("exclusiveMaximum"))
    if "const" in schema:
        return [schema["const"]]
    if values and len(values) <= _MOST_LISTED_ARRAYS:
        return list({json.dumps(value, sort_keys=True): value for value in values}.values())
    if schema.get("type") == "boolean":
        return [False, True]
    is_bounded = schema.get("type") == "integer" and isinstance(least, int) and isinstance(most, int)
    if is_bounded and most - least <= _MOST_LISTED_ARRAYS:  # type: ignore[operator]
        return list(range(least, most + 1))  # type: ignore[arg-type, operator]
    return []


def _require_few_optional_properties(schema: Schema) -> None:
    longest_run = max(_optional_runs(schema))
    if longest_run * _RULES_OF_A_PROPERTY > _MOST_OPEN_RULES:
        raise ValueError(
            f"the json_schema has an object with {longest_run} optional properties in a row, and the limit "
            f"is {_MOST_OPEN_RULES // _RULES_OF_A_PROPERTY}; make some required, or group them in objects"
        )


def _require_few_alternatives(schema: Schema, root: Any, known: dict[int, int]) -> None:
    if _opening_rules(schema, root, known) > _MOST_OPEN_RULES:
        raise ValueError(
            "the json_schema has a value with too many alternatives, or whose alternatives begin with too "
            "many optional properties; give it fewer, or begin each with a required property"
        )


def _optional_runs(schema: Schema) -> list[int]:
    """How many properties may be skipped before the first required one, after it, and so on."""
    required = {name for name in _field(schema, "required", list) if isinstance(name, str)}
    runs = [0]
    for name in _field(schema, "properties", dict):
        if name in required:
            runs.append(0)
        else:
            runs[-1] += 1
    return runs


def _opening_rules(schema: Schema, root: Any, known: dict[int, int]) -> int:
    """About how many rules are open at the start of a value. `known` holds the answers so far."""
    if id(schema) in known or not schema:
        return known.get(id(schema), 0)
    known[id(schema)] = 0  # for a schema that refers to itself
    rules = _optional_runs(schema)[0] * _RULES_OF_A_PROPERTY
    rules += sum(isinstance(value, list | dict) for value in _field(schema, "enum", list))
    for part in [referent(schema, root), *branches(schema, "allOf")]:
        rules += _opening_rules(part, root, known)
    for alternative in [*branches(schema, "anyOf"), *branches(schema, "oneOf")]:
        is_scalar = alternative.keys() & {"const", "enum"}  # llguidance joins these into one token
        rules += _opening_rules(alternative, root, known) + (not is_scalar)
    known[id(schema)] = rules
    return rules
