"""The lengths past which a model computes in another way, so that `verify` must run past each of them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from zoo.blocks.attention.cached import CachedAttention
from zoo.blocks.attention.relative import RelativeAttention
from zoo.blocks.latent.indexer import Indexer
from zoo.core.state import Paged
from zoo.definition.blueprint import Blueprint

_WINDOW = "the window"
_SWITCH = "the switch of positions"
_SPARSE = "the limit of sparse attention"
_GROUP = "the compressed group"
# The fields of a config whose values are such lengths.
_FIELDS = {
    "sliding_window": _WINDOW,
    "local_attention": _WINDOW,
    "window_size": _WINDOW,
    "attention_chunk_size": "the attention chunk",
    "floor_scale": _SWITCH,
}


class Limit(NamedTuple):
    tokens: int
    kind: str  # as the report words it

    def __str__(self) -> str:
        return f"{self.kind} of {self.tokens} tokens"


def length_limits(blueprint: Blueprint, fields: Mapping[str, Any]) -> list[Limit]:
    """One limit for each length, shortest first. `fields` are the config's, as transformers reads them.

    Both the config and zoo's definition are asked, since a faulty definition may lack a limit that the config
    has, or have one that the config lacks.
    """
    kinds: dict[int, str] = {}
    for tokens, kind in (*_limits_in_config(fields), *_limits_in_definition(blueprint)):
        if type(tokens) is int and 1 < tokens < blueprint.family.max_length:
            kinds.setdefault(tokens, kind)
    return [Limit(tokens, kinds[tokens]) for tokens in sorted(kinds)]


def _limits_in_config(fields: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """Pairs of a length and its kind. A length that is not set comes as None."""
    for name, kind in _FIELDS.items():
        yield fields.get(name), kind
    rates = fields.get("compress_rates") or {}
    for rate in rates.values():
        yield rate, _GROUP
    if budget := fields.get("index_topk"):
        yield budget * rates.get("compressed_sparse_attention", 1), _SPARSE
    for rope in _rope_settings(fields):
        if rope.get("rope_type") == "dynamic":
            yield fields.get("max_position_embeddings"), _SWITCH
        if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
            yield rope.get("original_max_position_embeddings"), _SWITCH


def _rope_settings(fields: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """`rope_parameters` holds either the settings themselves, or a set of them for each type of layer."""
    parameters = fields.get("rope_parameters") or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, Mapping)]
    return by_layer_type or [parameters]


def _limits_in_definition(blueprint: Blueprint) -> Iterator[tuple[Any, str]]:
    for state in blueprint.states.values():
        if isinstance(state, Paged):
            yield state.window, _WINDOW
            yield state.ratio, _GROUP
    for rotary in blueprint.rotaries:
        yield rotary.stable_length, _SWITCH
        yield rotary.logn_length, _SWITCH
    for block in blueprint.whole.layers.modules():
        if isinstance(block, CachedAttention):
            yield block.spec.window, _WINDOW
        elif isinstance(block, Indexer):
            yield block.budget * getattr(block.keys, "ratio", 1), _SPARSE
        elif isinstance(block, RelativeAttention):
            yield block.max_distance, "the longest distance"
