"""Checks that a user's family gives all tp ranks the same gradient for a weight that they all hold whole.

Unless such a weight is marked as partial, the optimizer takes one rank's gradient to stand for all copies.
That would be silently wrong if each rank applied the weight to its own heads or columns only.
"""

import math
from operator import or_

import torch
from torch import nn

from parallel.communicator import Refusal
from parallel.mesh import Layout
from parallel.placement import Region, placed_weights
from zoo.training.fsdp import own_rows
from zoo.training.trainer import Trainer

_RELATIVE_TOLERANCE = 1e-2  # a GPU may add up one gradient in another order on each rank


def require_equal_gradients(trainer: Trainer) -> None:
    """Refuse the step if copies of a weight have different gradients. Every rank must call this."""
    mesh = trainer.mesh
    # The tests check zoo's own families, which spares those a wait for the GPU at every step.
    is_built_in = type(trainer.family).__module__.startswith("zoo.models.")
    if mesh.tp.size == 1 or is_built_in:
        return

    local_norms = _gradient_norms(trainer.network, mesh.layout)
    local_unequal_keys = set()
    for rank_norms in mesh.tp.all_gather_objects(local_norms):
        for regions, norm in rank_norms.items():
            if regions not in local_norms or not math.isfinite(norm):
                continue
            if not math.isclose(norm, local_norms[regions], rel_tol=_RELATIVE_TOLERANCE):
                local_unequal_keys.add(regions[0].key)

    unequal_keys = mesh.world.all_reduce_objects(local_unequal_keys, or_)
    if unequal_keys:
        raise Refusal(
            ValueError(
                f"every tp rank holds all of {min(unequal_keys)}, but uses it on its own heads or columns, "
                "and so has only a part of its gradient; give a norm per_head=True, call "
                "parallel.placement.set_partial(block, True), or use tp=1"
            )
        )


def _gradient_norms(network: nn.Module, layout: Layout) -> dict[tuple[Region, ...], float]:
    """The gradient's norm for each local weight that is not partial, by the regions that make the weight."""
    norms = {}
    for module, name, placement in placed_weights(network):
        gradient = module.get_parameter(name).grad
        # If tp ranks hold the same whole experts, FSDP2 has summed their gradients, and left each other rows.
        has_whole_experts = placement.of_experts and layout.ep > 1
        if gradient is not None and not (placement.partial or has_whole_experts):
            regions = tuple(piece.forms[0] for piece in placement.pieces)
            norms[regions] = torch.linalg.vector_norm(own_rows(gradient)).item()
    return norms
