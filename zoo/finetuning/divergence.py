"""When a training run counts as having diverged."""

import math
from collections.abc import Callable
from typing import NoReturn

from zoo.client.training.trainer import Diverged, Optimizer


class Health:
    """Ends a run that has diverged, before it saves. A skipped step now and then is no such sign."""

    def __init__(self, loss_of: Callable[[list[int]], float], saved_step: int | None) -> None:
        self.loss_of, self.saved_step = loss_of, saved_step
        self.has_diverged = False
        self.sound_batch: list[int] = []  # the last whose gradients were finite

    def step(self, optimizer: Optimizer, max_grad_norm: float) -> float:
        """`optimizer.step`. If that gives up, the run ends in `after_step`, once the step is in the log."""
        try:
            return optimizer.step(max_grad_norm=max_grad_norm)
        except Diverged:
            self.has_diverged = True
            return math.nan

    def after_step(self, step: int, batch: list[int], skipped: bool) -> None:
        if self.has_diverged:
            self._fail(step, "the gradients were not finite in too many steps in a row")
        if not skipped:
            self.sound_batch = batch

    def before_save(self, step: int, skipped: int) -> None:
        if 2 * skipped >= step:
            self._fail(step, f"the gradients were not finite in {skipped} of {step} steps")
        # Nothing has yet run on the weights that the last step left.
        if self.sound_batch and not math.isfinite(self.loss_of(self.sound_batch)):
            self._fail(step, "the loss is no longer finite")

    def _fail(self, step: int, cause: str) -> NoReturn:
        kept = (
            "No model was saved" if self.saved_step is None else f"The save of step {self.saved_step} stays"
        )
        raise RuntimeError(f"the run diverged by step {step}: {cause}. {kept}; try a lower --lr")
