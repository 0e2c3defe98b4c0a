"""GGUF's keys that change the maths, against transformers with the config that they stand for."""

import math

import numpy as np
import pytest

import zoo
from tests.support.checks import PROMPTS
from tests.support.gguf_files import family_model, metadata, write_gguf
from tests.support.tiny import assert_close

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
USUAL_MAGNITUDE = 1 + 0.1 * math.log(4)
SLIDING, FULL = "sliding_attention", "full_attention"
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


def written(model_type, fields, keys, tensors=()):
    def more(writer):
        metadata({f"{{arch}}.{key}": value for key, value in keys.items()})(writer)
        for name in tensors:
            writer.add_tensor(name, np.full(8, 2, np.float32))

    return write_gguf(family_model(model_type, **{"num_hidden_layers": 2} | fields), ("F32",), more)


def yarn(**fields):
    return {"rope_parameters": YARN | fields}


FOLLOWED = {
    "yarn truncates": ("qwen2", yarn(truncate=True), {"rope.scaling.yarn_truncate": True}),
    "yarn does not truncate": ("qwen2", yarn(truncate=False), {"rope.scaling.yarn_truncate": False}),
    "gpt-oss truncates": ("gpt_oss", yarn(truncate=True), {"rope.scaling.yarn_truncate": True}),
    "yarn's magnitude": (
        "llama",
        yarn(attention_factor=USUAL_MAGNITUDE * 1.5, beta_fast=2.0),
        {"rope.scaling.attn_factor": 1.5, "rope.scaling.yarn_beta_fast": 2.0},
    ),
    "neutral values": (
        "mixtral",
        yarn(),
        {"rope.scaling.yarn_attn_factor": USUAL_MAGNITUDE, "rope.scaling.yarn_ext_factor": 1.0}
        | {"expert_gating_func": 1, "expert_weights_norm": True, "attention.layer_norm_epsilon": 0.1}
        | {"attention.max_alibi_bias": 0.0, "rope.scaling.finetuned": False},
    ),
    "yarn without a factor": ("llama", {}, {"rope.scaling.type": "yarn"}),
    "gemma2's usual caps": ("gemma2", {}, {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "a switch for each layer": (
        "gemma2",
        {"layer_types": [FULL, SLIDING]},
        {"attention.sliding_window_pattern": [False, True]},
    ),
    "every layer slides": ("gemma2", {"layer_types": [SLIDING] * 2}, {"attention.sliding_window_pattern": 0}),
    "biases beside experts": ("qwen3_moe", {"attention_bias": True}, {}),
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_a_key_is_followed(load, case):
    reference = written(*FOLLOWED[case])
    (logits,) = load(reference.folder).logits(PROMPTS[2:])
    assert_close(logits, reference.logits(PROMPTS[2]))


@pytest.mark.parametrize(
    ("model_type", "keys", "tensors", "cause"),
    [
        ("llama", YARN_KEYS | {"rope.scaling.yarn_ext_factor": 0.0}, (), "yarn_ext_factor"),
        ("llama", YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.9}, (), "yarn_attn_factor.*config="),
        ("llama", {"rope.scaling.attn_factor": 1.5}, (), "attn_factor"),
        ("llama", {"rope.scaling.type": "longrope"}, (), "lacks rope_factors_long"),
        ("phi3", {}, ["rope_factors_long.weight"], "lacks rope_factors_short"),
        ("llama", YARN_KEYS, ["rope_freqs.weight"], "rope_freqs.weight and rope.scaling.factor"),
        ("llama", {"rope.dimension_count": 8}, (), "rope.dimension_count"),
        ("llama", {"a_later_switch": False}, (), "a_later_switch=False"),
        ("qwen3_moe", {"expert_weights_norm": False}, (), "expert_weights_norm"),
        ("gpt_oss", {"attention.sliding_window": None}, (), "lacks attention.sliding_window"),
        ("gemma2", {"attention.sliding_window_pattern": [True]}, (), "each of its 2 layers"),
    ],
)
def test_a_key_is_refused_by_name(model_type, keys, tensors, cause):
    with pytest.raises(ValueError, match=cause):
        zoo.plan(written(model_type, {}, keys, tensors).folder, device="cpu")


def test_a_bias_that_the_model_has_no_place_for_is_refused(load):
    with pytest.raises(ValueError, match=r"lm_head\.bias"):
        load(written("qwen2", {}, {}, ["output.bias"]).folder)
