"""Meta's and Mistral's own formats, `params.json` with `consolidated.*`, in the terms of transformers."""

import math
import re
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.files.folder import Folder
from loaders.formats.vocabularies import read_vocabulary, vocabulary_file
from loaders.tensors.sources import Source, Stored, open_file
from parallel.placement import Index

CONFIG = "params.json"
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
_WEIGHTS = ("consolidated*.safetensors", "consolidated*.pth")
_HARMLESS = {"max_batch_size", "model_parallel_size", "dropout"}
_LLAMA_3_2 = {(2048, 16), (3072, 28)}  # widths and depths of the models that scale rotary by 32, unstated


def detect(folder: Folder) -> bool:
    return folder.has(CONFIG)


def own_files(folder: Folder) -> list[str]:
    """`params.json` is a common name, so it counts only beside weights."""
    weights = [name for pattern in _WEIGHTS for name in folder.glob(pattern)]
    return [CONFIG, *weights] if weights and detect(folder) else []


def read_config(folder: Folder, config_only: bool = False) -> dict[str, Any]:
    """The `config.json` that the folder's `params.json` and vocabulary amount to."""
    params = folder.fields(CONFIG)
    vocabulary = read_vocabulary(folder, file) if (file := vocabulary_file(folder)) else None
    stops = vocabulary.stops if vocabulary else []
    config = {
        "hidden_size": params.positive("dim"),
        "num_hidden_layers": params.positive("n_layers"),
        "num_attention_heads": params.positive("n_heads"),
        "num_key_value_heads": params.positive("n_kv_heads", params.get("n_heads")),
        "head_dim": params.positive("head_dim", params.get("dim") // params.get("n_heads")),
        "rms_norm_eps": params.positive("norm_eps", 1e-5),
        "vocab_size": params.get("vocab_size", default=-1),
        "tie_word_embeddings": params.get("tie_embeddings", "tied_embeddings", default=False),
        "bos_token_id": vocabulary.bos if vocabulary else None,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
    }
    config |= _mistral(params) if params.get("hidden_dim") else _meta(params)
    if length := params.get("max_position_embeddings", "max_seq_len"):
        config["max_position_embeddings"] = length
    if not params.get("causal", default=True):
        config["is_causal"] = False
    params.refuse_unread(_HARMLESS)
    if config["vocab_size"] == -1:
        # Weights are not fetched for a config's sake.
        if vocabulary and config_only and not any(folder.path.glob("consolidated*")):
            config["vocab_size"] = len(vocabulary.pieces)
        elif table := open_weights(folder, config).tensors.get("model.embed_tokens.weight"):
            config["vocab_size"] = table.shape[0]
    return config


def _meta(params: Fields) -> dict[str, Any]:
    width, unit = params.get("dim"), params.positive("multiple_of", 256)
    inner = int(8 * width // 3 * params.positive("ffn_dim_multiplier", 1))
    theta = params.positive("rope_theta", 10000.0)
    # The length is not stored. Llama 3 and Code Llama are known by their theta, and Llama 1 by its epsilon.
    length = {5e5: 8192, 1e6: 16384}.get(theta, 2048 if params.get("norm_eps") == 1e-6 else 4096)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "intermediate_size": math.ceil(inner / unit) * unit,
        "rope_theta": float(theta),
        "max_position_embeddings": length,
    }
    if params.get("use_scaled_rope"):
        factor = 32.0 if (width, params.get("n_layers")) in _LLAMA_3_2 else 8.0
        config["max_position_embeddings"] = 131072
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return config


def _mistral(params: Fields) -> dict[str, Any]:
    stated = params.get("sliding_window", "_sliding_window")
    pattern = stated if stated and isinstance(stated, list) else [stated or None]
    window = next(filter(None, pattern), None)
    if any(each not in (window, None) for each in pattern):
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
        name, depth = "Ministral", min(int(params.get("n_layers")), 2**16)
        kinds = ["sliding_attention" if each else "full_attention" for each in pattern]
        config["layer_types"] = [kinds[layer % len(kinds)] for layer in range(depth)]
    elif isinstance(params.fields.get("moe"), dict):
        name, moe = "Mixtral", params.section("moe")
        config["num_local_experts"] = moe.positive("num_experts")
        config["num_experts_per_tok"] = moe.positive("num_experts_per_tok")
        moe.refuse_unread()
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower(), **config}


