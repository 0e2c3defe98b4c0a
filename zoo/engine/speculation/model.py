"""Drafts from a small model, or from a model's own draft layers. Either runs whole on the sampler's rank."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from zoo.core.batch import upload
from zoo.core.prompt import Prompt
from zoo.engine.plan import Admission, Prefill, StepPlan
from zoo.engine.request import EngineRequest
from zoo.engine.runner import Runner
from zoo.engine.sampling.params import SamplingParams
from zoo.engine.sequence import Sequence
from zoo.engine.speculation.drafter import MOST_DRAFTS, Costs, Drafter, right_guesses
from zoo.engine.state.pages import PageManager
from zoo.engine.state.recurrent import ZEROS

_FIRST_CHANCE = 0.8
_LEARNING_RATE = 0.05
_HOPE = 0.01  # added to the usual chance for each new sequence, so that a drafter is never given up for good
_MOST_WAITING_STATES = 1024  # of a sequence; draft layers see none of its tokens before those
_TEXT = Prompt([0])


@dataclass
class _Shadow:
    """A sequence as the drafter has it. It begins after `skipped` tokens, and places count from there."""

    admission: Admission
    chance: float  # that a guess is right
    sequence: Sequence | None = None  # while it has a seat and pages
    skipped: int = 0
    computed: int = 0
    guesses: list[int] = field(default_factory=list)
    guessed_at: int = 0
    states: list[Tensor] = field(default_factory=list)  # for draft layers: those that its next tokens take
    states_end: int = 0


class ModelDrafter(Drafter):
    """With `takes_states`, the runner's model is given the hidden states of the one that it drafts for."""

    def __init__(
        self, costs: Costs, seats: int, runner: Runner, max_length: int, vocabulary: int, takes_states: bool
    ) -> None:
        super().__init__(costs, seats)
        self.runner, self.limits, self.takes_states = runner, runner.limits, takes_states
        self.max_length, self.vocabulary = max_length, vocabulary
        self._pages = PageManager(self.limits.groups, self.limits.pages)
        self._shadows: dict[int, _Shadow] = {}
        self._seated: OrderedDict[int, _Shadow] = OrderedDict()  # by their own seats, the least recent first
        self._usual_chance, self._plan = _FIRST_CHANCE, StepPlan()

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        if old := self._shadows.get(admission.seat):
            self._unseat(old)
        self._usual_chance = min(self._usual_chance + _HOPE, 1)
        self._shadows[admission.seat] = _Shadow(admission, self._usual_chance)

    def release(self) -> None:
        for shadow in list(self._seated.values()):
            self._unseat(shadow)
        self._shadows.clear()
        self.runner.release()

    def observe(self, plan: StepPlan, states: Tensor | None) -> None:
        if states is None:
            return
        seats, first, counts = np.unique(plan.decodes[0], return_index=True, return_counts=True)
        ends = np.cumsum([0, *(len(own.ids) for own in plan.prefills)])
        runs = [
            (own.seat, own.start, row, len(own.ids)) for own, row in zip(plan.prefills, ends, strict=False)
        ]
        runs += zip(seats, plan.decodes[1, first], ends[-1] + first, counts, strict=True)
        for seat, start, row, count in runs:
            # The state at the last token drafts only once the token after it is known.
            shadow, stop = self._shadows[seat], min(start + count, self.known[seat] - 1)
            if start > shadow.states_end or sum(map(len, shadow.states)) > _MOST_WAITING_STATES:
                self._unseat(shadow)
                shadow.states, shadow.states_end = [], start
            if stop > shadow.states_end:
                shadow.states.append(states[row + shadow.states_end - start : row + stop - start].clone())
                shadow.states_end = stop

    def chances(self, seat: int) -> np.ndarray:
        self._learn(shadow := self._shadows[seat])
        return np.full(MOST_DRAFTS, shadow.chance)

    def propose(self, wanted: dict[int, int]) -> dict[int, list[int]]:
        asked, wanted = wanted, {}
        for seat, count in asked.items():
            if self._make_ready(self._shadows[seat], count, wanted):
                wanted[seat] = count
        active = [self._shadows[seat] for seat in wanted]
        states = self._catch_up(active) if active else None
        if self.limits.snapshots is not None:
            self._plan.slot_copies |= {self._backup(shadow): _seat(shadow) for shadow in active}
        for index in range(1, max(wanted.values(), default=0)):
            rows = [row for row, own in enumerate(active) if wanted[own.admission.seat] > index]
            active, states = [active[row] for row in rows], self._rows(states, rows)
            decodes = [(_seat(own), own.computed + index - 1, own.guesses[-1]) for own in active]
            states = self._guess(active, decodes, list(range(len(active))), states)
        # Two vocabularies may differ in their padding.
        return {
            seat: np.minimum(self._shadows[seat].guesses, self.vocabulary - 1).tolist() for seat in wanted
        }

    def _learn(self, shadow: _Shadow) -> None:
        right, tested = right_guesses(shadow.guesses, self.text(shadow.admission.seat)[shadow.guessed_at :])
        for index in range(tested):
            shadow.chance += _LEARNING_RATE * (float(index < right) - shadow.chance)
            self._usual_chance += _LEARNING_RATE / 4 * (float(index < right) - self._usual_chance)
        if shadow.guesses and shadow.sequence:
            if self.limits.snapshots is not None:
                copies, backup = self._plan.slot_copies, self._backup(shadow)
                copies[_seat(shadow)] = copies.get(backup, backup)  # which may be yet to be made
            elif not self.takes_states:  # the keys of right guesses are right too
                shadow.computed += min(
                    right, len(shadow.guesses) - 1, len(self._text(shadow)) - shadow.computed - 1
                )
        shadow.guesses = []

    def _make_ready(self, shadow: _Shadow, count: int, chosen: dict[int, int]) -> bool:
        """Give it a seat, and pages for `count` guesses, at the cost of sequences that are not `chosen`."""
        if self.takes_states and not shadow.states:
            return False
        if shadow.sequence is None:
            if len(self._seated) == self.limits.seats and not self._evict(chosen):
                return False
            self._seat(shadow)
        assert shadow.sequence is not None
        self._seated.move_to_end(_seat(shadow))
        stop = len(self._text(shadow)) + count - 1
        self._pages.trim(shadow.sequence, shadow.computed)
        needed = self._pages.missing(shadow.sequence, stop)
        is_possible = stop <= self.max_length and needed <= self.limits.pages
        while is_possible and self._pages.pool.available < needed:
            is_possible = self._evict(chosen | {shadow.admission.seat: count})
        if is_possible:
            self._pages.grow(shadow.sequence, stop)
        return is_possible

    def _seat(self, shadow: _Shadow) -> None:
        seat, asked = min(set(range(self.limits.seats)) - self._seated.keys()), shadow.admission
        shadow.sequence, self._seated[seat] = Sequence(EngineRequest(0, _TEXT, 0)), shadow
        shadow.sequence.seat, shadow.computed = seat, 0
        shadow.skipped = shadow.states_end + 1 - sum(map(len, shadow.states)) if self.takes_states else 0
        self._pages.start(shadow.sequence, 0)
        self._plan.slot_copies[seat] = ZEROS
        filters = SamplingParams(*asked.sampling[:4])
        self._plan.admissions.append(Admission(seat, filters, asked.stream, asked.history[:0]))
        assert self.runner.sampler is not None
        self.runner.sampler.skipped[seat] = shadow.skipped

    def _evict(self, chosen: dict[int, int]) -> bool:
        if victim := next((own for own in self._seated.values() if own.admission.seat not in chosen), None):
            self._unseat(victim)
        return victim is not None

    def _unseat(self, shadow: _Shadow) -> None:
        if shadow.sequence:
            self._pages.release(shadow.sequence)
            del self._seated[_seat(shadow)]
            shadow.sequence = None

    def _catch_up(self, shadows: list[_Shadow]) -> Tensor | None:
        """Compute all known tokens, and make the first guesses."""
        # A few tokens go as rows of a decode step, which is captured. Slots cannot follow those.
        most_rows = MOST_DRAFTS + 1 if self.limits.snapshots is None else 1
        decodes, last_rows, given = [], [], []
        for shadow in shadows:
            text, first = self._text(shadow), shadow.computed
            states, shadow.states = torch.cat(shadow.states) if self.takes_states else None, []
            while len(text) - (start := shadow.computed) > most_rows:
                shadow.computed = stop = min(start + self.limits.chunk_tokens, len(text) - 1)
                self._plan.prompts[0] = _TEXT
                self._plan.prefills.append(
                    Prefill(_seat(shadow), 0, self._ids(text[start:stop]), start, stop, False)
                )
                self._run(None if states is None else states[start - first : stop - first])
            decodes += [(_seat(shadow), *pair) for pair in enumerate(self._ids(text[start:]), start)]
            given += [] if states is None else [states[start - first :]]
            last_rows.append(len(decodes) - 1)
            shadow.computed, shadow.guessed_at = len(text), len(text) + shadow.skipped
        return self._guess(shadows, decodes, last_rows, torch.cat(given) if given else None)

    def _guess(
        self,
        shadows: list[_Shadow],
        decodes: list[tuple[int, int, int]],
        rows: list[int],
        states: Tensor | None,
    ) -> Tensor | None:
        """One step, whose `rows` give each shadow a guess. Returns those rows' own hidden states, if kept."""
        self._plan.decodes = np.array(decodes, np.int64).T.copy()
        for shadow, guess in zip(shadows, self._ids(self._run(states)[rows]), strict=True):
            shadow.guesses.append(guess)
        return self._rows(self.runner.states, rows)

    def _run(self, states: Tensor | None) -> np.ndarray:
        plan, self._plan = self._plan, StepPlan()
        plan.pages, self._pages.changes = self._pages.changes, []
        drawn = self.runner.run(plan, states)
        return drawn.wait().ids if drawn else np.zeros(0, np.int64)

    def _text(self, shadow: _Shadow) -> np.ndarray:
        return self.text(shadow.admission.seat)[shadow.skipped :]

    def _ids(self, tokens: np.ndarray) -> list[int]:
        assert self.runner.sampler is not None
        return tokens.clip(0, self.runner.sampler.vocabulary - 1).tolist()

    def _rows(self, states: Tensor | None, rows: list[int]) -> Tensor | None:
        return None if states is None else states[upload(np.array(rows), states.device)]

    def _backup(self, shadow: _Shadow) -> int:
        """The slot that keeps its state from before its guesses."""
        return self.limits.seats + 1 + _seat(shadow)


def _seat(shadow: _Shadow) -> int:
    assert shadow.sequence is not None
    return shadow.sequence.seat
