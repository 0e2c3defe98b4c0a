"""What all drafters share: each slot's tokens, and the rule for when a draft is worth a row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from zoo.engine.plan import Admission, StepPlan
from zoo.engine.sampling.tokens import SampledTokens

MAX_DRAFTS = 7  # for one sequence in one step; it must be less than a page
_MAX_CHANCE = 0.9  # drafting is skipped where a draft would have to be likelier than this


@dataclass(frozen=True)
class DraftCosts:
    """What drafts cost, as a share of the time that a token takes without them.

    A step's time is taken to be in proportion to its rows plus `knee`.
    """

    knee: int  # the number of rows whose arithmetic takes as long as reading the weights
    per_draft: float  # the part of a draft's cost that does not depend on the batch
    per_step: float = 0.0  # for having any drafts in a step, as a share of a lone sequence's step

    def break_even_chance(self, rows: int) -> float:
        """How likely a draft must be to pay in a step of that many rows."""
        return rows / (rows + self.knee) + self.per_draft

    def worthwhile_counts(self, chances_by_slot: dict[int, np.ndarray]) -> dict[int, int]:
        """How many drafts to make for each slot, given the chance of each if those before it are right."""
        rows = len(chances_by_slot)
        break_even = self.break_even_chance(rows)
        counts = {}
        total_gain = 0.0
        for slot, chances in chances_by_slot.items():
            gains = np.cumprod(chances) - break_even
            paying_gains = gains[gains > 0]
            if len(paying_gains):
                counts[slot] = len(paying_gains)
                total_gain += paying_gains.sum()
        step_cost = self.per_step * rows * self.knee / (rows + self.knee)
        return counts if total_gain > step_cost else {}


class Drafter(ABC):
    """Runs on the rank that samples. Its drafts go back to the scheduler with each step's tokens."""

    def __init__(self, costs: DraftCosts, slot_count: int) -> None:
        self.costs = costs
        self._tokens = np.zeros((slot_count, 0), np.int32)
        self._num_known = np.zeros(slot_count, np.int64)

    def admit(self, admission: Admission) -> None:
        length = len(admission.history)
        self._reserve_length(length)
        self._tokens[admission.slot, :length] = admission.history
        self._num_known[admission.slot] = length

    def after_step(self, plan: StepPlan, tokens: SampledTokens | None, states: Tensor | None) -> None:
        """Take in a step of the target, and set `tokens.drafts`. `states` are its final ones, if kept."""
        slots, lengths = plan.sampling_slots_and_lengths
        if tokens:
            if tokens.rows is not None:
                slots = slots[tokens.rows]
                lengths = lengths[tokens.rows]
            self._reserve_length(int(lengths.max()) + 1)
            self._tokens[slots, lengths] = tokens.ids
            self._num_known[slots] = lengths + 1

        sampled_slots = np.unique(slots).tolist()
        if self.costs.break_even_chance(len(sampled_slots)) >= _MAX_CHANCE:
            return
        self.observe(plan, states)
        if tokens:
            chances = {slot: self.chances(slot) for slot in sampled_slots}
            counts = self.costs.worthwhile_counts(chances)
            if counts:
                tokens.drafts = self.propose(counts)

    def known_tokens(self, slot: int) -> np.ndarray:
        return self._tokens[slot, : self._num_known[slot]]

    def observe(self, plan: StepPlan, states: Tensor | None) -> None:  # noqa: B027
        """Called for each step in which drafting could pay."""

    def release(self) -> None:  # noqa: B027
        """Give back any cache."""

    @abstractmethod
    def chances(self, slot: int) -> np.ndarray:
        """Learn from the slot's last drafts, and say how likely each of its next would be right."""

    @abstractmethod
    def propose(self, counts: dict[int, int]) -> dict[int, list[int]]:
        """That many drafts for each slot, or for some of the slots."""

    def _reserve_length(self, length: int) -> None:
        if length > self._tokens.shape[1]:
            self._tokens = np.pad(self._tokens, [(0, 0), (0, length)])


def judge_drafts(drafts: list[int], actual: np.ndarray) -> list[bool]:
    """Whether each draft was right, as far as `actual` goes, and up to the first wrong one."""
    outcomes = []
    for draft, token in zip(drafts, actual, strict=False):
        outcomes.append(bool(draft == token))
        if draft != token:
            break
    return outcomes
