"""JSON schemas, rewritten into what llguidance enforces exactly, and refused if they would overwhelm it."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MAX_PROPERTIES = 5000  # the time to compile a schema grows with the square of their number
# llguidance fails once 2,000 rules are open at one place in the text.
_MAX_OPEN_RULES = 1900
_RULES_PER_OPTIONAL_PROPERTY = 4
_MAX_LISTED_ARRAYS = 400  # `uniqueItems` is enforced by listing every array that it allows

# The keywords that hold other schemas: one, a list of them, or a dict of them.
_SINGLE_KEYWORDS = ("items", "additionalItems", "additionalProperties", "contains", "not", "propertyNames")
_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_DICT_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")

_HEX = "[0-9a-fA-F]"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"  # there is no year 0000
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOUR_AND_MINUTE})"
_BASE64 = "(X{4})*(X[AQgw]==|X{2}[AEIMQUYcgkosw048]=)?"  # X stands for the alphabet
# Patterns for the formats that pydantic writes and llguidance lacks, and for those in which llguidance lets
# 29 February 2023 or a 61st second pass. None allows any text.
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


def enforceable_schema(root: Any, reader_drops_duplicates: bool) -> Any:
    """Rewrite `root` in place, and return it. Raises ValueError if it cannot be enforced.

    `reader_drops_duplicates` says that the output goes to a pydantic class, which makes a set of an array
    with `uniqueItems`, so that duplicates do no harm.
    """
    schemas = list(_walk(root))
    properties = sum(len(_field(schema, "properties", dict)) for schema in schemas)
    if properties > _MAX_PROPERTIES:
        raise ValueError(f"the json_schema has {properties} properties, and the limit is {_MAX_PROPERTIES}")
    for schema in schemas:
        _rewrite_format(schema)
        _rewrite_unique_items(schema, root, reader_drops_duplicates)
        _require_few_optional_properties(schema)
    rule_counts: dict[int, int] = {}
    for schema in schemas:
        _require_few_alternatives(schema, root, rule_counts)
    return root


def referent(schema: Schema, root: Any) -> Schema:
    """The part of `root` that the schema's `$ref` points at. It is empty if there is no such part."""
    start, *steps = unquote(_field(schema, "$ref", str)).split("/")
    if start != "#":
        return {}
    target = root
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return {}
        key = step.replace("~1", "/").replace("~0", "~")  # the escapes of a JSON pointer
        target = target.get(key)
    return target if isinstance(target, dict) else {}


def branches(schema: Schema, keyword: str) -> list[Schema]:
    """The schemas that a keyword such as `anyOf` lists."""
    return [branch for branch in _field(schema, keyword, list) if isinstance(branch, dict)]


def _field(schema: Schema, keyword: str, expected_type: type) -> Any:
    """A keyword's value. It is empty if absent, or if of the wrong type, which llguidance reports later."""
    value = schema.get(keyword)
    return value if isinstance(value, expected_type) else expected_type()


