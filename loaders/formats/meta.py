"""Meta's and Mistral's own formats, `params.json` with `consolidated.*`, in the terms of transformers."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.files.folder import Folder
from loaders.formats.vocabularies import read_vocabulary, vocabulary_file
from loaders.quantized.weight import ceil_div
from loaders.tensors.files import open_file
from loaders.tensors.sources import Source, Stored, drop_integer_axes, index_spans
from parallel.placement import Index, as_index

CONFIG = "params.json"
_SAFETENSORS = "consolidated*.safetensors"
_PICKLES = "consolidated*.pth"
# All are applied to each name, in this order.
_RENAMES = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"^(layers|norm)\.": r"model.\1.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.": ".block_sparse_moe.",
}
_HARMLESS = {"max_batch_size", "model_parallel_size", "dropout"}
_UNSTATED = -1  # as a vocab_size
# Llama 3.2 scales its rotary frequencies by 32 without saying so. These are its widths and depths.
_LLAMA_3_2_SIZES = {(2048, 16), (3072, 28)}
_MOST_LAYERS = 2**16  # bounds the list of layer types that a damaged config could ask for


def detect(folder: Folder) -> bool:
    return folder.has(CONFIG)


def own_files(folder: Folder) -> list[str]:
    """The config and the weights. `params.json` is a common name, so it counts only beside weights."""
    weights = folder.glob(_SAFETENSORS) + folder.glob(_PICKLES)
    return [CONFIG, *weights] if weights and detect(folder) else []


def read_config(folder: Folder, config_only: bool = False) -> dict[str, Any]:
    """The `config.json` that the folder's `params.json` and vocabulary amount to."""
    params = folder.fields(CONFIG)
    file = vocabulary_file(folder)
    vocabulary = read_vocabulary(folder, file) if file else None
    stops = vocabulary.stops if vocabulary else []
    width = params.positive("dim")
    depth = params.positive("n_layers")
    heads = params.positive("n_heads")
    config = {
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": params.positive("n_kv_heads", heads),
        "head_dim": params.positive("head_dim", width // heads),
        "rms_norm_eps": params.positive("norm_eps", 1e-5),
        "vocab_size": params.get("vocab_size", default=_UNSTATED),
        "tie_word_embeddings": params.first_of("tie_embeddings", "tied_embeddings", default=False),
        "bos_token_id": vocabulary.bos if vocabulary else None,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
    }
    is_mistral = bool(params.get("hidden_dim"))
    config |= _mistral_fields(params, depth) if is_mistral else _llama_fields(params, width, depth)
    if length := params.first_of("max_position_embeddings", "max_seq_len"):
        config["max_position_embeddings"] = length
    if not params.get("causal", default=True):
        config["is_causal"] = False
    params.refuse_unread(_HARMLESS)
    if config["vocab_size"] == _UNSTATED:
        # The embedding tells the size, but weights are not fetched for a config's sake.
        if vocabulary and config_only and not any(folder.path.glob("consolidated*")):
            config["vocab_size"] = len(vocabulary.pieces)
        elif embedding := open_weights(folder, config).tensors.get("model.embed_tokens.weight"):
            config["vocab_size"] = embedding.shape[0]
    return config


def _llama_fields(params: Fields, width: int, depth: int) -> dict[str, Any]:
    multiple_of = params.positive("multiple_of", 256)
    unrounded_mlp_size = int(8 * width // 3 * params.positive("ffn_dim_multiplier", 1))
    theta = params.positive("rope_theta", 10000.0)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "intermediate_size": math.ceil(unrounded_mlp_size / multiple_of) * multiple_of,
        "rope_theta": float(theta),
        "max_position_embeddings": _llama_context_length(theta, params.get("norm_eps")),
    }
    if params.get("use_scaled_rope"):
        config["max_position_embeddings"] = 131072
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": 32.0 if (width, depth) in _LLAMA_3_2_SIZES else 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return config


def _llama_context_length(theta: float, norm_eps: float | None) -> int:
    """The length is not stored, so each generation of Llama is known by another of its numbers."""
    if theta == 5e5:
        return 8192  # Llama 3
    if theta == 1e6:
        return 16384  # Code Llama
    if norm_eps == 1e-6:
        return 2048  # Llama 1
    return 4096  # Llama 2


def _mistral_fields(params: Fields, depth: int) -> dict[str, Any]:
    stated = params.first_of("sliding_window", "_sliding_window")
    # A list is a pattern that repeats through the layers, with a null for a layer that sees everything.
    pattern = stated if stated and isinstance(stated, list) else [stated or None]
    window = next((size for size in pattern if size), None)
    if any(size not in (window, None) for size in pattern):
        raise CheckpointError(
            f"{params.where} has windows of several sizes, which is not supported: {stated}"
        )
    name = "Mistral"
    config = {
        "intermediate_size": params.positive("hidden_dim"),
        "rope_theta": float(params.positive("rope_theta", 1e4 if window else 1e6)),
        "max_position_embeddings": 32768,
        "sliding_window": window,
    }
    if window and None in pattern:
        name = "Ministral"
        layer_types = ["sliding_attention" if size else "full_attention" for size in pattern]
        layers = range(min(int(depth), _MOST_LAYERS))
        config["layer_types"] = [layer_types[layer % len(layer_types)] for layer in layers]
    elif isinstance(params.fields.get("moe"), dict):
        name = "Mixtral"
        moe = params.section("moe")
        config["num_local_experts"] = moe.positive("num_experts")
        config["num_experts_per_tok"] = moe.positive("num_experts_per_tok")
        moe.refuse_unread()
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower(), **config}


