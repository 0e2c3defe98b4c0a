"""A checkpoint as vLLM is to see it, and the limits of serving it there."""

import os
import runpy
from functools import cache
from typing import Any

from parallel.mesh import Layout
from parallel.partition import Heads
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import Family
from zoo.integrations.vllm import CLASSES
from zoo.integrations.vllm.coverage import LeftToVllm, lacking, sketch

# Names Python files that register families, for each of vLLM's processes has a registry of its own.
DEFINE = "ZOO_DEFINE"
# What vLLM reads of a config besides the sizes.
_PASSED_ON = (
    "bos_token_id",
    "pad_token_id",
    "id2label",
    "problem_type",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)

_define = cache(runpy.run_path)


def open_checkpoint(
    model: Any, revision: str | None, fields: Any = None, config_only: bool = True
) -> Checkpoint:
    for file in filter(None, os.environ.get(DEFINE, "").split(os.pathsep)):
        _define(file)
    checkpoint = Checkpoint(model, revision=revision, config=fields, config_only=config_only)
    if checkpoint.folder is None:
        raise ValueError(f"vLLM serves a folder or a Hub id, but {model!r} only names an architecture")
    if need := lacking(checkpoint.family):
        message = f"{checkpoint.architecture} needs {need}, which zoo's plugin cannot ask of vLLM"
        # vLLM's definition would pass over a user's own, or an adapter.
        if checkpoint.kind.__module__.startswith("zoo.models.") and not checkpoint.adapter:
            raise LeftToVllm(message, checkpoint.architecture)
        raise ValueError(f"{message}; use `zoo serve --engine zoo`")
    return checkpoint


def served_checkpoint(model_config: Any, config_only: bool = True) -> Checkpoint:
    """The checkpoint that a vLLM `ModelConfig` names."""
    return open_checkpoint(model_config.model, model_config.revision, model_config.hf_overrides, config_only)


def summary(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config that vLLM gets: our model class, and sizes in its usual spelling.

    Windows, rotary scaling and quantisation are the family's and the loader's affair. Left in, they would be
    applied a second time, by vLLM's rules.
    """
    blueprint = checkpoint.blueprint(Layout(), "auto", "auto")
    family, fields = blueprint.family, blueprint.family.config.fields
    return {
        "architectures": [CLASSES[blueprint.task.name]],
        "dtype": blueprint.dtype,
        "hidden_size": family.width,
        "num_hidden_layers": family.depth,
        "num_attention_heads": family.heads.query,
        "num_key_value_heads": family.heads.kv,
        "head_dim": padded_head_size(family.heads.size),
        "vocab_size": family.vocabulary,
        "max_position_embeddings": min(family.max_length, length_limit(blueprint)),
        "is_causal": family.causal,
        "eos_token_id": checkpoint.generation_fields()["eos_token_id"],
    } | {name: fields[name] for name in _PASSED_ON if fields.get(name) is not None}


def padded_head_size(size: int) -> int:
    """The next head size that vLLM's kernels are built for."""
    return size + -size % (16 if 64 < size < 128 else 32)


def length_limit(blueprint: Blueprint) -> int:
    """vLLM shares cached keys among sequences of any length, so they must end while rotary is stable."""
    stable = [rotary.stable_length for rotary in blueprint.rotaries if rotary.stable_length]
    return min([blueprint.family.length_limit, *stable])


def even_tps(heads: Heads) -> list[int]:
    """The tp sizes that vLLM takes: it needs as many heads, and as many KV heads, on every rank."""
    dividing = (tp for tp in range(1, heads.query + 1) if heads.query % tp == 0)
    return [tp for tp in dividing if heads.kv % tp == 0 or tp % heads.kv == 0]


def check_layout(family: Family, layout: Layout) -> None:
    if layout.pp > 1 and sketch(family).has_bundle:
        raise ValueError(
            f"vLLM carries only hidden states between stages, and {family.architectures[0]} passes more "
            "from layer to layer, so it takes only pp=1"
        )
    heads, tps = family.heads, even_tps(family.heads)
    if layout.tp in tps and layout.pp <= family.depth:
        return
    same_size = [
        f"tp={tp} pp={layout.size // tp}"
        for tp in reversed(tps)
        if layout.size % tp == 0 and layout.size // tp <= family.depth
    ]
    raise ValueError(
        f"vLLM cannot split {heads.query} heads, {heads.kv} KV heads and {family.depth} layers over "
        f"tp={layout.tp} pp={layout.pp}. It takes tp={', '.join(map(str, tps))}, with pp up to {family.depth}"
        + (f". On {layout.size} ranks, use {' or '.join(same_size)}" if same_size else "")
    )
