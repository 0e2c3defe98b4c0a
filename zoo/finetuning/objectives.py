"""What `zoo train` makes of its records: a loss on their tokens, or on pairs of answers."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.api.load import Model
from zoo.data.records.omissions import Omissions, possible_names
from zoo.data.records.preferences import answers
from zoo.data.records.supervised import parse_record
from zoo.training.samples import MASKED


class Supervised:
    """The mean cross-entropy of the learnt tokens. `samples` has a list for each record.

    A name in `ignore` may be meant for the run's other file, so the caller checks their spelling.
    """

    samples: list[list[Any]]
    made_fields: frozenset[str] = frozenset()  # `_parts` writes these, in place of any that are ignored

    def __init__(self, records: Mapping[str, Any], ignore: Sequence[str] = ()) -> None:
        self.names = list(records)
        self.parts = [self._parts(record, name, ignore) for name, record in records.items()]
        usable = possible_names(records.values()) - self.made_fields
        self.ignore = [name for name in ignore if name in usable]
        for name, parts in zip(self.names, self.parts, strict=True):  # most mistakes show without the model
            for part in parts:
                parse_record(part, Omissions(name, self.ignore))

    def tokenize(self, model: Model) -> None:
        records = [part for (part,) in self.parts]
        self.samples = model.samples(records, names=self.names, grouped=True, ignore=self.ignore)

    def run(self, model: Model, chosen: Sequence[int], **options: Any) -> dict[str, float]:
        """`forward_backward` on some records. Gives the loss and what else was measured."""
        loss = model.forward_backward(
            [sample for index in chosen for sample in self.samples[index]], **options
        )
        return {"loss": loss, **model.metrics}

    def _parts(self, record: Any, name: str, ignore: Sequence[str]) -> list[Any]:
        return [record]


class Preference(Supervised):
    """DPO's loss, as a mean over the pairs."""

    made_fields = frozenset({"prompt", "completion"})

    def __init__(self, records: Mapping[str, Any], beta: float, ignore: Sequence[str] = ()) -> None:
        super().__init__(records, ignore)
        self.loss = partial(_dpo_loss, beta)

    def tokenize(self, model: Model) -> None:
        parts = [part for pair in self.parts for part in pair]
        names = [name for name in self.names for _ in range(2)]
        found = model.samples(parts, names=names, grouped=True, ignore=self.ignore)
        self.samples = [
            [sample | {"side": side} for side, own in enumerate(pair) for sample in own]
            for pair in zip(found[::2], found[1::2], strict=True)
        ]

    def compare_with(self, reference: Model, chosen: Iterable[int]) -> None:
        """Score the records that will be used, once, so that training needs no second model."""
        samples = [sample for index in sorted(set(chosen)) for sample in self.samples[index]]
        for sample, logprobs in zip(
            samples, reference.logprobs([own["input_ids"] for own in samples]), strict=True
        ):
            sample["reference"] = float(_learnt(logprobs, sample))

    def run(self, model: Model, chosen: Sequence[int], **options: Any) -> dict[str, float]:
        pairs = [self.samples[index] for index in chosen]
        total = model.forward_backward(pairs, loss=partial(self.loss, 1 / len(pairs)), **options)
        return {"loss": total, **model.metrics}

    def _parts(self, record: Any, name: str, ignore: Sequence[str]) -> list[Any]:
        return answers(record, name, ignore)


def _learnt(logprobs: Tensor, sample: Mapping[str, Any]) -> Tensor:
    return logprobs[logprobs.new_tensor(sample["labels"][1:], dtype=torch.int64) != MASKED].sum()


def _dpo_loss(
    beta: float, share: float, outs: list[Any], samples: list[Any]
) -> tuple[Tensor, dict[str, float]]:
    gains = [
        beta * (_learnt(out.logprobs, own) - own["reference"]) for out, own in zip(outs, samples, strict=True)
    ]
    chosen, rejected = (
        torch.stack([gain for gain, own in zip(gains, samples, strict=True) if own["side"] == side]).sum()
        for side in range(2)
    )
    measured = {"reward_chosen": chosen, "reward_rejected": rejected, "accuracy": chosen > rejected}
    return -share * F.logsigmoid(chosen - rejected), {name: share * x.item() for name, x in measured.items()}
