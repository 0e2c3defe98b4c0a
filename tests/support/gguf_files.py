"""Tiny GGUF files. The gguf package names, writes and reads back each tensor, which gives the reference."""

from pathlib import Path

import gguf
import numpy as np
import torch

from loaders.files.folder import InMemoryFiles
from loaders.formats.gguf.container import Container
from loaders.formats.gguf.tokenizer import tokenizer_files
from tests.support.tiny import Tiny, new_folder, random_model
from zoo.text.tokenization.tokenizer import Tokenizer

_SIZES = {"hidden_size": 96, "num_key_value_heads": 3, "intermediate_size": 160, "head_dim": 16}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOW = {"sliding_window": 5}
# For each model type, its architecture in GGUF and what its tiny config sets.
FAMILIES = {
    "llama": ("llama", {}),
    "mixtral": ("llama", {"num_local_experts": 3}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2moe", _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", _WINDOW | {"query_pre_attn_scalar": 16}),
    "gemma3_text": ("gemma3", _WINDOW | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}),
    "phi3": ("phi3", _WINDOW),
    "gpt_oss": ("gpt-oss", _WINDOW | {"num_local_experts": 3, "num_experts_per_tok": 2}),
}
LLAMA3_ROTARY = {"rope_parameters": _LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}}
_FLOAT16_FIELDS = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,)}  # their offsets in a block


def family_model(model_type, **fields):
    return random_model(model_type, **_SIZES | FAMILIES[model_type][1] | fields)


def encoded(values, kind):
    """The package cannot round to the K types, so their blocks are random bytes with small scales."""
    code = gguf.GGMLQuantizationType[kind]
    if kind not in _FLOAT16_FIELDS:
        return gguf.quantize(values, code)
    size, nbytes = gguf.GGML_QUANT_SIZES[code]
    rng = np.random.default_rng(int(abs(values).sum() * 1000))
    blocks = rng.integers(256, size=(values.size // size, nbytes), dtype=np.uint8)
    for share, at in zip((1, 8), _FLOAT16_FIELDS[kind], strict=False):
        scales = rng.uniform(0.5, 1, (len(blocks), 1)) * share * (3e-5 if kind == "Q6_K" else 2e-4)
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def _views(model, architecture):
    """Each GGUF tensor's name, its shape, and a view of the parameter with its values in GGUF's order."""
    config, (code,) = model.config, [x for x, own in gguf.MODEL_ARCH_NAMES.items() if own == architecture]
    names, is_oss = gguf.get_tensor_name_map(code, config.num_hidden_layers), architecture == "gpt-oss"
    for key, weight in model.named_parameters():
        views = {key: weight}
        if ".experts." in key:
            weight = weight.mT if is_oss and weight.dim() == 3 else weight
            key = key.replace("_bias", ".bias") if key.endswith("bias") else f"{key}.weight"
            halves = (weight[:, ::2], weight[:, 1::2]) if is_oss else weight.chunk(2, 1)
            parts = zip(("gate", "up"), halves, strict=True) if "gate_up" in key else [("", weight)]
            views = {key.replace("gate_up", part): own for part, own in parts}
        for key, view in views.items():
            name = names.get_name(key + ".weight" * key.endswith("sinks"), try_suffixes=(".weight", ".bias"))
            shape = view.shape[-1:] if "shared_expert_gate" in key else view.shape
            if architecture == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
                view = view.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            yield name, shape, view


def _describe(writer, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if getattr(config, "num_experts_per_tok", None):
        writer.add_expert_count(3)
        writer.add_expert_used_count(config.num_experts_per_tok)
    for field in "sliding_window", "attn_logit_softcapping", "final_logit_softcapping":
        if value := getattr(config, field, None):
            getattr(writer, f"add_{field}")(value)


@torch.no_grad()
def write_gguf(model, kinds=("Q4_0",), more=lambda writer: None, **options):
    """Matrices take the `kinds` in turn, and `model` is given their values. The folder is the first file."""
    architecture = FAMILIES[model.config.model_type][0]
    writer = gguf.GGUFWriter(new_folder() / "model.gguf", architecture, **options)
    _describe(writer, model.config)
    more(writer)
    for number, (name, shape, view) in enumerate(_views(model, architecture)):
        is_matrix = len(shape) > 1 and "gate_inp" not in name and not name.endswith("bias")
        kind = kinds[number % len(kinds)] if is_matrix else "F32"
        shift = architecture.startswith("gemma") and "norm" in name
        stored, code = encoded((view + shift).reshape(shape).numpy(), kind), gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, stored, raw_dtype=code)
        view.copy_(torch.tensor(gguf.dequantize(stored, code) - shift).view(view.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Tiny(min(writer.path.parent.iterdir()), model)


def metadata(values):
    """For `write_gguf`'s `more`: sets these keys, in place of any that the file has. None removes one."""

    def write(writer):
        for key, value in values.items():
            key = key.format(arch=writer.arch)
            writer.kv_data[0].pop(key, None)
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return write


def text_metadata(model, tokens, **keys):
    """A vocabulary's metadata. `tokens` maps each text to its type, and `keys` lack `tokenizer.ggml.`."""
    keys |= {"model": model, "tokens": list(tokens), "token_type": [int(kind) for kind in tokens.values()]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tokenizer_of(values):
    """The tokenizer that zoo makes of a file's metadata, with no model around it."""
    path, folder = Path("vocabulary.gguf"), new_folder()
    InMemoryFiles(path, tokenizer_files(Container(path, values, {}))).write(folder)
    return Tokenizer(folder)
