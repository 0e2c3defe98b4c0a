"""The scheduler's side of speculation: it fits drafts into steps, and rolls back the wrong ones."""

import numpy as np

from zoo.core.batch import PAGE
from zoo.engine.limits import SchedulerLimits
from zoo.engine.plan import StepPlan
from zoo.engine.report_builder import ReportBuilder
from zoo.engine.sequence import Sequence
from zoo.engine.sequence_slots import SequenceSlots
from zoo.engine.state.manager import StateManager


class DraftPlanner:
    def __init__(
        self, limits: SchedulerLimits, slots: SequenceSlots, state: StateManager, progress: ReportBuilder
    ) -> None:
        self._limits = limits
        self._slots = slots
        self._state = state
        self._progress = progress
        self.proposed: dict[int, list[int]] = {}  # each slot's drafts, until its next step is planned

    def add_decode_rows(self, plan: StepPlan) -> None:
        """Put each sequence's drafts behind its decode row, as far as the step has room."""
        spare_rows = self._limits.chunk_tokens - plan.row_count
        rows = []
        for slot, position, token in plan.decodes.T.tolist():
            sequence = self._slots.sequence_in(slot)
            drafts = self.take(sequence, position, num_known=position + 1, max_count=spare_rows)
            spare_rows -= len(drafts)
            rows.append((slot, position, token))
            for draft_position, draft in enumerate(drafts, position + 1):
                rows.append((slot, draft_position, draft))
        plan.decodes = np.array(rows, np.int64).reshape(-1, 3).T.copy()

    def take(self, sequence: Sequence, start: int, num_known: int, max_count: int) -> list[int]:
        """Allocate and return the drafts that fit after the planned tokens from `start` to `num_known`.

        No sequence is preempted for the sake of drafts.
        """
        drafts = self.proposed.pop(sequence.slot, None)
        if not drafts:
            return []
        last_position = self._limits.last_position(self._slots.max_lengths[sequence.slot], num_known)
        count = min(len(drafts), max_count, last_position - num_known)
        stop = num_known + count
        state = self._state
        if count <= 0 or state.pages.count_missing(sequence, stop) > state.pages.pool.available:
            return []
        if state.recurrent:
            # After a wrong draft the whole chunk is computed again from a backup, so it must be short.
            if num_known - start > PAGE:
                return []
            has_backup = state.recurrent.back_up(sequence)
            if not has_backup:
                return []

        state.trim(sequence, start, num_known)
        state.pages.grow(sequence, stop)
        self._slots.reserve_length(stop + PAGE)
        self._slots.num_computed[sequence.slot] = stop
        self._progress.counts["drafted_tokens"] += count
        return drafts[:count]

    def settle(
        self, plan: StepPlan, row_slots: np.ndarray, new_drafts: dict[int, list[int]]
    ) -> list[Sequence]:
        """Roll back a step's wrong drafts, and keep the new ones. `row_slots` has each new token's slot.

        Returns the sequences whose next tokens must go in a chunk.
        """
        sampled_slots = set(row_slots.tolist())
        self._progress.counts["accepted_tokens"] += len(row_slots) - len(sampled_slots)
        self.proposed |= {slot: drafts for slot, drafts in new_drafts.items() if slot in sampled_slots}
        if self._state.recurrent:
            return self._settle_recurrent_state(plan, sampled_slots, new_drafts)
        # The keys of the right drafts stay, and later tokens overwrite those of the wrong ones.
        self._slots.num_computed[row_slots] = self._slots.num_known[row_slots] - 1
        return []

    def _settle_recurrent_state(
        self, plan: StepPlan, sampled_slots: set[int], new_drafts: dict[int, list[int]]
    ) -> list[Sequence]:
        """Recurrent state cannot be cut back, so a wrong draft takes its sequence to the chunk's start."""
        slots = self._slots
        recurrent = self._state.recurrent
        assert recurrent is not None
        chunk_starts = {prefill.slot: prefill.start for prefill in plan.prefills if prefill.draft_count}
        needing_chunks = []
        for slot in sampled_slots & (chunk_starts.keys() | new_drafts.keys()):
            sequence = slots.sequence_in(slot)
            had_wrong_draft = slots.num_computed[slot] >= slots.num_known[slot]
            recurrent.release_backup(sequence, restore=had_wrong_draft)
            if had_wrong_draft:
                slots.num_computed[slot] = chunk_starts[slot]
            if had_wrong_draft or slot in new_drafts:
                needing_chunks.append(sequence)
        return needing_chunks
