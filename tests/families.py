"""A tiny model for each text family, and for each config switch that changes its maths."""

from functools import cache, partial

from tests.tiny import random_model, saved

LLAMA = {"num_key_value_heads": 3, "intermediate_size": 51}


def _native(model_type, **fields):
    """A case that transformers both writes and computes."""
    return lambda: saved(random_model(model_type, **fields))


_opt = partial(_native, "opt", ffn_dim=51)

# A family's main case has the name of its model_type, and the others add to that after a slash.
CASES = {
    "llama": _native("llama", **LLAMA),
    "llama/tied-biased": _native(
        "llama", **LLAMA, tie_word_embeddings=True, attention_bias=True, mlp_bias=True, head_dim=10
    ),
    "opt": _opt(),
    "opt/post-norm-projected": _opt(do_layer_norm_before=False, word_embed_proj_dim=20),
    "opt/bare": _opt(
        enable_bias=False,
        layer_norm_elementwise_affine=False,
        _remove_final_layer_norm=True,
        activation_function="gelu",
        tie_word_embeddings=False,
    ),
    "gpt2": _native("gpt2"),
    "gpt2/scaled-by-layer": _native("gpt2", n_inner=51, scale_attn_by_inverse_layer_idx=True),
    "gpt2/unscaled": _native("gpt2", scale_attn_weights=False),
}


@cache
def tiny(case):
    return CASES[case]()
