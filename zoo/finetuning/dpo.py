"""Direct preference optimisation (DPO): learning from pairs of a chosen and a rejected answer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.api.model import Model
from zoo.data.records.preferences import parse_preference
from zoo.finetuning.objectives import Objective
from zoo.training.samples import MASKED


class DpoObjective(Objective):
    """DPO's loss, as a mean over the pairs. `records` are as a file has them, by their names.

    A record's samples are those of both answers. Each has two more fields for the loss: `is_chosen`, and the
    `reference_logprob` from `score_reference`, which must be called between `tokenize` and `check_samples`.
    """

    uses_default_loss = False

    def __init__(self, records: Mapping[str, Any], beta: float, ignore: Sequence[str] = ()) -> None:
        super().__init__(records)
        self._beta = beta
        self._pairs = [parse_preference(record, name, ignore) for name, record in records.items()]

    def tokenize(self, model: Model) -> None:
        answers: list[Any] = [answer for pair in self._pairs for answer in pair]
        groups = model.samples(answers, grouped=True)
        self.samples = []
        for chosen_samples, rejected_samples in zip(groups[::2], groups[1::2], strict=True):
            pair = [sample | {"is_chosen": True} for sample in chosen_samples]
            pair += [sample | {"is_chosen": False} for sample in rejected_samples]
            self.samples.append(pair)

    def score_reference(self, reference: Model, indices: Iterable[int]) -> None:
        """Score the records that will be used, once, so that training needs no second model in memory."""
        samples = [sample for index in indices for sample in self.samples[index]]
        all_logprobs = reference.logprobs([sample["input_ids"] for sample in samples])
        for sample, logprobs in zip(samples, all_logprobs, strict=True):
            sample["reference_logprob"] = float(_answer_logprob(logprobs, sample))

    def run(self, model: Model, indices: Sequence[int], **options: Any) -> dict[str, float]:
        pairs = [self._checked_samples[index] for index in indices]
        pair_loss = partial(_pair_loss, beta=self._beta, weight=1 / len(pairs))
        loss = model.forward_backward(pairs, loss=pair_loss, **options)
        return {"loss": loss, **model.metrics}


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