def open_weights(folder: Folder, config: dict[str, Any]) -> Source:
    """The folder's tensors under transformers' names. `config` is what `read_config` gave."""
    safetensors = folder.glob(_SAFETENSORS)
    pickles = folder.glob(_PICKLES)
    if safetensors and pickles:
        raise CheckpointError(f"{folder.path} has both {safetensors[0]} and {pickles[0]}; keep one of them")
    names = safetensors or pickles
    if not names:
        raise CheckpointError(f"{folder.path} has no consolidated.safetensors or consolidated.00.pth")
    if len(pickles) > 1:
        for number, name in enumerate(pickles):
            expected = f"consolidated.{number:02}.pth"
            if name != expected:
                raise CheckpointError(f"{folder.path} has {name}, but lacks {expected}")
    folder.fetch(names)
    files = [open_file(folder, name) for name in names]
    return Consolidated(files, config["hidden_size"], config["head_dim"])


class _SplitTensor(NamedTuple):
    """A tensor that `files` hold in equal slices along `axis`, each under `stored_name`."""

    stored_name: str
    axis: int
    files: list[Source]

    def read(self, rows: range, columns: range) -> Tensor:
        box = [rows, columns]
        wanted = box[self.axis]
        slice_size = self.files[0].tensors[self.stored_name].shape[self.axis]
        parts = []
        for number, file in enumerate(self.files):
            offset = number * slice_size
            within_file = range(max(wanted.start - offset, 0), min(wanted.stop - offset, slice_size))
            if within_file:
                box[self.axis] = within_file
                parts.append(file.read(self.stored_name, as_index(tuple(box))))
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)


class Consolidated(Source):
    """Whole tensors, from files that each hold one tp rank's slices."""

    def __init__(self, files: list[Source], width: int, head_size: int) -> None:
        self.head_size = head_size
        self.tensors = {}
        self._splits: dict[str, _SplitTensor] = {}
        for stored_name in dict.fromkeys(name for file in files for name in file.tensors):
            if not stored_name.endswith("rope.freqs"):
                self._add(stored_name, [file for file in files if stored_name in file.tensors], width)

    def read(self, name: str, index: Index = ()) -> Tensor:
        shape = self.tensors[name].shape
        split = self._splits[name]
        if len(shape) != 2:
            return split.files[0].read(split.stored_name, index)
        rows, columns = index_spans(index, shape)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = self._read_rotary_rows(split, rows, columns)
        else:
            values = split.read(rows, columns)
        return drop_integer_axes(values, index)

    def _add(self, stored_name: str, files: list[Source], width: int) -> None:
        first = files[0].tensors[stored_name]
        is_replicated = len(first.shape) != 2 or stored_name.endswith(".gate.weight")
        if is_replicated:
            files = files[:1]
        if any(file.tensors[stored_name] != first for file in files):
            raise CheckpointError(f"the consolidated files hold unequal parts of {stored_name}")
        is_embedding_split_by_width = stored_name == "tok_embeddings.weight" and first.shape[-1:] != (width,)
        is_row_parallel = stored_name.endswith((".wo.weight", ".w2.weight"))
        axis = 1 if is_embedding_split_by_width or is_row_parallel else 0
        shape = list(first.shape)
        if not is_replicated:
            shape[axis] *= len(files)
        name = _transformers_name(stored_name)
        self.tensors[name] = Stored(tuple(shape), first.dtype)
        self._splits[name] = _SplitTensor(stored_name, axis, files)

    def _read_rotary_rows(self, split: _SplitTensor, rows: range, columns: range) -> Tensor:
        """The files have a rotary pair's rows side by side, and transformers in a head's two halves."""
        size = self.head_size
        whole_heads = range(rows.start // size * size, ceil_div(rows.stop, size) * size)
        pairs = split.read(whole_heads, columns).unflatten(0, (-1, size // 2, 2))
        reordered = pairs.transpose(1, 2).flatten(0, 2)
        return reordered[rows.start - whole_heads.start : rows.stop - whole_heads.start]


def _transformers_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
