"""Training, as the caller sees it."""

import math
import os
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, optim

from loaders.errors import CheckpointError
from loaders.saving.export import optimizer_folder
from zoo.client.changes import Changing
from zoo.client.handle import Loaded
from zoo.core.checks import number, whole_number
from zoo.core.defaults import calls_with_usual_defaults
from zoo.data.packing import pack
from zoo.data.samples import SampleReader
from zoo.rank import training
from zoo.rank.trainable import TrainableRuntime
from zoo.training.balance import configured_weight, default_weight, experts_per_token
from zoo.training.local import LocalStep
from zoo.training.losses import Loss, LossFunction, LossTotals
from zoo.training.optimizer import ParameterGroup, Status
from zoo.training.state import SavedRun
from zoo.training.step import TrainingStep

_UNSUPPORTED = {
    optim.LBFGS: "it runs the model again within a step",
    optim.SparseAdam: "the gradients are dense",
}
_MOST_SKIPPED_IN_A_ROW = 3


class Diverged(ValueError, RuntimeError):
    """Step after step was skipped. The run has failed, but as after any `ValueError` the model works."""


@calls_with_usual_defaults
class Optimizer:
    """What `model.optimizer` returns. The state lives on the ranks."""

    def __init__(self, model: "Training", status: Status) -> None:
        self._model, self._status = model, status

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
        unclipped = max_grad_norm is None or max_grad_norm == math.inf
        limit = math.inf if unclipped else number("max_grad_norm", max_grad_norm, zero=False)

        def record(result: tuple[float, Status]) -> None:
            _, self._status = result

        with self._model._alone():
            self._require_current()
            norm, status = self._model._change(training.optimizer_step, limit, record=record)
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
        self._model._call(training.clear_gradients)

    def _state_writer(self) -> Callable[[TrainableRuntime, Path], None]:
        self._require_current()
        return training.write_optimizer

    def _require_current(self) -> None:
        if self._model._optimizer is None or self._model._optimizer() is not self:
            raise ValueError("this optimizer has been replaced by a later call of model.optimizer")


class _LastCall(threading.local):
    """What a thread's last `forward_backward` or `evaluate` measured."""

    def __init__(self) -> None:
        self.metrics: Mapping[str, float] = {}
        self.outputs: Sequence[Mapping[str, Tensor]] = ()
        self.expert_load: Mapping[str, Tensor] = {}


