"""Drafts from a small model, or from the target's own draft layers. Either runs whole on the sampling rank.

The draft model has a runner, a cache and sequence slots of its own, which may be fewer than the target's.
`ModelDrafter` schedules for that runner. Here `slot` is the target's, and `draft_slot` the draft model's.
"""

from collections import OrderedDict
from collections.abc import Collection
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
from zoo.engine.speculation.drafter import MAX_DRAFTS, DraftCosts, Drafter, judge_drafts
from zoo.engine.state.pages import PageManager
from zoo.engine.state.recurrent import ZEROS, add_state_copy

_INITIAL_CHANCE = 0.8
_LEARNING_RATE = 0.05
# Each new sequence raises the average chance by this, so that a drafter is never given up for good.
_CHANCE_RECOVERY = 0.01
# If more of a sequence's target states than this wait, they are dropped, and draft layers start after them.
_MAX_PENDING_STATES = 1024

# The draft model sees only token ids, so one prompt without images serves all its chunks.
_TEXT_PROMPT = Prompt([0])
_TEXT_PROMPT_NUMBER = 0

# The draft slot, position and token id of a row in a decode step.
_DecodeRow = tuple[int, int, int]


@dataclass
class _DraftSequence:
    """A sequence of the target, as the draft model has it.

    The draft model leaves out its first `skipped` tokens, and counts positions from there.
    """

    admission: Admission  # the target's
    chance: float  # that a draft is right
    running: Sequence | None = None  # its draft slot and pages, while it has them
    skipped: int = 0
    num_computed: int = 0
    drafts: list[int] = field(default_factory=list)
    drafted_at: int = 0  # the position of the first of `drafts`, as the target counts
    # For draft layers: the target's hidden states that they have yet to take, and the position after those.
    pending_states: list[Tensor] = field(default_factory=list)
    pending_end: int = 0

    @property
    def slot(self) -> int:
        return self.admission.slot

    @property
    def draft_slot(self) -> int:
        assert self.running is not None
        return self.running.slot

    @property
    def pending_count(self) -> int:
        return sum(map(len, self.pending_states))


