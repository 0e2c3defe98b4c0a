"""Families with mixtures of experts."""

import torch

from tests.support.rewritten import as_mixtral, as_single_experts
from tests.support.tiny import random_model, saved

# The grouped product of transformers needs an expert's width to be a multiple of 4.
_SIZES = {"num_key_value_heads": 3, "intermediate_size": 52, "num_experts_per_tok": 2}


def with_corrections(model):
    """The routers' corrections are buffers, which `randomize` leaves at zero."""
    generator = torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return model


def _case(model_type, **fields):
    return lambda: saved(with_corrections(random_model(model_type, **_SIZES | fields)))


_GLM = {"head_dim": 12, "moe_intermediate_size": 20, "n_routed_experts": 9}
_QWEN = {"num_experts": 5, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 27}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "truncate": False}

CASES = {
    "glm4_moe": _case(
        "glm4_moe",
        **_GLM,
        n_group=3,
        topk_group=2,
        num_experts_per_tok=3,
        routed_scaling_factor=2.5,
        use_qk_norm=True,
        attention_bias=True,
    ),
    "glm4_moe/ungrouped": _case(
        "glm4_moe", **_GLM, norm_topk_prob=False, n_shared_experts=2, first_k_dense_replace=0
    ),
    "qwen2_moe": _case("qwen2_moe", **_QWEN, mlp_only_layers=[1], use_sliding_window=True, sliding_window=5),
    "olmoe": _case("olmoe", num_experts=5),
    "olmoe/one": _case(
        "olmoe", num_experts=1, num_experts_per_tok=1, norm_topk_prob=True, attention_bias=True
    ),
    "minimax_m2": _case(
        "minimax_m2", router_aux_loss_coef=0.5, num_local_experts=5, head_dim=12, partial_rotary_factor=0.5
    ),
    "gpt_oss": _case(
        "gpt_oss", num_local_experts=5, head_dim=10, sliding_window=5, swiglu_limit=1.0, rope_parameters=_YARN
    ),
}
DISTINCT = ["gpt_oss"]  # sinks, and experts with biases
STORED = dict.fromkeys(["glm4_moe", "qwen2_moe", "olmoe"], as_single_experts) | {"minimax_m2": as_mixtral}
