"""Refuses a config that the model would not follow.

Released configs are full of fields that nothing reads, so an unread field counts only if the model's
reference reads it: the folder's own code, or that of transformers.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from loaders.names import listing
from loaders.quantized import format_of
from zoo.checkpoint.config.harmless import is_harmless
from zoo.checkpoint.config.idle_overrides import refuse_idle_changes
from zoo.checkpoint.config.model_code import ModelCode, is_older_spelling, transformers_code
from zoo.checkpoint.config.overrides import DERIVED_FROM, ROTARY_FIELDS, ROTARY_SECTIONS, SUB_CONFIGS
from zoo.checkpoint.config.reads import Fields, Place, Usage, dotted, leaves, without
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import transformers_config

# transformers renames some kinds. The first YaRN models have `finetuned`, which plain YaRN does not use.
_ROTARY_NOTES = ("type", "rope_type", "finetuned")


def review(
    blueprint: Blueprint,
    fields: Mapping[str, Any],
    *,
    stored: Mapping[str, Any] | None = None,
    config: Any = None,
    generation: Mapping[str, Any] | None = None,
    generation_changes: Mapping[str, Any] | None = None,
    code: ModelCode | None = None,
) -> None:
    """Check a config's `fields` against the model that was built from them. It needs no weights.

    `stored` and `config` are what `with_changes` was given, `generation` is `generation_config.json` and
    `generation_changes` the caller's. `code` is the folder's own. The fields themselves show a forced family.
    """
    if blueprint.quantization:
        format_of(blueprint.quantization)  # it refuses the settings that cannot be honoured
    if generation is not None:
        generation = {**generation, **(generation_changes or {})}
    usage = Usage(blueprint, fields)
    refuse_idle_changes(usage, stored or {}, config, generation)
    _refuse_unread(usage, fields if stored is None else stored, code or ModelCode())
    for message in blueprint.family.differences():
        warnings.warn(message, stacklevel=5)


def _refuse_unread(usage: Usage, stored: Fields, code: ModelCode) -> None:
    values, in_file = leaves(usage.fields), leaves(stored)
    unread = [
        place for place, value in values.items() if place in in_file and _is_unread(usage, place, value)
    ]
    name = usage.kind.architectures[0]
    if any("per_layer_config" in place for place in _effectless(usage, _per_layer(unread), values)):
        raise ValueError(f"the config's per_layer_config is not supported by {name}")
    references = {
        "the checkpoint's own code": _read_by_own_code(usage, unread, values, code),
        "transformers": _read_by_transformers(usage, unread, values),
    }
    for reference, places in references.items():
        places = list(dict.fromkeys(map(_field_of, _effectless(usage, places, values))))
        if places:
            dropping = _dropping(places)
            raise ValueError(
                f"the config has {listing(map(dotted, places), 32)}, which {reference} reads and zoo's "
                f"{name} does not, so the results could be wrong. If the model does not depend on "
                f"{'it' if len(places) == 1 else 'them'}, load with config={dropping} "
                f"(--config '{json.dumps(dropping)}')"
            )


def _is_unread(usage: Usage, place: Place, value: Any) -> bool:
    name = place[-1]
    if value is None:
        return False
    if _is_rotary(usage, place):
        # A type of layer that the model lacks goes unread.
        if name in _ROTARY_NOTES or place[-2:-1] in (("full_attention",), ("sliding_attention",)):
            return False
        # This also finds a value that loses to its other spelling.
        return not usage.is_read("rope_theta" if name == "rope_local_base_freq" else name, value)
    if any(is_harmless(str(part)) or part in usage.blueprint.family.harmless for part in place):
        return False
    if name == "layer_types" and isinstance(value, list) and all(kind == "full_attention" for kind in value):
        return False
    return not usage.is_read(name, value) and not _is_superseded(usage, name)


def _is_rotary(usage: Usage, place: Place) -> bool:
    return any(name in ROTARY_FIELDS for name in place) and usage.asks_for("rope_theta")


def _is_superseded(usage: Usage, name: str) -> bool:
    """Whether a field only serves to work out a list that the family reads."""
    return any(name in sources and usage.asks_for(derived) for derived, sources in DERIVED_FROM.items())


def _per_layer(places: list[Place]) -> list[Place]:
    return [place for place in places if "per_layer_config" in place]


def _reads(code: ModelCode, place: Place, value: Any) -> bool:
    name = str(_field_of(place)[-1])
    return code.reads(name) and not (value is False and code.is_off_by_default(name))


def _read_by_own_code(
    usage: Usage, places: list[Place], values: Mapping[Place, Any], code: ModelCode
) -> list[Place]:
    read = [place for place in places if _reads(code, place, values[place])]
    # A config that was saved again holds both spellings of a field, and the family reads the newer one.
    return [
        place
        for place in read
        if _is_rotary(usage, place) or not is_older_spelling(place[-1], usage.kind.model_type)
    ]


def _read_by_transformers(usage: Usage, places: list[Place], values: Mapping[Place, Any]) -> list[Place]:
    """Those of `places` that its definition of the folder's model reads."""
    kind = usage.kind
    model_type = usage.fields.get("model_type", kind.model_type)
    is_forced = model_type not in (kind.model_type, *kind.architectures)
    # What it reads of rotary is in code that all its models share, and zoo reads the same.
    places = [place for place in places if not _is_rotary(usage, place)]
    if not places or not transformers_config(model_type):
        return []
    model_types = [model_type]
    if not is_forced:
        # It gives a stray field no default. If its code has the name, that is some other section's field.
        defaults = usage.completed(lambda: without(usage.fields, places))
        places = [place for place in places if place in defaults]
        model_types += [value for place, value in defaults.items() if place[-1] == "model_type"]
    codes = [transformers_code(each) for each in model_types] if places else []
    return [place for place in places if any(_reads(code, place, values[place]) for code in codes)]


def _effectless(usage: Usage, places: list[Place], values: Mapping[Place, Any]) -> list[Place]:
    """Those of `places` whose values the family follows in no way, and has no means to follow."""
    rotary = [place for place in places if _is_rotary(usage, place)]
    others = [place for place in places if place not in rotary]
    # A field of a part that this model lacks, such as experts in a dense one, is unread in the reference too.
    others = [place for place in others if "per_layer_config" in place or not usage.knows(place[-1])]
    if others:
        defaults = usage.completed(lambda: without(usage.fields, others))
        others = [place for place in others if values[place] != defaults.get(place)]
    return [*usage.inert(others, usage.fields, dict), *rotary]


def _field_of(place: Place) -> Place:
    """The field that a leaf belongs to: itself, or an object that is no section of the config."""
    for depth, name in enumerate(place):
        if name not in (*SUB_CONFIGS, *ROTARY_SECTIONS):
            return place[: depth + 1]
    return place


def _dropping(places: list[Place]) -> dict[str, Any]:
    """The `config=` that drops these fields."""
    config: dict[str, Any] = {}
    for place in places:
        section = config
        for name in _sub_configs_around(place):
            section = section.setdefault(name, {})
        section[place[-1]] = None
    return config


def _sub_configs_around(place: Place) -> Iterator[str]:
    """A rotary section is left out, since giving one replaces the scaling."""
    return (name for name in place[:-1] if name in SUB_CONFIGS)
