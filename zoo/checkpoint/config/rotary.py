"""Applies the caller's changes to a config's rotary fields, which have two spellings.

transformers 5 keeps them all in `rope_parameters`, which may hold a section for each type of layer.
transformers 4 has `rope_scaling`, with `rope_theta` and `partial_rotary_factor` beside it. Those describe the
layers with full attention, and `rope_local_base_freq` is the theta of the layers with a window.
"""

from typing import Any

from zoo.checkpoint.config.paths import ConfigDict

ROTARY_SECTIONS = ("rope_parameters", "rope_scaling")
_NUMBERS = ("rope_theta", "partial_rotary_factor")  # these may stand within a section or beside it
ROTARY_FIELDS = (*ROTARY_SECTIONS, *_NUMBERS, "rope_local_base_freq")
# These belong to the trained model, so they outlast a change of scaling.
_TRAINED_FIELDS = (*_NUMBERS, "mrope_section", "mrope_interleaved")


def with_rotary_changes(fields: dict[str, Any], stored: ConfigDict, changes: ConfigDict) -> dict[str, Any]:
    """`fields`, which is `stored` with `changes`, with one rotary section that holds those changes."""
    if changes.keys().isdisjoint(ROTARY_FIELDS):
        return fields
    sections = [*_sections(stored), *_sections(changes)]
    if not all(isinstance(section, dict) for section in sections):
        return fields  # the family names the fault

    stored_parameters, stored_scaling, new_parameters, _ = sections
    if sections_by_layer_type(stored_parameters) or sections_by_layer_type(new_parameters):
        section = _changed_by_layer_type(stored, changes)
    else:
        section = _changed(stored_scaling or stored_parameters, _new_scaling(changes), _new_numbers(changes))

    result = {name: value for name, value in fields.items() if name not in ROTARY_SECTIONS}
    for name, value in _numbers_beside(section).items():
        if name in stored and name not in changes:  # a stored number must not contradict the new section
            result[name] = value
    if section:
        spelling = "rope_parameters" if stored_parameters or new_parameters else "rope_scaling"
        result[spelling] = section
    return result


def sections_by_layer_type(section: ConfigDict) -> dict[str, Any]:
    """The sections within a rotary section. There are none if it serves all layers alike."""
    return {layer_type: inner for layer_type, inner in section.items() if isinstance(inner, dict)}


def _sections(fields: ConfigDict) -> tuple[Any, Any]:
    """A config's `rope_parameters` and `rope_scaling`, each empty if it is unset."""
    return fields.get("rope_parameters") or {}, fields.get("rope_scaling") or {}


def _new_scaling(changes: ConfigDict) -> ConfigDict | None:
    """The section that the caller gives, or None if there is none. An empty one asks for no scaling."""
    if changes.keys().isdisjoint(ROTARY_SECTIONS):
        return None
    parameters, scaling = _sections(changes)
    return scaling or parameters


def _new_numbers(changes: ConfigDict) -> dict[str, Any]:
    """The numbers that the caller gives beside the section."""
    return {name: changes[name] for name in _NUMBERS if changes.get(name) is not None}


def _changed(stored: ConfigDict, new_scaling: ConfigDict | None, new_numbers: ConfigDict) -> dict[str, Any]:
    """A `stored` section with new numbers, and with `new_scaling` in place of its scaling unless None."""
    section = {name: new_numbers.get(name, value) for name, value in stored.items()}
    if new_scaling is None:
        return section
    trained = {name: section[name] for name in _TRAINED_FIELDS if name in section}
    section = trained | dict(new_scaling)
    if section and "type" not in section:
        return {"rope_type": "default"} | section
    return section


def _changed_by_layer_type(stored: ConfigDict, changes: ConfigDict) -> dict[str, Any]:
    """A section for each type of layer. Whatever is given in the older spelling goes to its own type."""
    stored_parameters, stored_scaling = _sections(stored)
    new_parameters, _ = _sections(changes)
    stored_sections = sections_by_layer_type(stored_parameters)
    new_sections = sections_by_layer_type(new_parameters)
    if stored_scaling:
        stored_sections["full_attention"] = stored_sections.get("full_attention", {}) | stored_scaling
    layer_types = list(stored_sections | new_sections)

    new_scaling = _new_scaling(changes)
    if new_scaling is not None and not sections_by_layer_type(new_scaling):
        new_sections["full_attention"] = new_scaling
    new_numbers = {"full_attention": _new_numbers(changes)}
    if local_theta := changes.get("rope_local_base_freq"):
        new_numbers["sliding_attention"] = {"rope_theta": local_theta}

    sections = {}
    for layer_type in layer_types:
        sections[layer_type] = _changed(
            stored_sections.get(layer_type, {}), new_sections.get(layer_type), new_numbers.get(layer_type, {})
        )
    return sections


def _numbers_beside(section: ConfigDict) -> dict[str, Any]:
    """A section's numbers, as the older spelling has them beside it."""
    by_layer_type = sections_by_layer_type(section)
    full = by_layer_type.get("full_attention", section)
    windowed = by_layer_type.get("sliding_attention", {})
    numbers = {name: full[name] for name in _NUMBERS if name in full}
    if "rope_theta" in windowed:
        numbers["rope_local_base_freq"] = windowed["rope_theta"]
    return numbers
