"""A tiny Llama in Meta's format."""

import json
from functools import cache

import torch

from tests.support.rewritten import HEAD_SIZE, renamed
from tests.support.tiny import Tiny, random_model

NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.layers": "layers",
    "model.norm": "norm",
    "lm_head": "output",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "block_sparse_moe": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"{x}_proj": f"w{x}" for x in "qkvo"},
    **{"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
}
SIZES = {"dim": 48, "n_layers": 3, "n_heads": 6, "n_kv_heads": 3}
META = SIZES | {"multiple_of": 12, "ffn_dim_multiplier": 0.5, "vocab_size": -1, "norm_eps": 1e-4}


@cache
def llama():
    sizes = {"num_key_value_heads": 3, "intermediate_size": 72, "vocab_size": 300}
    return Tiny(None, random_model("llama", **sizes, rms_norm_eps=1e-4))


def as_original(tensors):
    pairs = [j + half * HEAD_SIZE // 2 for j in range(HEAD_SIZE // 2) for half in (0, 1)]
    tensors = renamed(tensors, NAMES)
    for name, value in tensors.items():
        if name.endswith(("wq.weight", "wk.weight")):
            tensors[name] = torch.cat([head[pairs] for head in value.split(HEAD_SIZE)])
    return {name: value.clone() for name, value in tensors.items()}


def write_params(folder, params):
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def write_meta(folder, files=1, table_axis=0):
    def part(name, value, rank):
        axis = table_axis if name.startswith("tok") else int(name.endswith(("wo.weight", "w2.weight")))
        return (value.chunk(files, axis)[rank] if value.dim() == 2 else value).clone()

    tensors = as_original(llama().model.state_dict()) | {"rope.freqs": torch.ones(4)}
    for rank in range(files):
        parts = {name: part(name, value, rank) for name, value in tensors.items()}
        torch.save(parts, folder / f"consolidated.{rank:02}.pth")
    return write_params(folder, META)
