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

_MOST_LABELS = 2**16


def usual_task(family: Family, architecture: str, is_sentence_model: bool) -> str:
    """What `task="auto"` means. `is_sentence_model` is whether the folder is one of sentence-transformers."""
    if architecture.endswith("Classification"):
        return "value"
    lacks_head = architecture.endswith("Model") and architecture not in family.architectures
    if lacks_head or not family.causal or is_sentence_model:
        return "embed"
    return family.tasks[0]


def checked_task(family: Family, name: str, new_head: Any, tensors: Mapping[str, Stored] | None) -> Task:
    """The task `name`. A value head takes its size from `new_head`, else from `tensors`, else the config."""
    one_of(f"the task of {family.architectures[0]}", name, family.tasks)
    if name == "generate" and not family.causal:
        raise ValueError("the config has is_causal: false, so the task cannot be 'generate'")
    if new_head is not None:
        one_of("with new_head, the task", name, ["value"])
        labels = whole_number("new_head", new_head, 1, _MOST_LABELS)
        return Task(name, key=family.value_keys[0], labels=labels, fresh=True)
    if name != "value":
        return Task(name)
    if tensors is None:
        return Task(name, key=family.value_keys[0], labels=family.config.size("num_labels", 1))
    if task := stored_value_task(family, tensors):
        return task
    raise CheckpointError(
        f"the checkpoint has no value head ({family.value_keys[0]}.weight); new_head=N starts a fresh one"
    )


def stored_value_task(family: Family, tensors: Mapping[str, Stored]) -> Task | None:
    """The task for the value head among `tensors`, if there is one."""
    shapes = {unwrapped(name): stored.shape for name, stored in tensors.items()}
    for key in family.value_keys:
        if shape := shapes.get(f"{key}.weight"):
            return Task("value", key=key, labels=shape[0], bias=f"{key}.bias" in shapes)
    return None


def unused(family: Family, task: str) -> list[str]:
    """Patterns for the stored tensors that `task` builds no weight for."""
    other_heads = {
        "generate": (),
        "value": (family.head_key,),
        "embed": (family.head_key, *family.value_keys),
    }
    return [SCALE_NAME.pattern, *family.unused(task), *map(layer_pattern, other_heads[task])]


def unused_in_adapter(family: Family, task: str) -> list[str]:
    """Patterns for the tensors that an adapter may have although `task` builds no weight for them."""
    return [*unused(family, task), layer_pattern(*family.value_keys)]


def layer_pattern(*keys: str) -> str:
    """A pattern for the weight and the bias of any of the layers `keys`, whatever prefix they have."""
    names = "|".join(re.escape(key.rpartition(".")[2]) for key in keys)
    return rf"(^|\.)({names})\.(weight|bias)$"


def with_ending(architecture: str, ending: str) -> str:
    """The class name of the same model with another head, such as `ForSequenceClassification`."""
    return re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", architecture) + ending
