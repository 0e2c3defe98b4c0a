"""How a call's gradients join those that await a step: all of them, or none."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from zoo.training.losses import LossTotals
from zoo.training.replicas import own_rows
from zoo.training.trainer import LOSS_SCALES, Trainer

_SCALE_AFTER_OVERFLOW = 1 / 16  # each try costs a whole pass, so the scale falls fast
_PASSES_BETWEEN_DOUBLINGS = 256


@contextmanager
def accumulating(trainer: Trainer, apart: bool) -> Iterator[None]:
    """Around a call's backward passes. If the block raises, the gradients are as before, or else spoiled.

    Only gradients that were kept `apart` can be put back. That takes room for two sets, unless one is empty.
    """
    trainer.require_sound_gradients()
    weights = trainer.shards.weights
    apart = apart or not trainer.has_gradients
    earlier = [weight.grad for weight in weights]
    trainer.spoiled_by = "a call of forward_backward that was cut short"
    if apart:
        _set_gradients(weights, [None] * len(weights))
    try:
        yield
    except BaseException:
        if apart:
            _set_gradients(weights, earlier)
            trainer.spoiled_by = None
        raise
    if apart:
        for weight, gradient in zip(weights, earlier, strict=True):
            if gradient is not None:
                weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)
    trainer.has_gradients = True
    trainer.passes += 1
    trainer.spoiled_by = None


def with_loss_scaling(trainer: Trainer, backward: Callable[[float], LossTotals], scale: float) -> LossTotals:
    """`backward(scale)` for float16, in which small gradients would vanish. The weights must have none yet.

    The pass runs with a large factor instead, which is divided out in float32. If that overflows, the pass
    runs again with a smaller one, so that no step is lost.
    """
    weights, loss_scale = trainer.shards.weights, trainer.loss_scale
    least, most = LOSS_SCALES
    if trainer.passes % _PASSES_BETWEEN_DOUBLINGS == 0:
        loss_scale = min(2 * loss_scale, most)
    while True:
        totals = backward(loss_scale)
        gradients = [own_rows(weight.grad) for weight in weights if weight.grad is not None]
        if all(trainer.mesh.world.all_gather_objects(_are_finite(gradients))):
            trainer.loss_scale = loss_scale
            break
        if loss_scale == least or not math.isfinite(totals.loss):
            break  # the scale is not to blame, and the step will be skipped
        loss_scale = max(loss_scale * _SCALE_AFTER_OVERFLOW, least)
        _set_gradients(weights, [None] * len(weights))
    for gradient in gradients:
        gradient.mul_(scale / loss_scale)
    return totals


def _are_finite(gradients: Sequence[Tensor]) -> bool:
    return not gradients or bool(torch.stack([gradient.sum() for gradient in gradients]).isfinite().all())


def _set_gradients(weights: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