class ModelDrafter(Drafter):
    """With `takes_target_states`, the runner's network is draft layers, which read the target's states."""

    def __init__(
        self,
        costs: DraftCosts,
        slot_count: int,
        runner: Runner,
        max_length: int,
        target_vocab_size: int,
        takes_target_states: bool,
    ) -> None:
        super().__init__(costs, slot_count)
        assert runner.sampler is not None
        self.runner = runner
        self.takes_target_states = takes_target_states
        self._sampler = runner.sampler
        self._limits = runner.limits
        self._max_length = max_length
        self._target_vocab_size = target_vocab_size
        self._pages = PageManager(runner.limits.groups, runner.limits.pages)
        self._sequences: dict[int, _DraftSequence] = {}  # by slot
        self._running: OrderedDict[int, _DraftSequence] = OrderedDict()  # by draft slot, least recent first
        self._average_chance = _INITIAL_CHANCE
        self._plan = StepPlan()  # the runner's next, as far as it is made

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        if previous := self._sequences.get(admission.slot):
            self._stop_running(previous)
        self._average_chance = min(self._average_chance + _CHANCE_RECOVERY, 1)
        self._sequences[admission.slot] = _DraftSequence(admission, self._average_chance)

    def release(self) -> None:
        for sequence in list(self._running.values()):
            self._stop_running(sequence)
        self._sequences.clear()
        self.runner.release()

    def observe(self, plan: StepPlan, states: Tensor | None) -> None:
        """Keep each sequence's rows of the target's final hidden states, for draft layers."""
        if states is None:
            return
        row = 0
        for prefill in plan.prefills:
            self._keep_states(prefill.slot, prefill.start, states, first_row=row, count=len(prefill.ids))
            row += len(prefill.ids)
        decode_slots, positions, _ = plan.decodes
        slots, first_rows, row_counts = np.unique(decode_slots, return_index=True, return_counts=True)
        for slot, first_row, count in zip(slots, first_rows, row_counts, strict=True):
            self._keep_states(slot, positions[first_row], states, first_row=row + first_row, count=count)

    def chances(self, slot: int) -> np.ndarray:
        sequence = self._sequences[slot]
        outcomes = judge_drafts(sequence.drafts, self.known_tokens(slot)[sequence.drafted_at :])
        for was_right in outcomes:
            sequence.chance += _LEARNING_RATE * (was_right - sequence.chance)
            self._average_chance += _LEARNING_RATE / 4 * (was_right - self._average_chance)
        if sequence.drafts and sequence.running:
            self._roll_back(sequence, right_count=sum(outcomes))
        sequence.drafts = []
        return np.full(MAX_DRAFTS, sequence.chance)

    def propose(self, counts: dict[int, int]) -> dict[int, list[int]]:
        granted: dict[int, int] = {}  # the counts that the draft model's cache has room for
        for slot, count in counts.items():
            if self._allocate(self._sequences[slot], count, protected_slots=granted):
                granted[slot] = count
        if not granted:
            return {}

        active = [self._sequences[slot] for slot in granted]
        states = self._catch_up_and_draft(active)
        if self._limits.has_recurrent_state:
            for sequence in active:
                self._plan.state_copies[self._backup_slot(sequence)] = sequence.draft_slot
        for draft_index in range(1, max(granted.values())):
            rows = [row for row, sequence in enumerate(active) if granted[sequence.slot] > draft_index]
            active = [active[row] for row in rows]
            decodes = [
                (sequence.draft_slot, sequence.num_computed + draft_index - 1, sequence.drafts[-1])
                for sequence in active
            ]
            states = self._draft(active, decodes, list(range(len(active))), _select_rows(states, rows))

        # The two vocabularies may differ in their padding.
        last_id = self._target_vocab_size - 1
        return {slot: np.minimum(self._sequences[slot].drafts, last_id).tolist() for slot in granted}

    def _keep_states(self, slot: int, start: int, states: Tensor, first_row: int, count: int) -> None:
        """Keep `count` rows from `first_row` of `states`, which are a sequence's from position `start`."""
        sequence = self._sequences[slot]
        has_gap = start > sequence.pending_end
        if has_gap or sequence.pending_count > _MAX_PENDING_STATES:
            self._stop_running(sequence)
            sequence.pending_states = []
            sequence.pending_end = start
        # Draft layers take a token's state together with the token after it, so that one must be known.
        stop = min(start + count, self._num_known[slot] - 1)
        if stop > sequence.pending_end:
            offset = first_row - start
            sequence.pending_states.append(states[offset + sequence.pending_end : offset + stop].clone())
            sequence.pending_end = stop

    def _roll_back(self, sequence: _DraftSequence, right_count: int) -> None:
        """Make the cache forget the sequence's last drafts, except as far as it can keep the right ones."""
        if self._limits.has_recurrent_state:
            backup_slot = self._backup_slot(sequence)
            add_state_copy(self._plan.state_copies, source=backup_slot, target=sequence.draft_slot)
        elif not self.takes_target_states:
            # The keys of right drafts are right too. The last draft has none, and one token must be left to
            # give the next logits.
            uncomputed = len(self._tokens_of(sequence)) - sequence.num_computed
            sequence.num_computed += min(right_count, len(sequence.drafts) - 1, uncomputed - 1)

    def _allocate(self, sequence: _DraftSequence, draft_count: int, protected_slots: Collection[int]) -> bool:
        """Get a draft slot and the pages for that many drafts. Returns False if that is impossible.

        Other sequences are evicted as needed, except those in `protected_slots`.
        """
        if self.takes_target_states and not sequence.pending_states:
            return False
        if sequence.running is None:
            is_full = len(self._running) == self._limits.sequence_slots
            if is_full and not self._evict_one(protected_slots):
                return False
            self._start_running(sequence)
        assert sequence.running is not None
        self._running.move_to_end(sequence.draft_slot)

        stop = len(self._tokens_of(sequence)) + draft_count - 1
        self._pages.trim(sequence.running, sequence.num_computed)
        needed_pages = self._pages.count_missing(sequence.running, stop)
        if stop > self._max_length or needed_pages > self._limits.pages:
            return False
        while self._pages.pool.available < needed_pages:
            if not self._evict_one({*protected_slots, sequence.slot}):
                return False
        self._pages.grow(sequence.running, stop)
        return True

    def _start_running(self, sequence: _DraftSequence) -> None:
        draft_slot = min(set(range(self._limits.sequence_slots)) - self._running.keys())
        self._running[draft_slot] = sequence
        sequence.running = Sequence(EngineRequest(id=0, prompt=_TEXT_PROMPT, max_tokens=0))
        sequence.running.slot = draft_slot
        sequence.num_computed = 0
        if self.takes_target_states:
            # Draft layers start at the token after the first state that they have.
            sequence.skipped = sequence.pending_end - sequence.pending_count + 1
        self._sampler.skipped_tokens[draft_slot] = sequence.skipped
        self._pages.start(sequence.running, reused_pages=0)
        self._plan.state_copies[draft_slot] = ZEROS

        # The draft model samples with the target's noise and filters, but no penalty, bias or grammar.
        target = sequence.admission
        sampling = SamplingParams(
            temperature=target.sampling.temperature,
            top_k=target.sampling.top_k,
            top_p=target.sampling.top_p,
            min_p=target.sampling.min_p,
        )
        self._plan.admissions.append(Admission(draft_slot, sampling, target.noise_name, target.history[:0]))

    def _evict_one(self, protected_slots: Collection[int]) -> bool:
        """Stop the least recently used sequence that is not protected. Returns False if there is none."""
        for sequence in self._running.values():
            if sequence.slot not in protected_slots:
                self._stop_running(sequence)
                return True
        return False

    def _stop_running(self, sequence: _DraftSequence) -> None:
        if sequence.running:
            self._pages.release(sequence.running)
            del self._running[sequence.draft_slot]
            sequence.running = None

    def _catch_up_and_draft(self, sequences: list[_DraftSequence]) -> Tensor | None:
        """Compute all known tokens, and make each sequence's first draft. Returns as `_draft` does."""
        decodes: list[_DecodeRow] = []
        last_rows = []
        target_states = []
        for sequence in sequences:
            tokens = self._tokens_of(sequence)
            states = self._prefill(sequence, tokens)
            if states is not None:
                target_states.append(states)
            start = sequence.num_computed
            for position, token in enumerate(self._input_ids(tokens[start:]), start):
                decodes.append((sequence.draft_slot, position, token))
            last_rows.append(len(decodes) - 1)
            sequence.num_computed = len(tokens)
            sequence.drafted_at = sequence.skipped + len(tokens)
        return self._draft(sequences, decodes, last_rows, torch.cat(target_states) if target_states else None)

    def _prefill(self, sequence: _DraftSequence, tokens: np.ndarray) -> Tensor | None:
        """Compute the tokens in chunks, until few are left. Returns the target's states for those, if any."""
        # The last few go as rows of a decode step, which is captured. Recurrent state follows only one row.
        max_decode_rows = 1 if self._limits.has_recurrent_state else MAX_DRAFTS + 1
        states = torch.cat(sequence.pending_states) if self.takes_target_states else None
        sequence.pending_states = []
        while len(tokens) - sequence.num_computed > max_decode_rows:
            start = sequence.num_computed
            stop = min(start + self._limits.chunk_tokens, len(tokens) - 1)
            sequence.num_computed = stop
            ids = self._input_ids(tokens[start:stop])
            self._plan.new_prompts[_TEXT_PROMPT_NUMBER] = _TEXT_PROMPT
            self._plan.prefills.append(
                Prefill(sequence.draft_slot, _TEXT_PROMPT_NUMBER, ids, start, horizon=stop, samples=False)
            )
            if states is None:
                self._run_plan(None)
            else:
                self._run_plan(states[: len(ids)])
                states = states[len(ids) :]
        return states

    def _draft(
        self,
        sequences: list[_DraftSequence],
        decodes: list[_DecodeRow],
        rows: list[int],
        input_states: Tensor | None,
    ) -> Tensor | None:
        """Run one decode step, whose `rows` give each sequence one more draft.

        Draft layers return their own hidden states at those rows, which are their input for the next draft.
        """
        self._plan.decodes = np.array(decodes, np.int64).T.copy()
        sampled_ids = self._run_plan(input_states)
        for sequence, draft in zip(sequences, self._input_ids(sampled_ids[rows]), strict=True):
            sequence.drafts.append(draft)
        return _select_rows(self.runner.final_states, rows)

    def _run_plan(self, input_states: Tensor | None) -> np.ndarray:
        """Run the plan as it stands, and return the ids that it samples."""
        plan = self._plan
        self._plan = StepPlan()
        plan.new_pages = self._pages.new_entries
        self._pages.new_entries = []
        output = self.runner.run(plan, input_states)
        return output.wait().ids if output else np.zeros(0, np.int64)

    def _tokens_of(self, sequence: _DraftSequence) -> np.ndarray:
        return self.known_tokens(sequence.slot)[sequence.skipped :]

    def _input_ids(self, tokens: np.ndarray) -> list[int]:
        """The tokens, kept within the draft model's vocabulary."""
        return tokens.clip(0, self._sampler.vocab_size - 1).tolist()

    def _backup_slot(self, sequence: _DraftSequence) -> int:
        """The state slot that keeps the sequence's recurrent state from before its drafts."""
        return self._limits.first_snapshot_slot + sequence.draft_slot


def _select_rows(states: Tensor | None, rows: list[int]) -> Tensor | None:
    return None if states is None else states[upload(np.array(rows), states.device)]
