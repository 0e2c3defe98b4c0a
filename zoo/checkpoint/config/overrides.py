"""The caller's `config=`, applied so that it prevails however the stored config spells the same thing."""

from collections.abc import Mapping
from typing import Any

from zoo.definition.family import transformers_config

# The two spellings of the rotary section, and the fields that may stand in it or beside it.
ROTARY_SECTIONS = ("rope_parameters", "rope_scaling")
ROTARY_NUMBERS = ("rope_theta", "partial_rotary_factor")
ROTARY_FIELDS = (*ROTARY_SECTIONS, *ROTARY_NUMBERS, "rope_local_base_freq")
SUB_CONFIGS = ("text_config", "vision_config")
QUANTIZATION = "quantization_config"
# These belong to the trained model, so they outlast a change of scaling.
_TRAINED_ROTARY = (*ROTARY_NUMBERS, "mrope_section", "mrope_interleaved")
# A null in one of these would switch it off, so dropping it takes it out.
_ON_UNLESS_STORED = ("is_causal", "rope_interleave", "vision_use_head")
# transformers works out each of these lists from other fields, but then stores it and prefers it to them.
DERIVED_FROM = {
    "layer_types": (
        "use_sliding_window",
        "sliding_window",
        "max_window_layers",
        "sliding_window_pattern",
        "full_attention_interval",
        "global_attn_every_n_layers",
        "full_attn_idxs",
    ),
    "mlp_layer_types": ("first_k_dense_replace", "num_hash_layers"),
    "indexer_types": ("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    "no_rope_layers": ("no_rope_layer_interval",),
}


def with_changes(stored: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The stored config with the caller's `config=`."""
    return _changed(_with_quantization_in_place(stored), given_fields(config))


def given_fields(config: Any) -> Mapping[str, Any]:
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping | None):
        raise ValueError(f"config must be a dict or a transformers config, not {config!r}")
    return fields or {}


def is_whole_config(given: Mapping[str, Any]) -> bool:
    """Whether `config=` is a model's whole config, as transformers makes one, and not a few fields."""
    return "model_type" in given


def _changed(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if not is_whole_config(given):
        for name in (name for name, value in given.items() if value is None):
            # This one may stand both in the rotary section and beside it.
            if name not in stored or name == "partial_rotary_factor":
                stored = _dropped_from_sections(stored, name)
    changes = {name: value for name, value in given.items() if name not in stored or stored[name] != value}
    fields = {**stored, **changes}
    for name in _ON_UNLESS_STORED:
        if name in given and given[name] is None and not is_whole_config(given):
            del fields[name]
    for name, value in changes.items():
        if _is_same_sub_config(name, stored.get(name), value):
            fields[name] = _changed(stored[name], value)
        elif name == QUANTIZATION and _amends_quantization(stored.get(name), value):
            fields[name] = _merged(stored[name], value)
    if changes and (reader := transformers_config(stored.get("model_type"))):
        for pair in reader.attribute_map.items():
            for name, alias in (pair, pair[::-1]):
                if name in changes and alias in stored and alias not in changes:
                    fields[alias] = changes[name]
    for derived, sources in DERIVED_FROM.items():
        # A new size for the window leaves the same layers with one.
        causes = (name for name in sources if name in changes and name != "sliding_window")
        if derived not in changes and any(name in stored or f"_{name}" in stored for name in causes):
            fields.pop(derived, None)
    return _with_rotary(stored, changes, fields)


def _dropped_from_sections(stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    """`config={name: None}` also reaches a field that is stored only within a section."""
    fields = dict(stored)
    for key, section in stored.items():
        if not isinstance(section, dict):
            continue
        if key in SUB_CONFIGS:
            fields[key] = _dropped_from_sections(section, name)
            if name in section:
                fields[key][name] = None
        elif key in (*ROTARY_SECTIONS, QUANTIZATION) and name != "rope_theta":
            fields[key] = _without(section, name)
    return fields


def _without(section: Mapping[str, Any], name: str) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if key != name}
    return {key: _without(value, name) if isinstance(value, dict) else value for key, value in kept.items()}


def _amends_quantization(stored: Any, given: Any) -> bool:
    """Settings that name no method are changes to the stored ones."""
    return (
        isinstance(stored, dict) and isinstance(given, dict) and bool(given) and "quant_method" not in given
    )


def _merged(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`stored` with `given` at every depth. None drops a setting."""
    merged = dict(stored)
    for name, value in given.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(stored.get(name), dict):
            merged[name] = _merged(stored[name], value)
        else:
            merged[name] = value
    return merged


def _is_same_sub_config(name: str, stored: Any, given: Any) -> bool:
    """A change to a part's config is merged into it, as in transformers, unless it names another model."""
    if not (isinstance(stored, dict) and isinstance(given, dict)) or name == QUANTIZATION:
        return False
    kind = stored.get("model_type")
    return str(name).endswith("_config") and given.get("model_type", kind) == kind


def _with_rotary(
    stored: Mapping[str, Any], changes: Mapping[str, Any], fields: dict[str, Any]
) -> dict[str, Any]:
    """`fields` with one rotary section, if the changes touch rotary."""
    if not changes.keys() & set(ROTARY_FIELDS):
        return fields
    sections = (source.get(name) or {} for source in (stored, changes) for name in ROTARY_SECTIONS)
    parameters, scaling, new_parameters, new_scaling = found = list(sections)
    if not all(isinstance(section, dict) for section in found):
        return fields  # the family names the fault
    numbers = {name: changes[name] for name in ROTARY_NUMBERS if changes.get(name) is not None}
    # An empty section asks for no scaling, unless the caller gave the other spelling too.
    given = new_scaling or new_parameters
    clears = any(name in changes for name in ROTARY_SECTIONS) and not given
    by_layer_type = _by_layer_type(parameters) | _by_layer_type(new_parameters)
    if not by_layer_type:
        section = _rotary_section(scaling or parameters, given if given or clears else None, numbers)
    else:
        # The older spelling speaks of the layers that see everything, and has one field for the others.
        kept = _by_layer_type(parameters)
        kept["full_attention"] = kept.get("full_attention", {}) | scaling
        new = _by_layer_type(new_parameters)
        if clears or (given and not _by_layer_type(given)):
            new["full_attention"] = given
        local = changes.get("rope_local_base_freq")
        own = {"full_attention": numbers, "sliding_attention": {"rope_theta": local} if local else {}}
        section = {
            kind: _rotary_section(kept.get(kind, {}), new.get(kind), own.get(kind, {}))
            for kind in by_layer_type | ({"full_attention": {}} if scaling else {})
        }
    spelling = "rope_parameters" if parameters or new_parameters else "rope_scaling"
    rest = {name: value for name, value in fields.items() if name not in ROTARY_SECTIONS}
    # A stored number beside the section must not contradict it.
    rest |= {
        name: value for name, value in _beside(section).items() if name in stored and name not in changes
    }
    return rest | {spelling: section} if section else rest


def _beside(section: Mapping[str, Any]) -> dict[str, Any]:
    """A section's numbers in the older spelling."""
    own = _by_layer_type(section)
    main, local = own.get("full_attention", section), own.get("sliding_attention", {})
    numbers = {name: main[name] for name in ROTARY_NUMBERS if name in main}
    return numbers | ({"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {})


def _by_layer_type(section: Mapping[str, Any]) -> dict[str, Any]:
    return {kind: own for kind, own in section.items() if isinstance(own, dict)}


def _rotary_section(
    stored: Mapping[str, Any], given: Mapping[str, Any] | None, numbers: Mapping[str, Any]
) -> dict[str, Any]:
    """`given` replaces the stored scaling. `numbers` were given beside the section."""
    section = {name: numbers.get(name, value) for name, value in stored.items()}
    if given is None:
        return section
    section = {name: section[name] for name in _TRAINED_ROTARY if name in section} | dict(given)
    return {"rope_type": "default"} | section if section and "type" not in section else section


def _with_quantization_in_place(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Some tools write `quantization_config` within `text_config`, or under its older name, or twice."""
    fields, found = dict(stored), []
    text, older = fields.get("text_config"), fields.get("compression_config")
    if isinstance(text, dict) and text.get("quantization_config"):
        fields["text_config"] = dict(text)
        found.append(fields["text_config"].pop("quantization_config"))
    # One that speaks only of sparsity leaves the weights as they are.
    if isinstance(older, dict) and (older.get("config_groups") or older.get("quantization_config")):
        older = dict(fields.pop("compression_config"))
        inner = older.pop("quantization_config", None)
        found.append(
            older | (inner if isinstance(inner, dict) else {}) | {"quant_method": "compressed-tensors"}
        )
    # zoo writes both spellings of the dtype, and once left these copies in a model that it had dequantised.
    is_ours = {"dtype", "torch_dtype"} <= fields.keys()
    if found and not fields.get("quantization_config") and not is_ours:
        fields["quantization_config"] = found[0]
    if "expert_dtype" in fields and isinstance(section := fields.get("quantization_config"), dict):
        fields["quantization_config"] = {
            "expert_dtype": fields["expert_dtype"],
            **section,
        }  # DeepSeek V4's place
    return fields
