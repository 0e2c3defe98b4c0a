"""Whether a model has the weights that an optimizer's state was saved with. They lie beside the state."""

from math import prod
from pathlib import Path

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.atomic_switch import current_folder
from loaders.formats import peft
from loaders.tensors.sources import Joined, Reshaped, Source, open_start, weights_file
from parallel.placement import as_index
from zoo.definition.blueprint import Blueprint
from zoo.training.shards import Shards


def require_saved_weights(shards: Shards, blueprint: Blueprint, folder: Path) -> None:
    """Compares this rank's trainable weights with those in `folder`. Does not communicate."""
    try:
        saved = _saved_adapter(blueprint, folder) if blueprint.lora else _saved_model(blueprint, folder)
    except CheckpointError as error:
        raise _other_weights(blueprint, folder, str(error)) from None
    for shard, weight in shards.local():
        form = next((form for form in shard.forms if form.key in saved.tensors), None)
        if form is None:
            raise _other_weights(blueprint, folder, f"they lack {shard.key}")
        values = form.orient(saved.read(form.key, as_index(form.box)))
        if not _same_but_for_dtype(weight.cpu(), values):
            raise _other_weights(blueprint, folder, f"{form.key} differs")


def _saved_model(blueprint: Blueprint, path: Path) -> Source:
    folder = current_folder(path)
    stored = open_start(folder, weights_file(folder))
    return blueprint.inventory.match(stored, unused=[".*"])  # the model may have left out a tower or a head


def _saved_adapter(blueprint: Blueprint, path: Path) -> Source:
    assert blueprint.lora is not None
    folder = current_folder(path)
    if not folder.has(peft.WEIGHTS):
        raise CheckpointError("they are no adapter")
    stored = open_start(folder, peft.WEIGHTS)
    places: dict[str, tuple[Source, str]] = {}
    for key, bare_name in blueprint.lora.names.items():
        name = peft.PREFIX + bare_name
        if name not in stored.tensors:
            raise CheckpointError(f"they lack {key}")
        shape, found = blueprint.held_inventory.shapes[key], stored.tensors[name].shape
        if found == shape:
            places[key] = (stored, name)
        elif found == (shape[0], prod(shape[1:])):  # PEFT joins the last axes of the experts' B
            places[key] = (Reshaped(stored, name, shape), name)
        else:
            raise CheckpointError(f"{key} has another shape")
    return Joined(places)


def _same_but_for_dtype(weight: Tensor, saved: Tensor) -> bool:
    """Either may have been rounded to 16 bits by a `save` with `dtype=`."""
    if _equal(weight.to(saved.dtype), saved):
        return True
    return any(_equal(weight, saved.to(dtype).float()) for dtype in (torch.bfloat16, torch.float16))


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _other_weights(blueprint: Blueprint, folder: Path, difference: str) -> ValueError:
    name = repr(str(folder))
    how = f"lora={name}" if blueprint.lora else f"zoo.load({name}, trainable=True)"
    return ValueError(
        f"the optimizer state in {folder} belongs to other weights than this model's: {difference}. "
        f"Load those that were saved with it, by {how}, or leave out resume="
    )
