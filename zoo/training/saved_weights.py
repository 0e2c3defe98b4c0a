"""Checks that a model has the weights with which an optimizer's state was saved, before it resumes."""

from math import prod
from pathlib import Path

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.atomic_switch import current_folder
from loaders.formats import peft
from loaders.tensors.folders import open_entry_file, weights_file
from loaders.tensors.sources import Source
from loaders.tensors.views import Joined, Reshaped
from parallel.placement import as_index
from zoo.definition.blueprint import Blueprint
from zoo.training.shards import Shards


def require_saved_weights(shards: Shards, blueprint: Blueprint, folder: Path) -> None:
    """Compare this rank's trainable weights with those in `folder`. This does not communicate."""
    try:
        saved = _open_adapter(blueprint, folder) if blueprint.lora else _open_model(blueprint, folder)
    except CheckpointError as error:
        raise _mismatch_error(blueprint, folder, str(error)) from None
    for shard, weight in shards.local():
        if not shard.trained:
            continue
        saved_forms = [form for form in shard.forms if form.key in saved.tensors]
        if not saved_forms:
            raise _mismatch_error(blueprint, folder, f"they lack {shard.key}")
        form = saved_forms[0]
        saved_weight = form.orient(saved.read(form.key, as_index(form.box)))
        if not _are_equal_but_for_dtype(weight.cpu(), saved_weight):
            raise _mismatch_error(blueprint, folder, f"{form.key} differs")


def _open_model(blueprint: Blueprint, path: Path) -> Source:
    folder = current_folder(path)
    stored = open_entry_file(folder, weights_file(folder))
    # Any stored tensor may be unused, since the model may have been loaded without its tower or its head.
    return blueprint.inventory.match(stored, unused=[".*"])


def _open_adapter(blueprint: Blueprint, path: Path) -> Source:
    """The tensors of a saved PEFT adapter, under the keys and in the shapes that the model gives them."""
    assert blueprint.lora is not None
    folder = current_folder(path)
    if not folder.has(peft.WEIGHTS):
        raise CheckpointError("they are no adapter")
    stored = open_entry_file(folder, peft.WEIGHTS)
    locations: dict[str, tuple[Source, str]] = {}
    for key, bare_name in blueprint.lora.names.items():
        name = peft.PREFIX + bare_name
        if name not in stored.tensors:
            raise CheckpointError(f"they lack {key}")
        shape = blueprint.held_inventory.shapes[key]
        stored_shape = stored.tensors[name].shape
        if stored_shape == shape:
            locations[key] = (stored, name)
        elif stored_shape == (shape[0], prod(shape[1:])):  # PEFT joins the last axes of the experts' B matrix
            locations[key] = (Reshaped(stored, name, shape), name)
        else:
            raise CheckpointError(f"{key} has another shape")
    return Joined(locations)


def _are_equal_but_for_dtype(weight: Tensor, saved: Tensor) -> bool:
    """Either tensor may have been rounded to 16 bits, by a `save` with `dtype=`."""
    if _are_equal(weight.to(saved.dtype), saved):
        return True
    return any(_are_equal(weight, saved.to(dtype).float()) for dtype in (torch.bfloat16, torch.float16))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this takes NaN to equal NaN."""
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _mismatch_error(blueprint: Blueprint, folder: Path, difference: str) -> ValueError:
    name = repr(str(folder))
    how_to_load = f"lora={name}" if blueprint.lora else f"zoo.load({name}, trainable=True)"
    return ValueError(
        f"the optimizer state in {folder} belongs to other weights than this model's: {difference}. "
        f"Load those that were saved with it, by {how_to_load}, or leave out resume="
    )
