"""Configs of realistic sizes, for plans."""

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
# Four layers of Mixtral 8x7B.
SMALL_MIXTRAL = LLAMA_8B | {"model_type": "mixtral", "num_hidden_layers": 4, "num_local_experts": 8}
