"""Dynamic loss scaling for float16, in which small gradients would otherwise round to zero."""

import math
from collections.abc import Callable, Sequence
from operator import and_

import torch
from torch import Tensor

from zoo.training.fsdp import own_rows
from zoo.training.losses import LossTotals
from zoo.training.trainer import MAX_LOSS_SCALE, MIN_LOSS_SCALE, Trainer

_BACKOFF_FACTOR = 1 / 16  # each try costs a whole pass, so the scale falls fast after an overflow
_GROWTH_INTERVAL = 256  # the backward passes between two doublings of the scale


def with_loss_scaling(trainer: Trainer, backward: Callable[[float], LossTotals], scale: float) -> LossTotals:
    """Give the weights the gradients of `backward(scale)`. They must have no gradients yet.

    The pass runs with a large loss scale in place of `scale`, and the difference is divided out in float32.
    If the gradients overflow, the pass runs again with a smaller loss scale, so that no step is lost.
    """
    weights = trainer.shards.weights
    loss_scale = trainer.loss_scale
    if trainer.passes % _GROWTH_INTERVAL == 0:
        loss_scale = min(2 * loss_scale, MAX_LOSS_SCALE)
    while True:
        totals = backward(loss_scale)
        gradients = [own_rows(weight.grad) for weight in weights if weight.grad is not None]
        if trainer.mesh.world.all_reduce_objects(_are_finite(gradients), and_):
            trainer.loss_scale = loss_scale
            break
        if loss_scale == MIN_LOSS_SCALE or not math.isfinite(totals.loss):
            break  # the loss scale is not to blame, and the optimizer will skip the step
        loss_scale = max(loss_scale * _BACKOFF_FACTOR, MIN_LOSS_SCALE)
        for weight in weights:
            weight.grad = None
    for gradient in gradients:
        gradient.mul_(scale / loss_scale)
    return totals


def _are_finite(gradients: Sequence[Tensor]) -> bool:
    if not gradients:
        return True
    sums = torch.stack([gradient.sum() for gradient in gradients])
    return bool(sums.isfinite().all())
