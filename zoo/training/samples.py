"""Training samples in the form in which the ranks get them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zoo.core.prompt import Prompt

MASKED = -100  # the label of a token that the loss leaves out


@dataclass(frozen=True)
class Sample:
    """One document: its tokens attend to each other and to nothing else."""

    prompt: Prompt
    targets: Tensor  # for each token, the next token's id, or MASKED


@dataclass(frozen=True)
class LossInput:
    """One of the user's samples as a loss function gets it. It may span several documents."""

    tokens: int
    fields: Mapping[str, Any]
    target_ids: Tensor | None = None  # [tokens - 1, count]: further tokens whose log-probs the function wants

    @property
    def target_count(self) -> int:
        return 0 if self.target_ids is None else self.target_ids.shape[1]


@dataclass(frozen=True)
class Group:
    """Samples that must stay in one micro-batch, because one call of the loss function sees them all."""

    name: str  # for error messages
    samples: Sequence[Sample]
    listed: bool = False  # whether the user gave a list of samples, so that the loss function gets lists too
    inputs: Sequence[LossInput] = ()  # if there is a loss function, these cover the same tokens as `samples`
    index: int = 0  # the group's place among the samples that the user gave

    @property
    def tokens(self) -> int:
        return sum(len(sample.prompt.ids) for sample in self.samples)


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def inputs_of(groups: Iterable[Group]) -> list[LossInput]:
    return [loss_input for group in groups for loss_input in group.inputs]