def open_weights(folder: Folder, config: dict[str, Any]) -> Source:
    """The folder's tensors under transformers' names. `config` is what `read_config` gave."""
    safe, pickled = map(folder.glob, _WEIGHTS)
    if safe and pickled:
        raise CheckpointError(f"{folder.path} has both {safe[0]} and {pickled[0]}; keep one of them")
    if not safe and not pickled:
        raise CheckpointError(f"{folder.path} has no consolidated.safetensors or consolidated.00.pth")
    for number, name in enumerate(pickled):
        if len(pickled) > 1 and name != (expected := f"consolidated.{number:02}.pth"):
            raise CheckpointError(f"{folder.path} has {name}, but lacks {expected}")
    folder.fetch(safe + pickled)
    files = [open_file(folder, name) for name in safe + pickled]
    return Consolidated(files, config["hidden_size"], config["head_dim"])


class Consolidated(Source):
    """Files that each hold one tp rank's slices, with the rotary pairs of q and k side by side."""

    def __init__(self, files: list[Source], width: int, head_size: int) -> None:
        self.head_size = head_size
        self.tensors = {}
        self.parts: dict[str, tuple[str, int, list[Source]]] = {}  # the stored name, the axis cut, the files
        for stored in dict.fromkeys(name for file in files for name in file.tensors):
            if stored.endswith("rope.freqs"):
                continue
            holders = [file for file in files if stored in file.tensors]
            first = holders[0].tensors[stored]
            if len(first.shape) != 2 or stored.endswith(".gate.weight"):
                holders = holders[:1]  # every rank has the whole of it
            narrow_table = stored == "tok_embeddings.weight" and first.shape[-1:] != (width,)
            axis = int(narrow_table or stored.endswith((".wo.weight", ".w2.weight")))
            if any(file.tensors[stored] != first for file in holders):
                raise CheckpointError(f"the consolidated files hold unequal parts of {stored}")
            shape = tuple(size * len(holders) if i == axis else size for i, size in enumerate(first.shape))
            name = _renamed(stored)
            self.tensors[name], self.parts[name] = Stored(shape, first.dtype), (stored, axis, holders)

    def read(self, name: str, index: Index = ()) -> Tensor:
        shape = self.tensors[name].shape
        if len(shape) != 2:
            stored, _, (file,) = self.parts[name]
            return file.read(stored, index)
        sides = (*index, slice(None), slice(None))[:2]
        rows, columns = (_span(side, size) for side, size in zip(sides, shape, strict=True))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            size = self.head_size
            heads = range(rows.start // size * size, -(-rows.stop // size) * size)
            halves = self._join(name, heads, columns).unflatten(0, (-1, size // 2, 2)).transpose(1, 2)
            part = halves.flatten(0, 2)[rows.start - heads.start : rows.stop - heads.start]
        else:
            part = self._join(name, rows, columns)
        return part[tuple(0 if isinstance(side, int) else slice(None) for side in sides)]

    def _join(self, name: str, *box: range) -> Tensor:
        stored, axis, files = self.parts[name]
        starts = accumulate((file.tensors[stored].shape[axis] for file in files), initial=0)
        parts = []
        for file, start in zip(files, starts, strict=False):
            low, high = max(box[axis].start - start, 0), box[axis].stop - start
            if low < min(high, size := file.tensors[stored].shape[axis]):
                index = [slice(side.start, side.stop) for side in box]
                index[axis] = slice(low, min(high, size))
                parts.append(file.read(stored, tuple(index)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _span(side: slice | int, size: int) -> range:
    return range(side, side + 1) if isinstance(side, int) else range(size)[side]
