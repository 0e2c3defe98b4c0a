"""Which models the plugin can run, going by what their blocks declare."""

from collections.abc import Iterator

import torch

from parallel.mesh import Layout
from zoo.blocks.attention.cached import CachedAttention
from zoo.core.state import Alias, Slot, stateful_blocks
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import Family
from zoo.definition.network import Task


class LeftToVllm(ValueError):
    """The plugin cannot run this model, but vLLM's own definition would compute the same, if it has one."""

    def __init__(self, message: str, architecture: str = "") -> None:
        super().__init__(message)
        self.architecture = architecture


def unsplit_blueprint(family: Family) -> Blueprint:
    """The family's model on one rank and without weights, to see what its blocks declare."""
    return Blueprint(family, Task(family.tasks[0]), torch.float32, Layout())


def lacking(family: Family) -> str | None:
    """What the model needs that the plugin cannot ask of vLLM, if anything."""
    if family.sees_images:
        return "images"
    return next(_unmet_needs(unsplit_blueprint(family)), None)


def _unmet_needs(blueprint: Blueprint) -> Iterator[str]:
    """vLLM gives each layer one ordinary KV cache, and its attention returns nothing but the output."""
    states = blueprint.states.values()
    blocks = stateful_blocks(blueprint.whole).values()
    if any(isinstance(state, Slot) for state in states):
        yield "a state for each sequence"
    if any(isinstance(state, Alias) for state in states):
        yield "keys that layers share"
    if any(type(block) is not CachedAttention for block in blocks):
        yield "a cache of its own kind"
    layers_with_state = set(blueprint.state_layers.values())
    if len(layers_with_state) < len(states):
        yield "several attention blocks in a layer"
    heads = blueprint.family.heads
    for spec in blueprint.specs.values():
        if (spec.heads, spec.kv_heads, spec.head_size) != (heads.query, heads.kv, heads.size):
            yield "heads that differ by layer"
    for module in blueprint.whole.modules():
        if need := getattr(module, "host_need", None):
            yield need
