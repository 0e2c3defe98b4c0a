"""A config of transformers from GGUF's metadata. What the file leaves out is as llama.cpp assumes it.

A field of the architecture that is not read here is refused, so some are read only to check them.
"""

from collections import Counter
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.formats.gguf.container import Container
from loaders.formats.gguf.rotary import YARN_KEYS, rope_parameters

# For each of GGUF's architectures, the model type and the start of the class's name in transformers.
_MODEL_TYPES = {
    "llama": ("llama", "Llama"),  # Mistral's files too
    "qwen2": ("qwen2", "Qwen2"),
    "qwen2moe": ("qwen2_moe", "Qwen2Moe"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
    "gemma": ("gemma", "Gemma"),
    "gemma2": ("gemma2", "Gemma2"),
    "gemma3": ("gemma3_text", "Gemma3"),
    "phi3": ("phi3", "Phi3"),
    "gpt-oss": ("gpt_oss", "GptOss"),
}
_HARMLESS = (
    "vocab_size",
    "rope.scaling.finetuned",
    *YARN_KEYS,
    "attention.layer_norm_epsilon",  # some files have it, though these models have no such norm
)
_WITH_EXPERTS = ("llama", "qwen2moe", "qwen3moe", "gpt-oss")
_DTYPES = {"F32": "float32", "F16": "float16"}
# Of each run of this many layers, the last sees everything and the others have a sliding window.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # only these scale their queries by other than the head size
_GEMMA2_SOFT_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_SOFTMAX = 1  # its number among the functions that score experts


def model_config(container: Container) -> dict[str, Any]:
    architecture = Fields(container.metadata, str(container.path)).text("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise CheckpointError(
            f"{container.path} has the architecture {architecture!r}; "
            f"zoo reads GGUF for {', '.join(_MODEL_TYPES)}"
        )
    if "token_embd.weight" not in container.tensors:
        raise CheckpointError(f"{container.path} has no token_embd.weight")
    fields = _architecture_fields(architecture, container)
    model_type, class_prefix = _MODEL_TYPES[architecture]
    config = _common_config(architecture, fields, container)
    if architecture in _WITH_EXPERTS and fields.get("expert_count"):
        config |= _expert_config(architecture, fields, container)
        if architecture == "llama":
            model_type = "mixtral"
            class_prefix = "Mixtral"
    if model_type in ("llama", "qwen3", "qwen3_moe"):
        config["attention_bias"] = "blk.0.attn_q.bias" in container.tensors
    if model_type == "llama":
        config["mlp_bias"] = "blk.0.ffn_up.bias" in container.tensors
    if architecture == "phi3":
        config["sliding_window"] = fields.get("attention.sliding_window") or None
    if architecture in _WINDOW_PERIODS:
        config |= _window_config(architecture, fields, config)
    if architecture in ("gemma2", "gemma3"):
        config |= _gemma_score_config(architecture, fields, config)
    _refuse_unread(fields)
    return {"architectures": [f"{class_prefix}ForCausalLM"], "model_type": model_type, **config}


def _architecture_fields(architecture: str, container: Container) -> Fields:
    prefix = f"{architecture}."
    metadata = container.metadata
    values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    return Fields(values, f"the {architecture} metadata of {container.path}")


def _common_config(architecture: str, fields: Fields, container: Container) -> dict[str, Any]:
    tensors = container.tensors
    width = fields.size("embedding_length")
    heads = fields.size("attention.head_count")
    depth = fields.size("block_count")
    head_size = fields.size("attention.key_length", width // heads or 1)
    for key in ("value_length", "key_length_swa", "value_length_swa"):
        fields.choice(f"attention.{key}", [head_size], head_size)
    fields.choice("attention.causal", [True], True)
    if depth > len(tensors):
        raise fields.wrong("block_count", f"within reach of its {len(tensors)} tensors")
    return {
        "dtype": _usual_dtype(container),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": fields.size("feed_forward_length"),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": fields.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": fields.size("context_length"),
        "rms_norm_eps": fields.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": rope_parameters(architecture, fields, container, head_size),
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _usual_dtype(container: Container) -> str:
    """The dtype that most matrices are stored in, or bfloat16 if they are quantised."""
    counts = Counter(entry.kind.name for entry in container.tensors.values() if len(entry.shape) > 1)
    most_common = max(counts, key=counts.__getitem__, default="")
    return _DTYPES.get(most_common, "bfloat16")


def _expert_config(architecture: str, fields: Fields, container: Container) -> dict[str, Any]:
    # Older files lack these two, so the tensors' shapes are used in their place.
    fields.first_of("expert_feed_forward_length", "expert_shared_feed_forward_length")
    normalizes_weights = architecture != "qwen2moe"
    fields.choice("expert_weights_norm", [normalizes_weights], normalizes_weights)
    fields.choice("expert_gating_func", [0, _SOFTMAX], 0)
    for key in ("expert_group_count", "expert_group_used_count", "expert_weights_scale"):
        fields.choice(key, [0, 1], 0)
    expert_count = fields.size("expert_count")
    config = {"num_experts_per_tok": fields.size("expert_used_count")}
    expert_size = _input_size(container, "blk.0.ffn_down_exps.weight")
    if architecture.startswith("qwen"):
        config["num_experts"] = expert_count
        config["moe_intermediate_size"] = expert_size
        config["norm_topk_prob"] = normalizes_weights
    else:
        config["num_local_experts"] = expert_count
        config["intermediate_size"] = expert_size
    if architecture == "qwen2moe":
        config["shared_expert_intermediate_size"] = _input_size(container, "blk.0.ffn_down_shexp.weight")
    return config


def _input_size(container: Container, name: str) -> int:
    if name not in container.tensors:
        raise CheckpointError(f"{container.path} has no {name}")
    return container.tensors[name].shape[-1]


def _window_config(architecture: str, fields: Fields, config: dict[str, Any]) -> dict[str, Any]:
    """For a model that mixes layers that have a sliding window with layers that see everything."""
    depth = config["num_hidden_layers"]
    if architecture == "gemma3" and not fields.get("attention.sliding_window"):
        window = config["max_position_embeddings"]
        is_sliding = [False] * depth
    else:
        window = fields.size("attention.sliding_window", 4096 if architecture == "gemma2" else None)
        is_sliding = _sliding_layers(fields, depth, _WINDOW_PERIODS[architecture])
    window_config: dict[str, Any] = {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in is_sliding],
    }
    rope = config["rope_parameters"]
    if architecture == "gemma3":
        sliding_rope = {"rope_type": "default", "rope_theta": fields.number("rope.freq_base_swa", 10000.0)}
        window_config["rope_parameters"] = {"full_attention": rope, "sliding_attention": sliding_rope}
    else:
        fields.choice("rope.freq_base_swa", [rope["rope_theta"]], rope["rope_theta"])
    return window_config


def _sliding_layers(fields: Fields, depth: int, usual_period: int) -> list[bool]:
    """The pattern is a switch for each layer, or a period, of which 0 means that every layer slides."""
    key = "attention.sliding_window_pattern"
    pattern = fields.typed(key, usual_period, (int, list), "a period or a switch for each layer")
    if isinstance(pattern, int) and pattern >= 0:
        return [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(depth)]
    if isinstance(pattern, list) and len(pattern) == depth and all(switch in (0, 1) for switch in pattern):
        return [bool(switch) for switch in pattern]
    raise fields.wrong(key, f"a period or a switch for each of its {depth} layers")


def _gemma_score_config(architecture: str, fields: Fields, config: dict[str, Any]) -> dict[str, Any]:
    """How Gemma 2 and 3 scale their queries, and cap their attention scores and logits."""
    query_scalar = config["head_dim"]
    if config["num_hidden_layers"] == _GEMMA_27B_LAYERS[architecture]:
        query_scalar = config["hidden_size"] // config["num_attention_heads"]
    score_config = {"query_pre_attn_scalar": query_scalar}
    for name, gemma2_cap in _GEMMA2_SOFT_CAPS.items():
        default_cap = gemma2_cap if architecture == "gemma2" else 0
        score_config[name] = fields.number(name, default_cap) or None
    if architecture == "gemma3":
        score_config["attn_logit_softcapping"] = None  # neither llama.cpp nor transformers caps its scores
    return score_config


def _refuse_unread(fields: Fields) -> None:
    """GGUF has 0 for a number that does not apply, but a switch that is false is still a setting."""
    fields.refuse_unread(_HARMLESS)
    for key, value in fields.fields.items():
        if value is False and key not in (*fields.asked, *_HARMLESS):
            raise CheckpointError(f"{fields.where} sets {key}=False, which is not supported")
