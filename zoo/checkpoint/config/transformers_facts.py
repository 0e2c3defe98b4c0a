"""What transformers' code does with a config's fields, as plain lists.

tests/checkpoint/test_transformers_facts.py checks each list against the source of the installed transformers.
"""

# The model types that the lists below describe: those of zoo's own families, and of their language models.
LISTED_MODEL_TYPES = frozenset(
    """
    bert cohere deepseek_v3 deepseek_v32 deepseek_v4 distilbert falcon gemma gemma2 gemma3 gemma3_text gemma4
    gemma4_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_neox gpt_oss granite lfm2 lfm2_moe llama
    llava minimax_m2 ministral ministral3 mistral mistral3 mixtral mllama mllama_text_model modernbert mpnet
    nemotron_h olmo2 olmo3 olmoe opt paligemma phi phi3 qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl
    qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl
    qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text roberta smollm3 starcoder2 xlm-roberta
    """.split()  # noqa: SIM905
)

# zoo can follow these fields in many families. For each, the model types in which transformers reads it too.
READERS_OF_OPTIONAL_FIELDS: dict[str, list[str]] = {
    "partial_rotary_factor": """
        deepseek_v4 glm glm4 glm4_moe glm4_moe_lite gpt_neox minimax_m2 phi phi3
        qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next
    """.split(),  # noqa: SIM905
    "layer_types": """
        deepseek_v4 gemma2 gemma3 gemma3_text gemma4 gemma4_text gpt_oss lfm2 lfm2_moe ministral modernbert
        nemotron_h olmo3 qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_5
        qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen3_vl qwen3_vl_moe qwen3_vl_moe_text
        qwen3_vl_text smollm3
    """.split(),  # noqa: SIM905
    "use_logn_attn": [],
}

# A model reads the fields that its config class declares. These two lists hold the exceptions.
DECLARED_BUT_UNUSED: dict[str, tuple[str, ...]] = {
    "nemotron_h": ("attention_bias", "mamba_proj_bias", "n_shared_experts", "sliding_window"),
}
READ_BUT_UNDECLARED: dict[str, tuple[str, ...]] = {
    "olmoe": ("sliding_window",),
    "paligemma": ("sliding_window",),
    "qwen3_vl": ("layer_types",),
    "qwen3_vl_moe": ("layer_types",),
}

# Fields that a config class accepts without declaring them, and turns into others.
OLDER_SPELLINGS: dict[str, tuple[str, ...]] = {
    "deepseek_v32": ("num_experts",),
    "deepseek_v4": (
        *("compress_rate_csa", "compress_rate_hca", "compress_ratios", "num_hash_layers"),
        *("expert_dtype", "qk_rope_head_dim"),
    ),
    "falcon": ("n_embed", "n_layer", "n_head", "n_head_kv"),  # zoo's own Falcon renames the last three
    "gemma3_text": ("sliding_window_pattern",),
    "gemma4_text": ("global_head_dim", "num_global_key_value_heads"),
    "glm_moe_dsa": ("num_experts", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    "gpt_neox": ("rotary_emb_base", "rotary_pct"),
    "lfm2": ("block_ff_dim", "tie_embedding"),
    "lfm2_moe": ("tie_embedding",),
    "minimax_m2": ("rotary_dim",),
    "modernbert": ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
    "nemotron_h": (
        *("hybrid_override_pattern", "mamba_chunk_size", "mamba_conv_bias", "mamba_d_conv"),
        *("mamba_dt_limit", "mamba_dt_max", "mamba_dt_min", "mamba_expand", "mamba_n_groups"),
    ),
    "qwen3_5_moe_text": ("full_attention_interval",),
    "qwen3_5_text": ("full_attention_interval",),
    "qwen3_next": ("full_attention_interval",),
}

# transformers works out each of these lists from other fields, but then stores it and prefers it to them.
DERIVED_FROM = {
    "layer_types": (
        "use_sliding_window",
        "sliding_window",
        "max_window_layers",
        "sliding_window_pattern",
        "full_attention_interval",
        "global_attn_every_n_layers",
        "full_attn_idxs",
    ),
    "mlp_layer_types": ("first_k_dense_replace", "num_hash_layers"),
    "indexer_types": ("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    "no_rope_layers": ("no_rope_layer_interval",),
}
