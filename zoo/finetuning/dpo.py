"""Direct preference optimisation (DPO): learning from pairs of a chosen and a rejected answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.api.model import Model
from zoo.data.records.preferences import parse_preference
from zoo.data.records.record import Record
from zoo.finetuning.objectives import Objective, Samples, Share
from zoo.training.samples import MASKED


class DpoObjective(Objective):
    """DPO's loss, as a mean over the pairs.

    A record's samples are those of both answers. Each has two more fields for the loss: `is_chosen`, and the
    `reference_logprob` from `score_reference`, which must be called after `check_samples`.
    """

    uses_default_loss = False

    def __init__(self, records: Mapping[str, Any], beta: float, ignore: Sequence[str] = ()) -> None:
        super().__init__(records, ignore)
        self._beta = beta

    def score_reference(self, reference: Model, microbatch_tokens: int) -> None:
        """Score the records that will be used, once, so that training needs no second model in memory."""
        pairs = list(self._checked_samples.values())
        reference.evaluate(pairs, loss=_scores, local=True, microbatch_tokens=microbatch_tokens)
        for pair, outputs in zip(pairs, reference.outputs, strict=True):
            for place, logprob in enumerate(outputs["logprobs"].tolist()):
                loss_input = pair[place].loss_input
                fields = {**loss_input.fields, "reference_logprob": logprob}
                pair[place] = replace(pair[place], loss_input=replace(loss_input, fields=fields))

    def run(self, model: Model, share: Share, **options: Any) -> dict[str, float]:
        pairs = [self._checked_samples[name] for name in share.names]
        pair_loss = partial(_pair_loss, beta=self._beta, weight=1 / share.batch_size)
        loss = model.forward_backward(pairs, loss=pair_loss, local=True, **options)
        return {"loss": loss, **model.metrics}

    def _parse(self, record: Any, name: str) -> list[Record]:
        return parse_preference(record, name, self._ignore)

    def _joined(self, groups: list[Samples]) -> Samples:
        chosen_samples, rejected_samples = groups
        pair = [sample | {"is_chosen": True} for sample in chosen_samples]
        return pair + [sample | {"is_chosen": False} for sample in rejected_samples]


def _scores(outs: list[Any], samples: list[Any]) -> tuple[float, dict[str, Tensor]]:
    """A loss function that only reports the log-prob of each sample's answer."""
    logprobs = [_answer_logprob(out.logprobs, sample) for out, sample in zip(outs, samples, strict=True)]
    return 0.0, {"logprobs": torch.stack(logprobs)}


def _answer_logprob(logprobs: Tensor, sample: Mapping[str, Any]) -> Tensor:
    """The sum of the log-probs of a sample's learnt tokens."""
    targets = logprobs.new_tensor(sample["labels"][1:], dtype=torch.int64)
    return logprobs[targets != MASKED].sum()


def _pair_loss(
    outs: list[Any], samples: list[Any], *, beta: float, weight: float
) -> tuple[Tensor, dict[str, float]]:
    """One pair's loss and metrics. The model sums those of all pairs, so `weight` makes that a mean."""
    chosen_rewards: list[Tensor] = []
    rejected_rewards: list[Tensor] = []
    for out, sample in zip(outs, samples, strict=True):
        reward = beta * (_answer_logprob(out.logprobs, sample) - sample["reference_logprob"])
        rewards = chosen_rewards if sample["is_chosen"] else rejected_rewards
        rewards.append(reward)
    chosen = torch.stack(chosen_rewards).sum()
    rejected = torch.stack(rejected_rewards).sum()

    loss = -weight * F.logsigmoid(chosen - rejected)
    metrics = {"reward_chosen": chosen, "reward_rejected": rejected, "accuracy": chosen > rejected}
    return loss, {name: weight * value.item() for name, value in metrics.items()}
