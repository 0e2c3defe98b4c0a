"""Runs a learning-rate scheduler ahead of its optimizer, so that it fails before any weight has changed."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, optim

# For each of a torch optimizer's `param_groups`, options such as "lr" by their names.
Options = list[dict[str, Any]]


class Schedule:
    """A torch scheduler, whose step is split into `prepare`, which may fail, and `apply`, which cannot."""

    def __init__(self, make_scheduler: Callable[[optim.Optimizer], Any], optimizer: optim.Optimizer) -> None:
        self._make_scheduler = make_scheduler
        self._optimizer = optimizer
        self._initial_options = self._read_options()
        self._prepared_changes: Options = []
        self._scheduler: Any = None
        self._scheduler_steps = 0

    def prepare(self, steps: int) -> None:
        """Work out the options that hold after `steps` updates, and leave the optimizer as it is."""
        if self._scheduler is not None and self._scheduler_steps == steps:
            return
        before = self._read_options()
        try:
            self._advance_to(steps)
            after = self._read_options()
            self._prepared_changes = [_changes(old, new) for old, new in zip(before, after, strict=True)]
        except Exception as error:
            self._scheduler = None  # the scheduler stopped half-way, so the next try replays a new one
            raise ValueError(
                f"the schedule failed for step {steps}: {type(error).__name__}: {error}"
            ) from error
        finally:
            self._write_options(before)

    def apply(self) -> None:
        """Give the optimizer the options that `prepare` worked out."""
        self._write_options(self._prepared_changes)

    def _advance_to(self, steps: int) -> None:
        if self._scheduler is None:
            self._write_options(self._initial_options)
            self._scheduler = self._make_scheduler(self._optimizer)
            self._scheduler_steps = 0
            if isinstance(self._scheduler, optim.lr_scheduler.ReduceLROnPlateau):
                raise ValueError("ReduceLROnPlateau is not supported, since a step has no metric to give it")
        with warnings.catch_warnings():  # torch warns when a scheduler steps before its optimizer
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self._scheduler_steps, steps):
                self._scheduler.step()
        self._scheduler_steps = steps
        for group in self._optimizer.param_groups:
            if not math.isfinite(group.get("lr") or 0):
                raise ValueError(f"it gives the rate {group['lr']}")

    def _read_options(self) -> Options:
        return [_copy_options(group) for group in self._optimizer.param_groups]

    def _write_options(self, options: Options) -> None:
        for group, group_options in zip(self._optimizer.param_groups, options, strict=True):
            group.update(_copy_options(group_options))


def _copy_options(group: dict[str, Any]) -> dict[str, Any]:
    """A group's options. Tensors are cloned, because a scheduler overwrites a rate that is a tensor."""
    options = {}
    for name, value in group.items():
        if name != "params":
            options[name] = value.clone() if isinstance(value, Tensor) else value
    return options


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in new.items() if name not in old or value is not old[name]}
