"""A config of transformers from GGUF's metadata. What the file leaves out is as llama.cpp assumes it."""

from collections import Counter
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.formats.gguf.container import Container
from loaders.formats.gguf.rotary import YARN_KEYS, rope_parameters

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
    *("vocab_size", "rope.scaling.finetuned", *YARN_KEYS),
    "attention.layer_norm_epsilon",  # a stray of some configs: these models have no such norm
)
_WITH_EXPERTS = ("llama", "qwen2moe", "qwen3moe", "gpt-oss")
_DTYPES = {"F32": "float32", "F16": "float16"}
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2}  # the last layer of each run sees everything
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # only these scale their queries by other than the head size
_GEMMA2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_SOFTMAX = 1  # among the functions that score experts


def model_config(container: Container) -> dict[str, Any]:
    name = Fields(container.metadata, str(container.path)).text("general.architecture")
    tensors = container.tensors
    if name not in _MODEL_TYPES:
        raise CheckpointError(
            f"{container.path} has the architecture {name!r}; zoo reads GGUF for {', '.join(_MODEL_TYPES)}"
        )
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{container.path} has no token_embd.weight")
    own = {
        key.removeprefix(f"{name}."): x for key, x in container.metadata.items() if key.startswith(f"{name}.")
    }
    fields = Fields(own, f"the {name} metadata of {container.path}")
    width, heads, depth = map(fields.size, ("embedding_length", "attention.head_count", "block_count"))
    size, (model_type, model) = fields.size("attention.key_length", width // heads or 1), _MODEL_TYPES[name]
    for key in ("value_length", "key_length_swa", "value_length_swa"):
        fields.choice(f"attention.{key}", [size], size)
    fields.choice("attention.causal", [True], True)
    if depth > len(tensors):
        raise fields.wrong("block_count", f"within reach of its {len(tensors)} tensors")
    kinds = Counter(entry.kind.name for entry in tensors.values() if len(entry.shape) > 1)
    config: dict[str, Any] = {
        "dtype": _DTYPES.get(max(kinds, key=kinds.__getitem__, default=""), "bfloat16"),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": fields.size("feed_forward_length"),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": fields.size("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": fields.size("context_length"),
        "rms_norm_eps": fields.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": rope_parameters(name, fields, container, size),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if name in _WITH_EXPERTS and fields.get("expert_count"):
        config |= _experts(name, fields, container)
        model_type, model = ("mixtral", "Mixtral") if name == "llama" else (model_type, model)
    if model_type in ("llama", "qwen3", "qwen3_moe"):
        config["attention_bias"] = "blk.0.attn_q.bias" in tensors
    if model_type == "llama":
        config["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    config |= _attention(name, fields, config)
    _refuse_unread(fields)
    return {"architectures": [f"{model}ForCausalLM"], "model_type": model_type, **config}


def _refuse_unread(fields: Fields) -> None:
    """GGUF has 0 for a number that does not apply, but a switch that is false is still a setting."""
    fields.refuse_unread(_HARMLESS)
    for key, value in fields.fields.items():
        if value is False and key not in (*fields.asked, *_HARMLESS):
            raise CheckpointError(f"{fields.where} sets {key}=False, which is not supported")


def _experts(name: str, fields: Fields, container: Container) -> dict[str, Any]:
    def width(tensor: str) -> int:
        if (entry := container.tensors.get(f"blk.0.{tensor}.weight")) is None:
            raise CheckpointError(f"{container.path} has no blk.0.{tensor}.weight")
        return entry.shape[-1]

    fields.get("expert_feed_forward_length", "expert_shared_feed_forward_length")  # older files lack these
    normalizes = name != "qwen2moe"
    fields.choice("expert_weights_norm", [normalizes], normalizes)
    fields.choice("expert_gating_func", [0, _SOFTMAX], 0)
    for key in ("expert_group_count", "expert_group_used_count", "expert_weights_scale"):
        fields.choice(key, [0, 1], 0)
    count, config = fields.size("expert_count"), {"num_experts_per_tok": fields.size("expert_used_count")}
    if not name.startswith("qwen"):
        return config | {"num_local_experts": count, "intermediate_size": width("ffn_down_exps")}
    config |= {
        "num_experts": count,
        "moe_intermediate_size": width("ffn_down_exps"),
        "norm_topk_prob": normalizes,
    }
    return config | (
        {"shared_expert_intermediate_size": width("ffn_down_shexp")} if name == "qwen2moe" else {}
    )


def _attention(name: str, fields: Fields, config: dict[str, Any]) -> dict[str, Any]:
    if name == "phi3":
        return {"sliding_window": fields.get("attention.sliding_window") or None}
    if name not in _WINDOW_PERIODS:
        return {}
    depth = config["num_hidden_layers"]
    if name == "gemma3" and not fields.get("attention.sliding_window"):
        window = config["max_position_embeddings"]
        slides = [False] * depth
    else:
        window = fields.size("attention.sliding_window", 4096 if name == "gemma2" else None)
        slides = _sliding_layers(fields, depth, _WINDOW_PERIODS[name])
    found: dict[str, Any] = {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in slides],
    }
    rope = config["rope_parameters"]
    if name == "gemma3":
        local = {"rope_type": "default", "rope_theta": fields.number("rope.freq_base_swa", 10000.0)}
        found["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
    else:
        fields.choice("rope.freq_base_swa", [rope["rope_theta"]], rope["rope_theta"])
    if name == "gpt-oss":
        return found
    found["query_pre_attn_scalar"] = config["head_dim"]
    if depth == _GEMMA_27B_LAYERS[name]:
        found["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    for cap, usual in _GEMMA2_CAPS.items():
        found[cap] = fields.number(cap, usual if name == "gemma2" else 0) or None
    if name == "gemma3":
        found["attn_logit_softcapping"] = None  # neither llama.cpp nor transformers caps its scores
    return found


def _sliding_layers(fields: Fields, depth: int, usual_period: int) -> list[bool]:
    """The pattern is a switch for each layer, or a period, of which 0 means that every layer slides."""
    key = "attention.sliding_window_pattern"
    pattern = fields.typed(key, usual_period, (int, list), "a period or a switch for each layer")
    if isinstance(pattern, int) and pattern >= 0:
        return [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(depth)]
    if isinstance(pattern, int) or len(pattern) != depth or any(each not in (0, 1) for each in pattern):
        raise fields.wrong(key, f"a period or a switch for each of its {depth} layers")
    return [bool(each) for each in pattern]
