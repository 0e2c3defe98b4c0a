"""Refuses the fields of `config=` that have no effect, since the caller would not get what was asked."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from loaders.names import listing
from loaders.quantized import unread_settings
from zoo.checkpoint.config.generation import DECISIVE
from zoo.checkpoint.config.harmless import HARMLESS_NAMES, USED_ELSEWHERE, is_harmless, is_noise, is_size
from zoo.checkpoint.config.optional_fields import OPTIONAL_FIELDS
from zoo.checkpoint.config.overrides import (
    DERIVED_FROM,
    QUANTIZATION,
    ROTARY_FIELDS,
    given_fields,
    is_whole_config,
    with_changes,
)
from zoo.checkpoint.config.reads import Fields, Place, Usage, dotted, leaves

_SIMILARITY = 0.85  # of a misspelt name to the right one


def refuse_idle_changes(usage: Usage, stored: Fields, config: Any, generation: Fields | None) -> None:
    """`generation` is the generation config, if the model has one apart from its config."""
    given, before = given_fields(config), leaves(stored)
    changed = {
        place: value
        for place, value in leaves(given).items()
        if (place not in before or value != before[place]) and not _is_followed(usage, place, value)
    }
    if not changed:
        return
    usual = usage.completed(lambda: stored or usage.kind.small({}))
    known = _known_names(usage, [*before, *usual])
    idle = _idle_quantization(usage, changed, before)
    suspects = []
    for place, value in changed.items():
        if _is_generation_field(place):
            if not _generates_with(generation, place[-1], value):
                idle.append(place)
            continue
        # A whole config, as transformers makes one, repeats every default.
        is_default = place not in before and place in usual and value == usual[place]
        if is_default or any(name in USED_ELSEWHERE for name in place):
            continue
        if not _asks_for_nothing(usage, place, value, known):
            suspects.append(place)

    def applied(changes: Fields) -> Fields:
        fields = with_changes(stored, changes)
        return fields if stored else usage.kind.small(fields)

    idle += usage.inert(suspects, given, applied)
    if is_whole_config(given) and not stored:
        # It stands in for a stored config, so it may have leftovers like one.
        idle = [place for place in idle if _meant(place, known)]
    if idle:
        raise ValueError(_complaint(usage, idle, known))


def _is_followed(usage: Usage, place: Place, value: Any) -> bool:
    is_outside_the_family = _is_generation_field(place) or QUANTIZATION in place
    return not is_outside_the_family and usage.is_read(place[-1], value)


def _is_generation_field(place: Place) -> bool:
    return place[-1] in DECISIVE and place[:-1] in ((), ("text_config",))


def _generates_with(generation: Fields | None, name: str, value: Any) -> bool:
    if generation is None or value is None or generation.get(name) == value:
        return True
    return name == "eos_token_id" and generation.get(name) is None


def _known_names(usage: Usage, places: list[Place]) -> set[str]:
    """The names that are no misspelling. `places` are those of the stored config and of its defaults."""
    names = {str(name) for place in places for name in place}
    names.update(usage.names, HARMLESS_NAMES, usage.blueprint.family.harmless)
    names.update(OPTIONAL_FIELDS, ROTARY_FIELDS, DERIVED_FROM, *DERIVED_FROM.values())
    return names


def _asks_for_nothing(usage: Usage, place: Place, value: Any, known: Collection[str]) -> bool:
    """Whether the model is as the caller asked, though the family did not read this field."""
    name = str(place[-1])
    if name.startswith("_"):  # a note of the tool that made the config
        return True
    if name not in known:
        return not usage.asks_for(name) and usage.knows(name)
    if value is None:
        return True
    if is_noise(name):
        return not value
    if is_harmless(name) and not is_size(name):
        return True
    # It belongs to a part that this model lacks, such as experts in a dense one.
    return not usage.asks_for(name) and usage.knows(name)


def _idle_quantization(usage: Usage, changed: Mapping[Place, Any], before: Collection[Place]) -> list[Place]:
    settings = [place for place in changed if QUANTIZATION in place[:-1] and place not in before]
    if not settings or not usage.blueprint.quantization:
        return []
    unread = unread_settings(usage.blueprint.quantization)
    return [place for place in settings if dotted(place) in unread]


def _meant(place: Place, known: Collection[str]) -> list[str]:
    """The field that an unknown name may be a slip for, if there is one."""
    name = str(place[-1])
    return [] if name in known else difflib.get_close_matches(name, known, n=1, cutoff=_SIMILARITY)


def _complaint(usage: Usage, idle: list[Place], known: Collection[str]) -> str:
    advice = [f"{name} may be meant" for place in idle for name in _meant(place, known)]
    if any(map(_is_generation_field, idle)):
        advice.append("generation_config= sets the defaults of generation")
    if any(is_noise(str(place[-1])) for place in idle):
        advice.append("zoo never applies dropout or other noise")
    if usage.kind.sees_images and any(len(place) == 1 and usage.asks_for(place[0]) for place in idle):
        advice.append("a part's fields go within text_config or vision_config")
    return (
        f"config= sets {listing(map(dotted, idle), 32)}, which has no effect on this "
        f"{usage.kind.architectures[0]}; {'; '.join(advice) or 'correct it or leave it out'}"
    )
