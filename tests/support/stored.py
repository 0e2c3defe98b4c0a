"""Checkpoints of given tensors, and what a save of one holds."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import Tiny, new_folder


def with_tensors(made, tensors):
    folder = new_folder()
    shutil.copy(made.folder / "config.json", folder)
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    return Tiny(folder, made.model)


def shard_by_layer(name):
    """A shard for each layer, one for what comes before the layers, one for the head and one for the rest."""
    if "vision" in name or "visual" in name or "multi_modal" in name:
        return "tower"
    if name.startswith("mtp."):
        return "mtp"
    if layer := re.search(r"\.(\d+)\.", name):
        return layer[1]
    if "lm_head" in name or "score" in name:
        return "head"
    return "embedding" if re.search("embed|wte|wpe", name) else "norm"


def stored_tensors(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def sharded(folder, tensors=None, shard_of=shard_by_layer):
    """A copy of a checkpoint with `tensors`, or else its own, in files named by `shard_of` each name."""
    tensors = stored_tensors(folder) if tensors is None else tensors
    copy = new_folder()
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True)
    weight_map = {name: f"{shard_of(name)}.safetensors" for name in sorted(tensors)}
    for file in set(weight_map.values()):
        shard = {name: value.clone() for name, value in tensors.items() if weight_map[name] == file}
        save_file(shard, copy / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    return copy


def with_only(folder, *shards):
    """A copy of a sharded checkpoint that has only these of its shards."""
    copy = new_folder()
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    for file in copy.glob("*.safetensors"):
        if file.stem not in shards:
            file.unlink()
    return copy


def assert_saves(model, tensors, folder):
    model.save(folder)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(tensors), rtol=0, atol=0)
