"""Gradient accumulation: a call adds all of its gradients to those that await a step, or none of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from zoo.training.trainer import Trainer


@contextmanager
def accumulating_gradients(trainer: Trainer, *, set_aside: bool) -> Iterator[None]:
    """Wrap the backward passes of one call.

    With `set_aside`, the block starts with no gradients. The earlier ones are added when it ends, or are put
    back if it raises. That takes memory for two sets of gradients. Without `set_aside`, a block that raises
    leaves the trainer's gradients marked as spoiled.
    """
    trainer.require_sound_gradients()
    weights = trainer.shards.weights
    if not trainer.has_gradients:
        set_aside = True  # an empty set of gradients takes no memory
    earlier_gradients = [weight.grad for weight in weights]
    trainer.spoiled_by = "a call of forward_backward that was cut short"
    if set_aside:
        for weight in weights:
            weight.grad = None
    try:
        yield
    except BaseException:
        if set_aside:
            for weight, gradient in zip(weights, earlier_gradients, strict=True):
                weight.grad = gradient
            trainer.spoiled_by = None
        raise
    if set_aside:
        _add_gradients(weights, earlier_gradients)
    trainer.has_gradients = True
    trainer.passes += 1
    trainer.spoiled_by = None


def _add_gradients(weights: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is None:
            continue
        if weight.grad is not None:
            gradient.add_(weight.grad)
        weight.grad = gradient
