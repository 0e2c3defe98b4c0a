"""Which task a model is loaded for, and which stored tensors that task does without."""

import re
from collections.abc import Mapping
from typing import Any

from loaders.errors import CheckpointError
from loaders.names import unwrapped
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.sources import Stored
from zoo.core.checks import one_of, whole_number
from zoo.definition.family import Family
from zoo.definition.network import Task


def usual_task(family: Family, architecture: str, has_modules: bool) -> str:
    """`has_modules` is whether the folder is one of sentence-transformers."""
    if architecture.endswith("Classification"):
        return "value"
    backbone = architecture.endswith("Model") and architecture not in family.architectures
    return "embed" if backbone or not family.causal or has_modules else family.tasks[0]


def checked_task(family: Family, name: str, new_head: Any, tensors: Mapping[str, Stored] | None) -> Task:
    """A value head has the size that it has among `tensors`, or without them the size in the config."""
    one_of(f"the task of {family.architectures[0]}", name, family.tasks)
    if name == "generate" and not family.causal:
        raise ValueError("the config has is_causal: false, so the task cannot be 'generate'")
    if new_head is not None:
        one_of("with new_head, the task", name, ["value"])
        return Task(name, family.value_keys[0], whole_number("new_head", new_head, 1, 2**16), fresh=True)
    if name != "value":
        return Task(name)
    if task := stored_value_task(family, tensors or {}):
        return task
    if tensors is None:
        return Task(name, family.value_keys[0], family.config.size("num_labels", 1))
    raise CheckpointError(
        f"the checkpoint has no value head ({family.value_keys[0]}.weight); new_head=N starts a fresh one"
    )


def stored_value_task(family: Family, tensors: Mapping[str, Stored]) -> Task | None:
    shapes = {unwrapped(name): stored.shape for name, stored in tensors.items()}
    for key in family.value_keys:
        if shape := shapes.get(f"{key}.weight"):
            return Task("value", key, shape[0], f"{key}.bias" in shapes)
    return None


def unused(family: Family, task: str) -> list[str]:
    """Patterns for the stored tensors that `task` builds no weight for."""
    heads = {"generate": (), "value": (family.head_key,), "embed": (family.head_key, *family.value_keys)}
    return [SCALE_NAME.pattern, *family.unused(task), *map(under, heads[task])]


def under(*keys: str) -> str:
    """A pattern for the tensors under any of `keys`, whatever prefix they are stored with."""
    return rf"(^|\.)({'|'.join(re.escape(key.rpartition('.')[2]) for key in keys)})\.(weight|bias)$"


def with_ending(architecture: str, ending: str) -> str:
    """The name of the same model with another head, such as `ForSequenceClassification`."""
    return re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", architecture) + ending
