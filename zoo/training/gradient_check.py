"""Checks that a definition uses each weight that all tp ranks hold whole on values that they all share."""

import math

import torch

from parallel.communicator import Refusal
from parallel.placement import placed_weights
from zoo.training.replicas import own_rows
from zoo.training.trainer import Trainer

_ROUNDING = 1e-2  # a GPU may add up one gradient in another order on each rank


def require_equal_gradients(trainer: Trainer) -> None:
    """One rank's gradient stands for those of all such copies, so they must agree. All ranks ask at once."""
    mesh = trainer.mesh
    # The tests hold zoo's own families to this, which spares them a wait for the GPU at every step.
    if mesh.tp.size == 1 or type(trainer.family).__module__.startswith("zoo.models."):
        return
    norms = {}
    for module, name, placement in placed_weights(trainer.network):
        gradient = module.get_parameter(name).grad
        if gradient is not None and not placement.partial:
            regions = tuple(piece.forms[0] for piece in placement.pieces)
            norms[regions] = torch.linalg.vector_norm(own_rows(gradient)).item()
    unequal = [
        regions[0].key
        for theirs in mesh.tp.all_gather_objects(norms)
        for regions, norm in theirs.items()
        if math.isfinite(norm) and not math.isclose(norm, norms.get(regions, norm), rel_tol=_ROUNDING)
    ]
    keys = [key for own in mesh.world.all_gather_objects(unequal) for key in own]
    if keys:
        problem = f"every tp rank holds all of {min(keys)}, but uses it on its own heads or columns"
        advice = "give a norm per_head=True, call parallel.placement.set_partial(block, True), or use tp=1"
        raise Refusal(ValueError(f"{problem}, and so has only a part of its gradient; {advice}"))
