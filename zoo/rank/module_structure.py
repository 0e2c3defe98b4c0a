"""A record of a network's blocks, hooks and settings, by which a later change to any of them is found."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_SETTING_TYPES = (bool, int, float, str, FunctionType, MethodType, partial)
# Blocks ignore `training`, and the engine sets the other two as it allocates their cache.
_IGNORED_ATTRIBUTES = ("training", "group", "writes_pages")

# Each block, list of hooks and setting, by a name that can stand in an error message.
Structure = dict[str, Any]


def record_structure(network: nn.Module) -> Structure:
    structure: Structure = {}
    for prefix, module in network.named_modules(prefix="module", remove_duplicate=False):
        structure[prefix] = (module, type(module))
        structure[f"a hook on {prefix}"] = (*module._forward_pre_hooks, *module._forward_hooks)
        for name, value in vars(module).items():
            is_ignored = name in _IGNORED_ATTRIBUTES or name.startswith("_")
            if isinstance(value, _SETTING_TYPES) and not is_ignored:
                structure[f"{prefix}.{name}"] = value
    return structure


def first_difference(before: Structure, after: Structure) -> str | None:
    """The name of the first entry that was changed, added or removed."""
    for name in before | after:
        if before.get(name) != after.get(name):
            return name
    return None
