"""Refuses the fields of `config=` that have no effect, since the caller would not get what was asked for."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from loaders.errors import listing
from loaders.quantized import unread_settings
from zoo.checkpoint.config.generation import AFFECT_OUTPUT
from zoo.checkpoint.config.harmless import HARMLESS_NAMES, USED_ELSEWHERE, is_harmless, is_noise, is_size
from zoo.checkpoint.config.optional_fields import OPTIONAL_FIELDS
from zoo.checkpoint.config.overrides import is_whole_config, with_overrides
from zoo.checkpoint.config.paths import ConfigDict, FieldPath, dotted, leaves
from zoo.checkpoint.config.quantization_section import QUANTIZATION
from zoo.checkpoint.config.reads import FamilyReads
from zoo.checkpoint.config.rotary import ROTARY_FIELDS
from zoo.checkpoint.config.transformers_facts import DERIVED_FROM

_MISSPELLING_SIMILARITY = 0.85  # how close to a known name an unknown one must be to pass for a misspelling


def refuse_idle_overrides(
    reads: FamilyReads, stored: ConfigDict, overrides: ConfigDict, generation: ConfigDict | None
) -> None:
    """`stored` is empty for random weights. `generation` is None unless it has a file of its own."""
    stored_values = leaves(stored)
    unread = _unread_changes(reads, overrides, stored_values)
    if not unread:
        return

    def to_config(changes: ConfigDict) -> ConfigDict:
        fields = with_overrides(stored, changes)
        return fields if stored else reads.family_class.small(fields)

    defaults = reads.completed(to_config({}))
    known_names = _known_names(reads, [*stored_values, *defaults])
    idle = _idle_quantization_settings(reads, [path for path in unread if path not in stored_values])
    suspects = []
    for path, value in unread.items():
        # A whole config, as transformers makes one, repeats every default.
        repeats_default = path not in stored_values and path in defaults and value == defaults[path]
        if _is_generation_field(path):
            if not _generation_follows(generation, path[-1], value):
                idle.append(path)
        elif not (repeats_default or _is_satisfied(reads, path, value, known_names)):
            suspects.append(path)
    idle += reads.without_effect(suspects, overrides, to_config)

    if is_whole_config(overrides) and not stored:
        # It stands in for a stored config, and may have leftovers like one. Only misspellings are refused.
        idle = [path for path in idle if _intended_name(path, known_names)]
    if idle:
        raise ValueError(_complaint(reads, idle, known_names))


def _unread_changes(
    reads: FamilyReads, overrides: ConfigDict, stored_values: dict[FieldPath, Any]
) -> dict[FieldPath, Any]:
    """The overrides that differ from the stored config, and that are not seen to reach the family."""
    unread = {}
    for path, value in leaves(overrides).items():
        if path in stored_values and value == stored_values[path]:
            continue
        is_for_family = not _is_generation_field(path) and QUANTIZATION not in path
        if not (is_for_family and reads.was_read(path[-1], value)):
            unread[path] = value
    return unread


def _is_generation_field(path: FieldPath) -> bool:
    return path[-1] in AFFECT_OUTPUT and path[:-1] in ((), ("text_config",))


def _generation_follows(generation: ConfigDict | None, name: str, value: Any) -> bool:
    """Whether generation would use this value of the model's config. A generation config prevails over it."""
    if generation is None or value is None or generation.get(name) == value:
        return True
    return name == "eos_token_id" and generation.get(name) is None


def _known_names(reads: FamilyReads, config_paths: Iterable[FieldPath]) -> set[str]:
    """The names that are no misspelling. `config_paths` are those of the stored config and its defaults."""
    names = {*reads.names, *reads.family.harmless, *HARMLESS_NAMES, *OPTIONAL_FIELDS, *ROTARY_FIELDS}
    names.update(DERIVED_FROM, *DERIVED_FROM.values())
    for path in config_paths:
        names.update(map(str, path))
    return names


def _is_satisfied(reads: FamilyReads, path: FieldPath, value: Any, known_names: Collection[str]) -> bool:
    """Whether the model is as an override asks, although the family did not read that field."""
    name = str(path[-1])
    if any(part in USED_ELSEWHERE for part in path):
        return True
    if name.startswith("_"):  # a note of the tool that made the config
        return True
    if name in known_names:
        if value is None:
            return True
        if is_noise(name):
            return not value
        if is_harmless(name) and not is_size(name):
            return True
    # The field may belong to a part that this model lacks, such as experts in a dense one.
    return not reads.was_asked_for(name) and reads.is_known(name)


def _idle_quantization_settings(reads: FamilyReads, new_paths: list[FieldPath]) -> list[FieldPath]:
    """Those of the overrides at `new_paths` that add a setting which the quantised format does not have."""
    settings = [path for path in new_paths if QUANTIZATION in path[:-1]]
    if not settings or not reads.blueprint.quantization:
        return []
    unread = unread_settings(reads.blueprint.quantization)
    return [path for path in settings if dotted(path) in unread]


def _intended_name(path: FieldPath, known_names: Collection[str]) -> str | None:
    """The known name that an unknown one may be a misspelling of."""
    name = str(path[-1])
    if name in known_names:
        return None
    matches = difflib.get_close_matches(name, known_names, n=1, cutoff=_MISSPELLING_SIMILARITY)
    return matches[0] if matches else None


def _complaint(reads: FamilyReads, idle: list[FieldPath], known_names: Collection[str]) -> str:
    advice = []
    for path in idle:
        if intended := _intended_name(path, known_names):
            advice.append(f"{intended} may be meant")
    if any(map(_is_generation_field, idle)):
        advice.append("generation_config= sets the defaults of generation")
    if any(is_noise(str(path[-1])) for path in idle):
        advice.append("zoo never applies dropout or other noise")
    if reads.family.sees_images and any(len(path) == 1 and reads.was_asked_for(path[0]) for path in idle):
        advice.append("a part's fields go within text_config or vision_config")
    return (
        f"config= sets {listing(map(dotted, idle), 32)}, which has no effect on this "
        f"{reads.family.architectures[0]}; {'; '.join(advice) or 'correct it or leave it out'}"
    )
