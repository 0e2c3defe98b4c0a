"""Fields that zoo can follow and transformers ignores. docs/differences.md lists them.

Weights that were trained in transformers never felt such a field, so it is taken out of the config unless the
caller or the model's own code asks for it. The config then lists it in `zoo_follows`, which a save keeps.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from loaders.formats.transformers import VERSION_FIELD
from zoo.checkpoint.config.model_code import ModelCode, names_own_code, transformers_code
from zoo.checkpoint.config.overrides import ROTARY_SECTIONS, given_fields, is_whole_config
from zoo.checkpoint.config.reads import leaves
from zoo.definition.family import Family

FOLLOWS_FIELD = "zoo_follows"
_PARTIAL_ROTARY = "partial_rotary_factor"
# What a text model does to its logits, each with the value at which it does nothing.
_HEAD_FIELDS = {"logit_scale": 1.0, "logits_scaling": 1.0, "final_logit_softcapping": None}
# In transformers these have a head of their own, which leaves out these fields of the text model's.
_PLAIN_HEADS = {
    **dict.fromkeys(("llava", "gemma3", "mistral3"), tuple(_HEAD_FIELDS)),
    "paligemma": ("logit_scale", "logits_scaling"),
}
OPTIONAL_FIELDS = (_PARTIAL_ROTARY, "layer_types", "use_logn_attn", *_HEAD_FIELDS)


def as_trained(
    fields: Mapping[str, Any],
    kind: type[Family],
    *,
    stored: Mapping[str, Any],
    config: Any,
    code: ModelCode,
    follows_all: bool = False,
) -> dict[str, Any]:
    """`fields` without those that the model's reference ignores.

    `stored` and `config` are what `with_changes` was given, and `code` is the folder's own. The caller may
    know that the reference `follows_all`, as for a config that was converted from another format.
    """
    fields = copy.deepcopy(dict(fields))
    listed = _listed(fields)
    asked = {*listed, *_given_names(stored, config)}
    # Code that is named but absent may read any of them, and none is there without a reason.
    lacks_code = names_own_code(fields) and not code.texts
    follows_all = follows_all or lacks_code or (_is_early_save(stored) and FOLLOWS_FIELD not in fields)
    followed = []
    for name in list(_ignored_by_transformers(fields, kind)):
        if follows_all or name in asked or code.reads(name):
            followed.append(name)
        else:
            _switch_off(fields, name)
    fields.pop(FOLLOWS_FIELD, None)
    if followed:
        fields[FOLLOWS_FIELD] = followed
    return fields


def _listed(fields: Mapping[str, Any]) -> list[str]:
    names = fields.get(FOLLOWS_FIELD) or []
    if not isinstance(names, list | tuple) or any(name not in OPTIONAL_FIELDS for name in names):
        raise ValueError(
            f"the config's {FOLLOWS_FIELD} is {names!r:.80}, but must list some of "
            f"{', '.join(OPTIONAL_FIELDS)}"
        )
    return list(names)


def _given_names(stored: Mapping[str, Any], config: Any) -> Iterator[str]:
    """The fields that the caller asks for. A whole config repeats the stored ones without meaning to."""
    given = given_fields(config)
    repeated = []
    if is_whole_config(given):
        repeated = [(place[-1], value) for place, value in leaves(stored).items()]
    for place, value in leaves(given).items():
        if value is not None and (place[-1], value) not in repeated:
            yield place[-1]


def _is_early_save(stored: Mapping[str, Any]) -> bool:
    """Whether zoo saved it in version 1, which followed them all. transformers would write one dtype."""
    return stored.get(VERSION_FIELD) == 1 and {"dtype", "torch_dtype"} <= stored.keys()


def _ignored_by_transformers(fields: dict[str, Any], kind: type[Family]) -> Iterator[str]:
    """The fields that would change zoo's result and not that of transformers, if it has the model."""
    model_type = fields.get("model_type") or kind.model_type
    text = _text_section(fields)
    suspects = []
    if any(section.get(_PARTIAL_ROTARY) not in (None, 1) for section in _unscaled_rotary(text)):
        suspects.append(_PARTIAL_ROTARY)
    if text.get("use_logn_attn"):
        suspects.append("use_logn_attn")
    # transformers opens a Mistral that has layer_types as a Ministral.
    if _places_windows(text.get("layer_types")) and model_type != "mistral":
        suspects.append("layer_types")
    if not suspects and kind.model_type not in _PLAIN_HEADS:
        return
    if text is not fields or kind.sees_images:
        text = kind.complete(fields).get("text_config") or text
        model_type = text.get("model_type")
    reference = transformers_code(model_type)
    if not reference.texts:
        return
    yield from (name for name in suspects if not reference.reads(name))
    for name in _PLAIN_HEADS.get(kind.model_type, ()):
        if text.get(name) not in (None, _HEAD_FIELDS[name]):
            yield name


def _places_windows(layer_types: Any) -> bool:
    """A list of other kinds of layer, such as DeepSeek V3.2's, changes no result and stays in the config."""
    if not isinstance(layer_types, list | tuple):
        return False
    return "full_attention" in layer_types or "sliding_attention" in layer_types


def _text_section(fields: dict[str, Any]) -> dict[str, Any]:
    text = fields.get("text_config")
    return text if isinstance(text, dict) else fields


def _unscaled_rotary(text: dict[str, Any]) -> list[dict[str, Any]]:
    """The sections whose `partial_rotary_factor` bears only on unscaled rotary, with `text` if its does.

    For every scaled kind, transformers reads the field in code that all its models share.
    """
    sections = []
    for name in ROTARY_SECTIONS:
        if isinstance(section := text.get(name), dict):
            by_layer_type = [own for own in section.values() if isinstance(own, dict)]
            sections += by_layer_type or [section]
    unscaled = [
        own for own in sections if own.get("rope_type", own.get("type")) in (None, "default", "mrope")
    ]
    return [*unscaled, text] if len(unscaled) == len(sections) else unscaled


def _switch_off(fields: dict[str, Any], name: str) -> None:
    if name in _HEAD_FIELDS:  # left out, it would take the text model's default
        fields["text_config"] = {**(fields.get("text_config") or {}), name: _HEAD_FIELDS[name]}
        return
    text = _text_section(fields)
    for section in _unscaled_rotary(text) if name == _PARTIAL_ROTARY else [text]:
        section.pop(name, None)
