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
from zoo.integrations.vllm.coverage import LeftToVllm, lacking, unsplit_blueprint

# This environment variable names Python files that register a user's families. Each of vLLM's processes must
# run them, since each has a registry of its own.
DEFINE = "ZOO_DEFINE"
# The fields that vLLM reads from a config besides the sizes.
_COPIED_FIELDS = (
    "bos_token_id",
    "pad_token_id",
    "id2label",
    "problem_type",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)

_run_once = cache(runpy.run_path)


def open_checkpoint(
    model: Any, revision: str | None, overrides: Any = None, config_only: bool = True
) -> Checkpoint:
    """Raises `LeftToVllm`, or else ValueError, if the plugin cannot run the model."""
    for file in os.environ.get(DEFINE, "").split(os.pathsep):
        if file:
            _run_once(file)
    checkpoint = Checkpoint(model, revision=revision, config=overrides, config_only=config_only)
    if checkpoint.folder is None:
        raise ValueError(f"vLLM serves a folder or a Hub id, but {model!r} only names an architecture")
    if need := lacking(checkpoint.family):
        message = f"{checkpoint.architecture} needs {need}, which zoo's plugin cannot ask of vLLM"
        # vLLM's own definition would ignore a user's family, and an adapter.
        is_built_in = checkpoint.kind.__module__.startswith("zoo.models.")
        if is_built_in and not checkpoint.adapter:
            raise LeftToVllm(message, checkpoint.architecture)
        raise ValueError(f"{message}; use `zoo serve --engine zoo`")
    return checkpoint


def served_checkpoint(model_config: Any, config_only: bool = True) -> Checkpoint:
    """The checkpoint that a vLLM `ModelConfig` names."""
    return open_checkpoint(model_config.model, model_config.revision, model_config.hf_overrides, config_only)


def config_for_vllm(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of the config that vLLM gets: zoo's model class, and the sizes under their usual names.

    Windows, rotary scaling and quantisation are left out. The family and zoo's loader apply them, and vLLM
    would apply them a second time.
    """
    blueprint = checkpoint.blueprint(Layout(), "auto", "auto")
    family = blueprint.family
    config = {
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
    }
    for name in _COPIED_FIELDS:
        value = family.config.fields.get(name)
        if value is not None:
            config[name] = value
    return config


def padded_head_size(size: int) -> int:
    """The next head size that vLLM's kernels are built for."""
    multiple = 16 if 64 < size < 128 else 32
    padding = -size % multiple
    return size + padding


def length_limit(blueprint: Blueprint) -> int:
    """The longest sequence that vLLM computes rightly.

    vLLM shares cached keys among sequences of any length, so a sequence must end before any rotary angles
    begin to depend on its length.
    """
    stable_lengths = [rotary.stable_length for rotary in blueprint.rotaries if rotary.stable_length]
    return min([blueprint.family.length_limit, *stable_lengths])


def even_tps(heads: Heads) -> list[int]:
    """The tp sizes that vLLM takes: it needs as many heads, and as many KV heads, on every rank."""
    divisors = [tp for tp in range(1, heads.query + 1) if heads.query % tp == 0]
    return [tp for tp in divisors if heads.kv % tp == 0 or tp % heads.kv == 0]


def check_layout(family: Family, layout: Layout) -> None:
    """Raise ValueError if vLLM cannot run the family at this layout, naming the layouts that it can."""
    if layout.pp > 1 and unsplit_blueprint(family).has_bundle:
        raise ValueError(
            f"vLLM carries only hidden states between stages, and {family.architectures[0]} passes more "
            "from layer to layer, so it takes only pp=1"
        )
    heads = family.heads
    tps = even_tps(heads)
    if layout.tp in tps and layout.pp <= family.depth:
        return

    message = (
        f"vLLM cannot split {heads.query} heads, {heads.kv} KV heads and {family.depth} layers over "
        f"tp={layout.tp} pp={layout.pp}. It takes tp={', '.join(map(str, tps))}, with pp up to {family.depth}"
    )
    alternatives = []
    for tp in reversed(tps):
        pp, spare_ranks = divmod(layout.size, tp)
        if not spare_ranks and pp <= family.depth:
            alternatives.append(f"tp={tp} pp={pp}")
    if alternatives:
        message += f". On {layout.size} ranks, use {' or '.join(alternatives)}"
    raise ValueError(message)
