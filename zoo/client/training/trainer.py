"""Turns a `forward_backward` call into a step of packed micro-batches, and keeps what the step measured."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from parallel.mesh import Layout
from zoo.client.adapters import Adapters
from zoo.client.changes import apply_change
from zoo.client.client import Client
from zoo.client.prompt_formats import PromptFormats
from zoo.client.tasks import require_task
from zoo.core.checks import number, whole_number
from zoo.data.labels.labeller import label_records
from zoo.data.packing import pack
from zoo.data.samples import SampleReader
from zoo.definition.blueprint import Blueprint
from zoo.rank import training
from zoo.training.local_step import LocalStep
from zoo.training.losses import Loss, LossFunction, LossTotals
from zoo.training.router_loss import configured_weight, default_weight, experts_per_token
from zoo.training.samples import Group
from zoo.training.step import TrainingStep


class Measurements(threading.local):
    """What a thread's last `forward_backward` or `evaluate` measured."""

    def __init__(self) -> None:
        self.metrics: Mapping[str, float] = {}
        self.outputs: Sequence[Mapping[str, Tensor]] = ()
        self.expert_load: Mapping[str, Tensor] = {}


class Trainer:
    def __init__(
        self,
        client: Client,
        adapters: Adapters,
        formats: PromptFormats,
        blueprint: Blueprint,
        is_trainable: bool,
    ) -> None:
        self.last_call = Measurements()
        self._client = client
        self._adapters = adapters
        self._formats = formats
        self._blueprint = blueprint
        self._is_trainable = is_trainable

    def require_trainable(self, call: str) -> None:
        if not self._is_trainable:
            raise ValueError(f"{call} needs a model loaded with trainable=True")
        if self._blueprint.task.name == "embed":
            raise ValueError(f"{call} needs a model with a head, but this one has task='embed'")

    def samples(
        self, records: Any, names: Sequence[str] | None, grouped: bool, ignore: Iterable[str]
    ) -> list[Any]:
        """See `Model.samples`."""
        require_task(self._blueprint, "generate", for_call="samples")
        generation = self._formats.generation
        labelled = label_records(
            records,
            names=names,
            ignore=ignore,
            prompt_reader=self._formats.default.reader,
            blueprint=self._blueprint,
            eos_token_id=generation.get("eos_token_id"),
            progress=self._client.progress,
        )
        if labelled.eos_token_id is not None and self._is_trainable:
            generation["eos_token_id"] = labelled.eos_token_id
        return labelled.groups if grouped else labelled.samples

    def forward_backward(
        self,
        samples: Iterable[Any],
        *,
        loss: LossFunction | None,
        microbatch_tokens: int,
        temperature: float,
        scale: float,
        activation_checkpointing: bool,
        dropout: float,
        seed: int,
        router_loss: float | str | None,
        local: bool,
        adapter: bool | None,
        backward: bool,
    ) -> float:
        """See `Model.forward_backward`."""
        self.require_trainable("forward_backward" if backward else "evaluate")
        if loss is None:
            require_task(self._blueprint, "generate", for_call="the default loss, unlike loss=fn,")
        elif not callable(loss):
            raise ValueError(f"loss must be a function of (out, sample), not {loss!r:.80}")
        if adapter not in (None, True, False) or (adapter is False and backward):
            raise ValueError(f"adapter={adapter!r:.80} cannot be trained; lora= names the one that can")
        # Greedy outputs report their log-probs at temperature 1, so 0 reproduces them too.
        temperature = number("temperature", temperature) or 1.0
        chosen_experts = experts_per_token(self._blueprint)
        empty_step = TrainingStep(
            microbatches=(),
            loss=Loss(function=loss, targets=0, temperature=temperature, scale=number("scale", scale)),
            backward=backward,
            checkpointing=bool(activation_checkpointing),
            dropout=number("dropout", dropout, 1),
            seed=whole_number("seed", seed, 0),
            router_loss=self._router_weight(router_loss, loss, has_experts=bool(chosen_experts)),
            chosen_experts=chosen_experts,
            adapter=self._adapters.resolve(adapter).slot,
        )
        token_budget = whole_number("microbatch_tokens", microbatch_tokens)
        rank = self._client.ranks.local
        if local and rank and self._blueprint.layout.dp > 1:
            return self._run_local_step(empty_step, samples, token_budget, rank.index).loss
        groups = self._sample_reader(empty_step).read(samples, may_be_empty=False)
        step = _with_samples(empty_step, groups, token_budget, self._blueprint.layout)
        return self._run(step, counts_targets=loss is None, group_count=len(groups)).loss

    def _run_local_step(
        self, empty_step: TrainingStep, samples: Iterable[Any], token_budget: int, rank: int
    ) -> LossTotals:
        """A step for which each replica brings its own samples. `rank` is that of this process."""
        layout = self._blueprint.layout
        groups = []
        failure = None
        try:
            groups = self._sample_reader(empty_step).read(samples, may_be_empty=True)
        except ValueError as error:
            failure = ValueError(
                f"on rank {rank}, {error}"
            )  # the other replicas must hear of it, or they hang
        step = _with_samples(empty_step, groups, token_budget, replace(layout, dp=1))
        return self._run(
            LocalStep(step, rank, failure),
            counts_targets=step.loss.function is None,
            group_count=len(groups),
            replica=layout.coordinates(rank).dp,
        )

    def _run(
        self,
        step: TrainingStep | LocalStep,
        counts_targets: bool,
        group_count: int,
        replica: int | None = None,
    ) -> LossTotals:
        """Run the step, and keep its measurements for this thread: all replicas' outputs, or one's."""

        def record(totals: LossTotals) -> None:
            metrics: dict[str, float] = {"targets": totals.targets} if counts_targets else {}
            self.last_call.metrics = metrics | dict(totals.metrics)
            self.last_call.outputs = _outputs_by_group(totals, group_count, replica)
            self.last_call.expert_load = totals.expert_load

        return apply_change(self._client, training.forward_backward, step, record=record, recovers=True)

    def _sample_reader(self, step: TrainingStep) -> SampleReader:
        return SampleReader(
            self._formats.default.reader, self._blueprint, labelled=step.loss.function is None
        )

    def _router_weight(
        self, router_loss: float | str | None, loss: LossFunction | None, has_experts: bool
    ) -> float:
        family = self._blueprint.family
        if router_loss is None:
            return default_weight(family) if has_experts and loss is None else 0.0
        is_wanted = router_loss == "config" or number("router_loss", router_loss) > 0
        if is_wanted and not has_experts:
            raise ValueError(f"router_loss={router_loss!r} needs a model with experts")
        return configured_weight(family) if router_loss == "config" else float(router_loss)


def _with_samples(
    step: TrainingStep, groups: Sequence[Group], token_budget: int, layout: Layout
) -> TrainingStep:
    microbatches = []
    for indices in pack([group.tokens for group in groups], token_budget, layout):
        microbatches.append([groups[index] for index in indices])
    target_count = 0
    for group in groups:
        target_count += sum(int((sample.targets >= 0).sum()) for sample in group.samples)
    return replace(step, microbatches=microbatches, loss=replace(step.loss, targets=target_count))


def _outputs_by_group(
    totals: LossTotals, group_count: int, replica: int | None
) -> list[Mapping[str, Tensor]]:
    if not totals.outputs:
        return []
    outputs: list[Mapping[str, Tensor]] = [{} for _ in range(group_count)]
    for (output_replica, index), tensors in totals.outputs.items():
        if replica is None or output_replica == replica:
            outputs[index] = tensors
    return outputs
