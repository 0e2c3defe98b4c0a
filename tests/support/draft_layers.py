"""Tiny checkpoints with draft layers."""

import copy
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checks import final_states
from tests.support.families import tiny
from tests.support.tiny import randomize

_AFTER_THE_LAST = [f"model.layers.3.{key}" for key in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
_QWEN = [f"mtp.{key}" for key in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
_NEMOTRON = [f"mtp.layers.{key}" for key in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")]
# The keys of the parts around the layers, and for each layer's key the model's layer that is copied there.
STORED = {
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "deepseek_v32"], (_AFTER_THE_LAST, {"model.layers.3": 2})),
    "glm_moe_dsa": (_AFTER_THE_LAST, {"model.layers.3": 0}),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], (_QWEN, {"mtp.layers.0": 1})),
    "nemotron_h": (_NEMOTRON, {"mtp.layers.0": 1, "mtp.layers.1": 2}),
}


def with_draft_layers(case, folder):
    """Writes the checkpoint, and returns the guess that its draft layers make after some ids."""
    model = tiny(case).model
    part_keys, layers = STORED[case]
    shutil.copytree(tiny(case).folder, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for key, index in layers.items():
        for name, value in list(tensors.items()):
            if re.match(rf"(model|backbone).layers.{index}\.", name):
                tensors[re.sub(r"\w+\.layers\.\d", key, name)] = value.clone()

    norms = [module for name, module in model.base_model.named_children() if "norm" in name]
    embedding_norm, hidden_norm, final_norm = (copy.deepcopy(norms[-1]) for _ in range(3))
    projection = torch.nn.Linear(96, 48, bias=False)
    parts = [embedding_norm, hidden_norm, projection, final_norm]
    for seed, (key, part) in enumerate(zip(part_keys, parts, strict=True)):
        tensors[f"{key}.weight"] = randomize(part, seed).weight.data
    save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def guess(ids):
        embedded = model.get_input_embeddings()(torch.tensor(ids[1:]))
        hidden = final_states(model, ids[:-1])
        joined = projection(torch.cat([embedding_norm(embedded), hidden_norm(hidden)], 1))
        outputs = []

        def replace_input(layer, args):
            return (joined[None], *args[1:])

        def keep_output(layer, args, output):
            outputs.append(output[0] if isinstance(output, tuple) else output)

        first = model.base_model.layers[min(layers.values())]
        last = model.base_model.layers[max(layers.values())]
        with first.register_forward_pre_hook(replace_input), last.register_forward_hook(keep_output):
            final_states(model, ids[1:])
        return int(model.lm_head(final_norm(outputs[0][0, -1])).argmax())

    return guess
