"""The calls that train a model: gradients, and the optimizer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from parallel.communicator import Refusal
from zoo.rank.edits import refuse_alterations_under_cp
from zoo.rank.trainable import TrainableRuntime
from zoo.training import optimizer_state
from zoo.training.local_step import LocalStep
from zoo.training.losses import LossTotals
from zoo.training.optimizer import ParameterGroup, Status
from zoo.training.step import TrainingStep, run_step
from zoo.training.totals import outputs_of_replica, outputs_on_first_rank


def forward_backward(runtime: TrainableRuntime, step: TrainingStep | LocalStep) -> LossTotals:
    """The totals have all replicas' outputs on rank 0, unless those go to each replica's own programs."""
    mesh = runtime.mesh
    refuse_alterations_under_cp(runtime.watch, mesh)
    joined = step.joined(mesh) if isinstance(step, LocalStep) else step
    if joined.loss.function is None and not joined.loss.targets:
        cause = "there are no targets, so there is no mean loss: every label after a sample's first is masked"
        raise Refusal(ValueError(f"{cause}. Leave such a batch out, or give it together with other samples"))
    if "activations" in runtime.options.offload:
        joined = replace(joined, checkpointing=True, offloads=True)
    totals = run_step(runtime.trainer, replace(joined, is_altered=_is_altered(runtime)))
    outputs = {}
    if joined.loss.function is not None:
        if isinstance(step, LocalStep) and step.is_local:
            step.outputs.update(outputs_of_replica(totals.outputs, mesh))
        else:
            outputs = outputs_on_first_rank(totals.outputs, mesh)
    return replace(totals, targets=joined.loss.targets, outputs=outputs)


def _is_altered(runtime: TrainableRuntime) -> bool:
    """Whether the module of any rank of this replica is not as it was loaded."""
    if runtime.watch is None:
        return False
    return any(runtime.mesh.replica.all_gather_objects(runtime.watch.find_alteration() is not None))


def gradient(runtime: TrainableRuntime, key: str) -> Tensor | None:
    return runtime.trainer.gradient(key)


def clear_gradients(runtime: TrainableRuntime) -> None:
    runtime.trainer.clear_gradients()


def start_optimizer(
    runtime: TrainableRuntime,
    weight_groups: Sequence[ParameterGroup],
    frozen: frozenset[str],
    saved: Path | None,
) -> Status:
    return optimizer_state.start_optimizer(runtime.trainer, runtime.blueprint, weight_groups, frozen, saved)


def optimizer_step(runtime: TrainableRuntime, max_norm: float) -> tuple[float, Status]:
    """Returns the gradients' norm and the optimizer's status. A norm that is not finite changes no weight."""
    trainer = runtime.trainer
    optimizer = trainer.optimizer
    assert optimizer is not None
    optimizer.require_sound()
    trainer.require_sound_gradients()
    if not trainer.has_gradients:
        return 0.0, optimizer.status
    optimizer.prepare_step()
    # The step sums and clips the gradients in place, so they are spoiled if it does not reach its end.
    trainer.spoiled_by = "a step that failed"
    with runtime.stage.timeline.work("optimizer"):
        norm = optimizer.step(max_norm, trainer.idle_keys())
    if math.isfinite(norm):
        runtime.weights_changed()
    trainer.clear_gradients()
    return norm, optimizer.status
