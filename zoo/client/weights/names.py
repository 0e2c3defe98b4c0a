"""From the names that callers give weights to the keys under which the model holds them."""

import re
from collections.abc import Mapping
from typing import Any

from zoo.definition.blueprint import Blueprint


def key_of(blueprint: Blueprint, name: Any) -> str:
    inventory = blueprint.held_inventory
    key = inventory.key(name) if isinstance(name, str) else None
    if key is None:
        raise ValueError(f"the model has no weight named {name!r}. {inventory.nearest(str(name))}")
    return key


def is_lora_factor(blueprint: Blueprint, key: str) -> bool:
    return key not in blueprint.inventory.shapes


def trained_keys_matching(blueprint: Blueprint, stored_names: Mapping[str, str], pattern: str) -> set[str]:
    """The keys of the trainable weights in whose key, or name on disk, `pattern` finds a match."""
    try:
        search = re.compile(pattern).search
    except (re.error, TypeError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    inventory = blueprint.held_inventory
    lora = blueprint.lora
    saved_names = lora.names if lora else stored_names
    keys = set()
    # A weight may be stored in one of several forms, fused or apart. The model knows it by the first.
    for forms in inventory.needs:
        usual_key = forms[0].key
        if lora and usual_key not in lora.names:
            continue
        if any(search(form.key) or search(saved_names.get(form.key, form.key)) for form in forms):
            keys.add(usual_key)
    if not keys:
        raise ValueError(f"{pattern!r} matches no weight. {inventory.nearest(pattern)}")
    return keys
