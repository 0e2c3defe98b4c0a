"""Drafts that repeat what followed the sequence's last tokens where they stood before."""

from typing import NamedTuple

import numpy as np

from zoo.engine.plan import Admission
from zoo.engine.speculation.drafter import MAX_DRAFTS, DraftCosts, Drafter, judge_drafts

# By the length of the match, the chance that the next token is repeated too. Experience then adjusts these.
_INITIAL_CHANCES = (0.0, 0.1, 0.25, 0.4, 0.55, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)
_LONGEST_MATCH = len(_INITIAL_CHANCES) - 1
_LEARNING_RATE = 0.04


class _Guess(NamedTuple):
    position: int  # of the first draft
    match_length: int
    drafts: list[int]


class NgramDrafter(Drafter):
    def __init__(self, costs: DraftCosts, slot_count: int) -> None:
        super().__init__(costs, slot_count)
        self._chances = np.array(_INITIAL_CHANCES)
        self._guesses: dict[int, _Guess] = {}  # each slot's latest

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        self._guesses.pop(admission.slot, None)

    def chances(self, slot: int) -> np.ndarray:
        tokens = self.known_tokens(slot)
        if slot in self._guesses:
            self._learn(self._guesses[slot], tokens)
        match_length, drafts = continuation(tokens)
        self._guesses[slot] = _Guess(len(tokens), match_length, drafts)
        # Each right draft makes the match one longer.
        match_lengths = np.arange(match_length, match_length + len(drafts))
        return np.take(self._chances, match_lengths, mode="clip")

    def propose(self, counts: dict[int, int]) -> dict[int, list[int]]:
        return {slot: self._guesses[slot].drafts[:count] for slot, count in counts.items()}

    def _learn(self, guess: _Guess, tokens: np.ndarray) -> None:
        """Drafts that were not worth a row are judged too, so drafting resumes as soon as it would pay."""
        for index, was_right in enumerate(judge_drafts(guess.drafts, tokens[guess.position :])):
            length = min(guess.match_length + index, _LONGEST_MATCH)
            self._chances[length] += _LEARNING_RATE * (was_right - self._chances[length])


def continuation(tokens: np.ndarray) -> tuple[int, list[int]]:
    """The length of the longest earlier match of the last tokens, and what followed the latest such match."""
    match_ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    if not len(match_ends):
        return 0, []
    match_length = 1
    while match_length < _LONGEST_MATCH:
        candidates = match_ends[match_ends >= match_length]
        longer_ends = candidates[tokens[candidates - match_length] == tokens[-1 - match_length]]
        if not len(longer_ends):
            break
        match_ends = longer_ends
        match_length += 1
    start = match_ends[-1] + 1
    following = tokens[start : start + MAX_DRAFTS]
    # If the sequence ends first, it is taken to be in a loop, and `resize` repeats the tokens.
    return match_length, np.resize(following, MAX_DRAFTS).tolist()
