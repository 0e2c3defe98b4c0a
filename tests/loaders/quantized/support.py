"""Tiny quantised checkpoints, made once for each recipe."""

import json
from functools import cache, partial

from safetensors.torch import load_file, save_file

from parallel.layers import Product
from tests.support import rewritten
from tests.support.networks import network_of
from tests.support.quantized import (
    RECIPES,
    quantized,
)
from tests.support.tiny import new_folder, random_model, saved

SIZES = {"num_key_value_heads": 3, "intermediate_size": 104, "num_hidden_layers": 2}
FAMILIES = {
    "llama": partial(random_model, "llama", **SIZES),
    "biased": partial(random_model, "llama", **SIZES, attention_bias=True, mlp_bias=True),
    "phi3": partial(random_model, "phi3", **SIZES),
    "gpt2": partial(random_model, "gpt2", num_hidden_layers=2),
    "mixtral": partial(random_model, "mixtral", **SIZES, num_local_experts=3),
}
LAYER = "model.layers.0.self_attn.q_proj"


@cache
def plain(family):
    tiny = saved(FAMILIES[family]())
    if family == "mixtral":  # a tensor for each expert, as the quantising tools see them
        save_file(rewritten.as_mixtral(tiny.model.state_dict()), tiny.folder / "model.safetensors")
    return tiny


@cache
def checkpoint(recipe, family="llama"):
    return quantized(plain(family), RECIPES[recipe], transposed=family == "gpt2")


def edited(recipe, config=(), **tensors):
    """A copy with other settings, and other parts of `LAYER`. None removes a part."""
    source, folder = checkpoint(recipe).folder, new_folder()
    fields = json.loads((source / "config.json").read_text())
    fields["quantization_config"] |= dict(config)
    (folder / "config.json").write_text(json.dumps(fields))
    stored = load_file(source / "model.safetensors") | {f"{LAYER}.{part}": t for part, t in tensors.items()}
    save_file({name: t for name, t in stored.items() if t is not None}, folder / "model.safetensors")
    return folder


def matrices(model):
    return [module.packed for module in network_of(model).modules() if isinstance(module, Product)]


def held_bytes(model):
    return sum(m.nbytes for m in matrices(model)) + sum(p.nbytes for p in network_of(model).parameters())
