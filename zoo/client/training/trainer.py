"""Turns a `forward_backward` call into a step of packed micro-batches, and keeps what the step measured."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from parallel.launch import ByRank
from zoo.client.adapters import Adapters
from zoo.client.changes import apply_change
from zoo.client.client import Client
from zoo.client.prompt_formats import PromptFormats
from zoo.client.tasks import require_task
from zoo.client.training.shares import Shares
from zoo.core.checks import number, whole_number
from zoo.data.labels.labeller import label_records
from zoo.data.samples import SampleReader
from zoo.definition.blueprint import Blueprint
from zoo.rank import training
from zoo.training.local_step import LocalStep
from zoo.training.losses import Loss, LossFunction, LossTotals
from zoo.training.router_loss import configured_weight, default_weight, experts_per_token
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
        layout = self._blueprint.layout
        shares = Shares(empty_step, self._sample_reader(empty_step), token_budget, layout)

        def run(step: TrainingStep | LocalStep | ByRank) -> float:
            return self._run(step, counts_targets=loss is None, sample_count=shares.sample_count).loss

        ranks = self._client.ranks
        if ranks.local and layout.dp > 1:
            if local:
                return run(shares.for_local_samples(samples, ranks.local.index))
            if ranks.has_other_callers:
                try:
                    return run(shares.for_common_samples(samples, ranks.local.index))
                except ValueError:
                    # Only a call shows that the others have begun to follow. They then need their samples.
                    if ranks.has_other_callers:
                        raise
        return run(shares.for_all_ranks(samples))

    def _run(
        self, step: TrainingStep | LocalStep | ByRank, counts_targets: bool, sample_count: int
    ) -> LossTotals:
        """Run the step, and keep its measurements for this thread."""

        def record(totals: LossTotals) -> None:
            metrics: dict[str, float] = {"targets": totals.targets} if counts_targets else {}
            outputs = step.outputs if isinstance(step, LocalStep) and step.is_local else totals.outputs
            indices = range(sample_count if outputs else 0)
            self.last_call.metrics = metrics | dict(totals.metrics)
            self.last_call.outputs = [outputs.get(index, {}) for index in indices]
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
