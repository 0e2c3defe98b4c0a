"""When a training run counts as having diverged."""

import math
from collections.abc import Callable
from typing import NoReturn

from zoo.client.training.optimizer import Diverged, Optimizer
from zoo.finetuning.objectives import Share


class DivergenceGuard:
    """Ends a run that has diverged, before it saves. A skipped step now and then is no sign of that.

    `loss_of` measures the loss on a batch. `saved_step` gives the step of the last save, if any.
    """

    def __init__(self, loss_of: Callable[[Share], float], saved_step: Callable[[], int | None]) -> None:
        self._saved_step = saved_step
        self._loss_of = loss_of
        self._has_optimizer_given_up = False
        self._last_finite_batch: Share | None = None  # the last whose gradients were finite

    def step(self, optimizer: Optimizer, batch: Share, max_grad_norm: float) -> float:
        """Call `optimizer.step`, with the gradients of `batch`. Returns their norm.

        If the optimizer gives up, the run only ends in `check_step`, so that the step can be logged first.
        """
        try:
            grad_norm = optimizer.step(max_grad_norm=max_grad_norm)
        except Diverged:
            self._has_optimizer_given_up = True
            return math.nan
        if math.isfinite(grad_norm):
            self._last_finite_batch = batch
        return grad_norm

    def check_step(self, step: int) -> None:
        if self._has_optimizer_given_up:
            self._fail(step, "the gradients were not finite in too many steps in a row")

    def check_skipped_steps(self, step: int, skipped_steps: int) -> None:
        if 2 * skipped_steps >= step:
            self._fail(step, f"the gradients were not finite in {skipped_steps} of {step} steps")

    def check_weights(self, step: int) -> None:
        """Nothing has yet run on the weights that the last step left, so they may be broken."""
        if self._last_finite_batch and not math.isfinite(self._loss_of(self._last_finite_batch)):
            self._fail(step, "the loss is no longer finite")

    def _fail(self, step: int, cause: str) -> NoReturn:
        outcome = "No model was saved"
        if (saved_step := self._saved_step()) is not None:
            outcome = f"The save of step {saved_step} stays"
        raise RuntimeError(f"the run diverged by step {step}: {cause}. {outcome}; try a lower --lr")