def _walk(schema: Any) -> Iterator[Schema]:
    """The schema and all those within it."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get(keyword) for keyword in _SINGLE_KEYWORDS]
    for keyword in _LIST_KEYWORDS:
        children += branches(schema, keyword)
    for keyword in _DICT_KEYWORDS:
        children += _field(schema, keyword, dict).values()
    for child in children:
        yield from _walk(child)


def _add_condition(schema: Schema, condition: Schema) -> None:
    schema["allOf"] = [*_field(schema, "allOf", list), condition]


def _rewrite_format(schema: Schema) -> None:
    """Replace a `format` that llguidance does not enforce exactly with a pattern."""
    name = _field(schema, "format", str)
    if name not in _FORMAT_PATTERNS:
        return
    del schema["format"]
    pattern = _FORMAT_PATTERNS[name]
    if name == "binary" and "maxLength" in schema:
        pattern = r"[\x00-\x7e]*"  # the limit is on bytes, and llguidance counts characters
    if pattern is not None:
        _add_condition(schema, {"pattern": f"^({pattern})$"})


def _rewrite_unique_items(schema: Schema, root: Any, reader_drops_duplicates: bool) -> None:
    """Replace `uniqueItems` with a list of the arrays that it allows: no grammar remembers earlier items."""
    if not isinstance(schema.get("uniqueItems"), bool):
        return
    must_be_unique = schema.pop("uniqueItems")
    if not must_be_unique or schema.get("maxItems") in (0, 1):
        return
    arrays = _arrays_without_duplicates(schema, root)
    if arrays:
        _add_condition(schema, {"enum": arrays})
        return
    # Dropping duplicates could leave fewer items than `minItems`, unless that is at most 1.
    duplicates_are_harmless = reader_drops_duplicates and _field(schema, "minItems", int) <= 1
    if not duplicates_are_harmless:
        raise ValueError(
            "the json_schema's uniqueItems can be enforced only for items with a few possible values; "
            "ask for a plain list, and drop its duplicates afterwards"
        )


def _arrays_without_duplicates(schema: Schema, root: Any) -> list[list[Any]]:
    """Every such array that the schema allows, or none if they are too many to list."""
    if schema.get("type") != "array" or "prefixItems" in schema:
        return []
    items = _field(schema, "items", dict)
    values = _possible_values(items) or _possible_values(referent(items, root))
    if not values:
        return []
    shortest = max(_field(schema, "minItems", int), 0)
    longest = min(_field(schema, "maxItems", int) or len(values), len(values))
    lengths = range(shortest, longest + 1)
    if sum(math.perm(len(values), length) for length in lengths) > _MAX_LISTED_ARRAYS:
        return []
    arrays = []
    for length in lengths:
        arrays += [list(array) for array in itertools.permutations(values, length)]
    return arrays


def _possible_values(schema: Schema) -> list[Any]:
    """Every value that the schema may allow, or none if they are too many to list."""
    if "const" in schema:
        return [schema["const"]]
    listed = _field(schema, "enum", list)
    if listed and len(listed) <= _MAX_LISTED_ARRAYS:
        distinct = {json.dumps(value, sort_keys=True): value for value in listed}
        return list(distinct.values())
    if schema.get("type") == "boolean":
        return [False, True]
    if schema.get("type") == "integer":
        # An exclusive bound is listed too. The schema's own keyword still rules it out.
        least = schema.get("minimum", schema.get("exclusiveMinimum"))
        most = schema.get("maximum", schema.get("exclusiveMaximum"))
        if isinstance(least, int) and isinstance(most, int) and most - least <= _MAX_LISTED_ARRAYS:
            return list(range(least, most + 1))
    return []


def _require_few_optional_properties(schema: Schema) -> None:
    longest_run = max(_optional_runs(schema))
    limit = _MAX_OPEN_RULES // _RULES_PER_OPTIONAL_PROPERTY
    if longest_run > limit:
        raise ValueError(
            f"the json_schema has an object with {longest_run} optional properties in a row, and the limit "
            f"is {limit}; make some required, or group them in objects"
        )


def _require_few_alternatives(schema: Schema, root: Any, rule_counts: dict[int, int]) -> None:
    if _count_opening_rules(schema, root, rule_counts) > _MAX_OPEN_RULES:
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


def _count_opening_rules(schema: Schema, root: Any, rule_counts: dict[int, int]) -> int:
    """About how many rules are open at the start of a value. `rule_counts` caches results by `id`."""
    if not schema:
        return 0
    if id(schema) in rule_counts:
        return rule_counts[id(schema)]
    rule_counts[id(schema)] = 0  # this ends the recursion for a schema that refers to itself

    rules = _optional_runs(schema)[0] * _RULES_PER_OPTIONAL_PROPERTY
    rules += sum(isinstance(value, list | dict) for value in _field(schema, "enum", list))
    for part in [referent(schema, root), *branches(schema, "allOf")]:
        rules += _count_opening_rules(part, root, rule_counts)
    for alternative in [*branches(schema, "anyOf"), *branches(schema, "oneOf")]:
        rules += _count_opening_rules(alternative, root, rule_counts)
        # Each alternative is a rule too, except for listed values, which llguidance joins into one token.
        if not alternative.keys() & {"const", "enum"}:
            rules += 1
    rule_counts[id(schema)] = rules
    return rules