class Training(Changing):
    _optimizer: weakref.ref[Optimizer] | None = None  # a cycle would keep a dropped model's memory

    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        self._last_call = _LastCall()

    @property
    def metrics(self) -> Mapping[str, float]:
        """The sums from this thread's last `forward_backward` or `evaluate`."""
        return self._last_call.metrics

    @property
    def outputs(self) -> Sequence[Mapping[str, Tensor]]:
        """From the same call, the tensors among each sample's metrics."""
        return self._last_call.outputs

    @property
    def expert_load(self) -> Mapping[str, Tensor]:
        """From the same call, each layer's tokens by expert."""
        return self._last_call.expert_load

    def optimizer(
        self,
        kind: type[optim.Optimizer] = optim.AdamW,
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        frozen: str | Iterable[str] = (),
        schedule: Callable[[int], float] | None = None,
        scheduler: Callable[[optim.Optimizer], Any] | None = None,
        resume: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Optimizer:
        """An optimizer of the class `kind`, in place of any earlier one. See docs/training.md.

        `frozen` and the keys of `groups` are regular expressions, searched for in the checkpoint's names.
        """
        self._require_trainable("optimizer")
        if schedule is not None:
            if scheduler is not None:
                raise ValueError("give schedule or scheduler, not both")
            scheduler = partial(optim.lr_scheduler.LambdaLR, lr_lambda=schedule)
        patterns = [frozen] if isinstance(frozen, str) else frozen
        fixed = frozenset(key for pattern in patterns for key in self._matching(pattern))
        left = self._matching("") - fixed
        if not left:
            raise ValueError(f"frozen={frozen!r} leaves no weight to train")
        if not isinstance(groups, Mapping | None):
            raise ValueError(f"groups must map patterns to options, not {groups!r:.80}")
        weight_groups = []
        for pattern, changes in (groups or {}).items():
            own = dict(changes)
            own_kind = _optimizer_class(own.pop("optimizer", kind))
            keys = left & self._matching(pattern)
            weight_groups.append(
                ParameterGroup(sorted(keys), own_kind, options | own if own_kind is kind else own, scheduler)
            )
            left -= keys
        weight_groups.insert(0, ParameterGroup(sorted(left), _optimizer_class(kind), options, scheduler))
        saved = None if resume is None else _saved_run(resume)
        made: list[Optimizer] = []

        def record(status: Status) -> None:
            made.append(Optimizer(self, status))
            self._optimizer = weakref.ref(made[-1])

        self._change(training.start_optimizer, weight_groups, fixed, saved, record=record)
        return made[-1]

    def forward_backward(
        self,
        samples: Iterable[Any],
        *,
        loss: LossFunction | None = None,
        microbatch_tokens: int = 4096,
        temperature: float = 1.0,
        scale: float = 1.0,
        activation_checkpointing: bool = False,
        dropout: float = 0.0,
        seed: int = 0,
        router_loss: float | str | None = None,
        local: bool = False,
        adapter: bool | None = None,
        backward: bool = True,
    ) -> float:
        """Returns the samples' loss, and adds `scale` times its gradients to those that the model holds."""
        self._require_trainable("forward_backward" if backward else "evaluate")
        if loss is None:
            self._require_task("the default loss, unlike loss=fn,", "generate")
        elif not callable(loss):
            raise ValueError(f"loss must be a function of (out, sample), not {loss!r:.80}")
        if adapter not in (None, True, False) or (adapter is False and backward):
            raise ValueError(f"adapter={adapter!r:.80} cannot be trained; lora= names the one that can")
        chosen_experts = experts_per_token(self._loaded.blueprint)
        # Greedy outputs report their log-probs at temperature 1, so 0 reproduces them too.
        unscored = Loss(loss, 0, number("temperature", temperature) or 1.0, number("scale", scale))
        step = TrainingStep(
            (),
            unscored,
            backward,
            bool(activation_checkpointing),
            number("dropout", dropout, 1),
            whole_number("seed", seed, 0),
            self._router_weight(router_loss, loss, chosen_experts),
            chosen_experts,
            self._adapter_slot(adapter).slot,
        )
        budget = whole_number("microbatch_tokens", microbatch_tokens)
        return self._run_step(step, samples, budget, bool(local)).loss

    def evaluate(self, samples: Iterable[Any], **options: Any) -> float:
        """`forward_backward` with no backward pass."""
        return self.forward_backward(samples, backward=False, **options)

    def get_gradient(self, name: str) -> Tensor | None:
        """The whole gradient since the last step, shaped as `get_weight(name)`. None if there is none."""
        self._require_trainable("get_gradient")
        return self._as_stored(name, self._call(training.gradient, self._key(name)))

    def _router_weight(
        self, given: float | str | None, loss: LossFunction | None, chosen_experts: int
    ) -> float:
        if given is None:
            return default_weight(self._family) if chosen_experts and loss is None else 0.0
        if (given == "config" or number("router_loss", given)) and not chosen_experts:
            raise ValueError(f"router_loss={given!r} needs a model with experts")
        return configured_weight(self._family) if given == "config" else float(given)

    def _run_step(self, step: TrainingStep, samples: Iterable[Any], budget: int, local: bool) -> LossTotals:
        """Runs `step` on `samples`, and keeps what it measured for this thread."""
        layout, rank = self._loaded.blueprint.layout, self._loaded.ranks.local
        caller = rank.index if local and rank and layout.dp > 1 else None
        reader = SampleReader(self._reader, self._loaded.blueprint, labelled=step.loss.function is None)
        groups, failure = [], None
        try:
            groups = reader.read(samples, may_be_empty=caller is not None)
        except ValueError as error:
            if caller is None:
                raise
            failure = ValueError(f"on rank {caller}, {error}")  # the other replicas must hear of it
        packed = pack(
            [group.tokens for group in groups], budget, layout if caller is None else replace(layout, dp=1)
        )
        targets = sum(int((sample.targets >= 0).sum()) for group in groups for sample in group.samples)
        microbatches = [[groups[index] for index in batch] for batch in packed]
        step = replace(step, microbatches=microbatches, loss=replace(step.loss, targets=targets))
        replica = None if caller is None else layout.coordinates(caller).dp

        def record(totals: LossTotals) -> None:
            counted = {"targets": totals.targets} if step.loss.function is None else {}
            found = {
                index: own for (holder, index), own in totals.outputs.items() if replica in (None, holder)
            }
            outputs = [found.get(index, {}) for index in range(len(groups))] if totals.outputs else []
            self._last_call.metrics = counted | dict(totals.metrics)
            self._last_call.outputs = outputs
            self._last_call.expert_load = totals.expert_load

        work = step if caller is None else LocalStep(step, caller, failure)
        return self._change(training.forward_backward, work, record=record, recovers=True)

    def _matching(self, pattern: str) -> set[str]:
        """The usual keys of the weights that have a name with a match."""
        try:
            search = re.compile(pattern).search
        except (re.error, TypeError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        inventory, lora = self._loaded.blueprint.held_inventory, self._loaded.blueprint.lora
        saved = lora.names if lora else self._loaded.stored_names
        keys = {
            forms[0].key
            for forms in inventory.needs
            if not lora or forms[0].key in saved
            if any(search(form.key) or search(saved.get(form.key, form.key)) for form in forms)
        }
        if not keys:
            raise ValueError(f"{pattern!r} matches no weight. {inventory.nearest(pattern)}")
        return keys

    def _require_trainable(self, call: str) -> None:
        if not self._loaded.options.trainable:
            raise ValueError(f"{call} needs a model loaded with trainable=True")
        if self.task == "embed":
            raise ValueError(f"{call} needs a model with a head, but this one has task='embed'")


def _saved_run(name: str | os.PathLike[str]) -> SavedRun:
    folder = Path(name).expanduser().absolute()
    state = optimizer_folder(folder)
    if state is None:
        raise CheckpointError(f"{name} has no optimizer state; save(folder, optimizer=) writes one")
    return SavedRun(folder, state)


def _optimizer_class(kind: Any) -> type[optim.Optimizer]:
    if not isinstance(kind, type) or not issubclass(kind, optim.Optimizer):
        raise ValueError(f"the optimizer must be a class such as torch.optim.AdamW, not {kind!r:.80}")
    for unsupported, reason in _UNSUPPORTED.items():
        if issubclass(kind, unsupported):
            raise ValueError(f"{kind.__name__} is not supported: {reason}")
    return kind
