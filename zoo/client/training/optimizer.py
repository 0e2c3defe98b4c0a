"""The caller's handle on an optimizer, whose state lives on the ranks."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import optim

from zoo.checkpoint.saving.stored_weights import StoredWeights
from zoo.client.changes import apply_change
from zoo.client.client import Client
from zoo.client.weights.names import trained_keys_matching
from zoo.core.checks import number
from zoo.core.defaults import calls_with_usual_defaults
from zoo.core.load_options import Name
from zoo.definition.blueprint import Blueprint
from zoo.rank import training
from zoo.training.optimizer import ParameterGroup, Status

_UNSUPPORTED = {
    optim.LBFGS: "it runs the model again within a step",
    optim.SparseAdam: "the gradients are dense",
}
_MOST_SKIPPED_IN_A_ROW = 3


class Diverged(ValueError, RuntimeError):
    """Step after step was skipped. The run has failed, but as after any `ValueError` the model works."""


@calls_with_usual_defaults
class Optimizer:
    """What `model.optimizer` returns."""

    def __init__(self, client: Client, optimizers: "Optimizers", status: Status) -> None:
        self._client = client
        self._optimizers = optimizers
        self._status = status

    @property
    def steps(self) -> int:
        """The updates made so far."""
        return self._status.steps

    @property
    def skipped(self) -> int:
        """The steps that changed nothing because their gradients were not finite."""
        return self._status.skipped

    @property
    def lr(self) -> float:
        """The learning rate of the next step, for the weights outside any group."""
        return self._status.lr

    def step(self, *, max_grad_norm: float | None = None) -> float:
        """Update the weights and clear the gradients. Returns their global norm before clipping."""
        limit = math.inf
        if max_grad_norm is not None and max_grad_norm != math.inf:
            limit = number("max_grad_norm", max_grad_norm, zero=False)

        def record(result: tuple[float, Status]) -> None:
            _, self._status = result

        with self._client.uninterrupted():
            self._optimizers.require_current(self)
            norm, status = apply_change(self._client, training.optimizer_step, limit, record=record)
        if math.isfinite(norm):
            return norm
        if status.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise Diverged(
                f"the gradients were not finite {status.skipped_in_a_row} times in a row, so those steps "
                "were skipped; lower the learning rate, or look for a value in the loss that is not finite"
            )
        message = f"the gradients are not finite (their norm is {norm}), so the step was skipped"
        warnings.warn(f"{message}; {status.skipped} so far", RuntimeWarning, stacklevel=3)
        return norm

    def zero_grad(self) -> None:
        """Drop the gradients without a step."""
        self._client.call(training.clear_gradients)


class Optimizers:
    """Makes a model's optimizers. The ranks hold the state of only one, so each replaces the one before."""

    def __init__(self, client: Client, blueprint: Blueprint, stored: StoredWeights) -> None:
        self._client = client
        self._blueprint = blueprint
        self._stored = stored
        # Weak, since each optimizer refers to this object, and a cycle would keep a dropped model's memory.
        self._current: weakref.ref[Optimizer] | None = None

    def new(
        self,
        kind: type[optim.Optimizer],
        options: dict[str, Any],
        *,
        groups: Mapping[str, Mapping[str, Any]] | None,
        frozen: str | Iterable[str],
        schedule: Callable[[int], float] | None,
        scheduler: Callable[[optim.Optimizer], Any] | None,
        resume: Name | None,
    ) -> Optimizer:
        """See `Model.optimizer`."""
        if schedule is not None:
            if scheduler is not None:
                raise ValueError("give schedule or scheduler, not both")
            scheduler = partial(optim.lr_scheduler.LambdaLR, lr_lambda=schedule)
        frozen_keys = self._frozen_keys(frozen)
        ungrouped_keys = self._keys_matching("") - frozen_keys
        if not ungrouped_keys:
            raise ValueError(f"frozen={frozen!r} leaves no weight to train")
        if not isinstance(groups, Mapping | None):
            raise ValueError(f"groups must map patterns to options, not {groups!r:.80}")

        named_groups = []
        for pattern, overrides in (groups or {}).items():
            group_options = dict(overrides)
            group_kind = _checked_class(group_options.pop("optimizer", kind))
            if group_kind is kind:  # another class would not understand this one's options
                group_options = options | group_options
            keys = ungrouped_keys & self._keys_matching(pattern)
            named_groups.append(ParameterGroup(sorted(keys), group_kind, group_options, scheduler))
            ungrouped_keys -= keys
        default_group = ParameterGroup(sorted(ungrouped_keys), _checked_class(kind), options, scheduler)
        saved = None if resume is None else Path(os.path.expanduser(resume)).absolute()
        return self._start([default_group, *named_groups], frozen_keys, saved)

    def require_current(self, optimizer: Optimizer) -> None:
        if self._current is None or self._current() is not optimizer:
            raise ValueError("this optimizer has been replaced by a later call of model.optimizer")

    def require_savable(self, optimizer: Any) -> None:
        if not isinstance(optimizer, Optimizer) or optimizer._optimizers is not self:
            what = "another model's" if isinstance(optimizer, Optimizer) else f"a {type(optimizer).__name__}"
            raise ValueError(f"optimizer must come from this model's optimizer(), but it is {what}")
        self.require_current(optimizer)

    def _start(self, groups: list[ParameterGroup], frozen: frozenset[str], saved: Path | None) -> Optimizer:
        optimizer = None

        def record(status: Status) -> None:
            nonlocal optimizer
            optimizer = Optimizer(self._client, self, status)
            self._current = weakref.ref(optimizer)

        apply_change(self._client, training.start_optimizer, groups, frozen, saved, record=record)
        assert optimizer is not None
        return optimizer

    def _frozen_keys(self, frozen: str | Iterable[str]) -> frozenset[str]:
        patterns = [frozen] if isinstance(frozen, str) else frozen
        keys: set[str] = set()
        for pattern in patterns:
            keys |= self._keys_matching(pattern)
        return frozenset(keys)

    def _keys_matching(self, pattern: str) -> set[str]:
        return trained_keys_matching(self._blueprint, self._stored.names, pattern)


def _checked_class(kind: Any) -> type[optim.Optimizer]:
    if not isinstance(kind, type) or not issubclass(kind, optim.Optimizer):
        raise ValueError(f"the optimizer must be a class such as torch.optim.AdamW, not {kind!r:.80}")
    for unsupported, reason in _UNSUPPORTED.items():
        if issubclass(kind, unsupported):
            raise ValueError(f"{kind.__name__} is not supported: {reason}")
    return kind
