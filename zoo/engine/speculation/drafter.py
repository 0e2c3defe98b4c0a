"""What all drafters share: each seat's tokens, and the rule for when a guess is worth a row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from zoo.engine.plan import Admission, StepPlan
from zoo.engine.sampling.tokens import SampledTokens

MOST_DRAFTS = 7  # for a sequence in a step; less than a page
_SUREST = 0.9  # no guess is taken to be likelier


@dataclass(frozen=True)
class Costs:
    """What a drafted token costs, as a share of the time that a token takes without drafts."""

    knee: int  # the rows whose arithmetic takes as long as reading the weights
    extra: float  # whatever does not depend on the batch
    step: float = 0.0  # for having any drafts in a step, as a share of a lone sequence's step

    def least_chance(self, rows: int) -> float:
        """How likely a guess must be to pay in a step of that many rows."""
        return rows / (rows + self.knee) + self.extra

    def worthwhile(self, chances: dict[int, np.ndarray]) -> dict[int, int]:
        """How many guesses to make for each seat, given the chance of each if those before it are right."""
        rows = len(chances)
        gains = {seat: np.cumprod(own) - self.least_chance(rows) for seat, own in chances.items()}
        if sum(own.clip(0).sum() for own in gains.values()) <= self.step * rows * self.knee / (
            rows + self.knee
        ):
            return {}
        return {seat: count for seat, own in gains.items() if (count := int((own > 0).sum()))}


class Drafter(ABC):
    """Lives beside the sampler. Its guesses go back to the scheduler with the step's tokens."""

    def __init__(self, costs: Costs, seats: int) -> None:
        self.costs = costs
        self.tokens, self.known = np.zeros((seats, 0), np.int32), np.zeros(seats, np.int64)

    def admit(self, admission: Admission) -> None:
        self._make_room(known := len(admission.history))
        self.tokens[admission.seat, :known], self.known[admission.seat] = admission.history, known

    def follow(self, plan: StepPlan, tokens: SampledTokens | None, states: Tensor | None) -> None:
        """Take note of a step, and add drafts to its tokens. `states` are its final ones, if kept."""
        seats, lengths = plan.draws
        if tokens:
            if tokens.rows is not None:
                seats, lengths = seats[tokens.rows], lengths[tokens.rows]
            self._make_room(int(lengths.max()) + 1)
            self.tokens[seats, lengths], self.known[seats] = tokens.ids, lengths + 1
        drawn = np.unique(seats).tolist()
        if self.costs.least_chance(len(drawn)) < _SUREST:
            self.observe(plan, states)
            if tokens and (wanted := self.costs.worthwhile({seat: self.chances(seat) for seat in drawn})):
                tokens.drafts = self.propose(wanted)

    def text(self, seat: int) -> np.ndarray:
        return self.tokens[seat, : self.known[seat]]

    def observe(self, plan: StepPlan, states: Tensor | None) -> None:  # noqa: B027
        """Sees each step in which drafting could pay."""

    def release(self) -> None:  # noqa: B027
        """Give back any cache."""

    @abstractmethod
    def chances(self, seat: int) -> np.ndarray:
        """Judge the seat's last guesses, and say how likely each of its next would be."""

    @abstractmethod
    def propose(self, wanted: dict[int, int]) -> dict[int, list[int]]:
        """That many guesses for each seat, or for some of them."""

    def _make_room(self, length: int) -> None:
        if length > self.tokens.shape[1]:
            self.tokens = np.pad(self.tokens, [(0, 0), (0, length)])


def right_guesses(guesses: list[int], actual: np.ndarray) -> tuple[int, int]:
    """How many of the first guesses were right, and how many were put to the test."""
    count = min(len(guesses), len(actual))
    right = next((index for index in range(count) if guesses[index] != actual[index]), count)
    return right, min(right + 1, count)
