"""Which waiting sequence starts to run next, and what the ranks are told about it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from zoo.core.batch import PAGE
from zoo.engine.limits import SchedulerLimits
from zoo.engine.plan import Admission
from zoo.engine.sequence import Sequence, WaitingSequences
from zoo.engine.sequence_slots import SequenceSlots
from zoo.engine.state.manager import CachedPrefix, StateManager


class Candidate(NamedTuple):
    sequence: Sequence
    prefix: CachedPrefix


class AdmissionPolicy:
    """Reads the scheduler's slots, state and queues, and changes none of them."""

    def __init__(
        self,
        limits: SchedulerLimits,
        slots: SequenceSlots,
        state: StateManager,
        waiting: WaitingSequences,
        prefilling: Collection[Sequence],
    ) -> None:
        self._limits = limits
        self._slots = slots
        self._state = state
        self._waiting = waiting
        self._prefilling = prefilling

    def next_candidate(self, running_count: int) -> Candidate | None:
        """The first waiting sequence that gains nothing by waiting longer, if there is room for it."""
        if not self._slots.free:
            return None
        available_pages = self._state.pages.pool.available
        for sequence in self._waiting.heads():
            if running_count and available_pages < self._pages_to_admit(sequence, running_count):
                return None
            prefix = self._state.cached_prefix(sequence)
            if not self._is_longer_prefix_coming(sequence, prefix.reusable_pages):
                return Candidate(sequence, prefix)
        return None

    def _pages_to_admit(self, sequence: Sequence, running_count: int) -> int:
        """Its own pages, and the running sequences' next ones. With fewer, it would soon be preempted."""
        groups = self._limits.groups
        chunk_tokens = self._limits.chunk_tokens
        pages = groups.pages_for(len(sequence.tokens), chunk_tokens, sequence.request.image_rows)
        for other in self._prefilling:
            tokens_left = int(self._slots.num_known[other.slot] - self._slots.num_computed[other.slot])
            pages += groups.pages_for(tokens_left, chunk_tokens, other.request.image_rows)
        return pages + running_count * len(groups.windows)

    def _is_longer_prefix_coming(self, sequence: Sequence, reusable_pages: int) -> bool:
        """Whether a running prompt is about to compute more of this sequence's tokens than are cached."""
        for other in self._prefilling:
            num_known = int(self._slots.num_known[other.slot])
            common_pages = self._state.common_pages(sequence, other, num_known, at_least=reusable_pages)
            if common_pages > reusable_pages and self._slots.num_computed[other.slot] <= common_pages * PAGE:
                return True
        return False


def describe_admission(sequence: Sequence, tokens: np.ndarray, has_drafts: bool) -> Admission:
    """What the ranks need to know of a sequence that has just got its slot, and has `tokens` so far."""
    request = sequence.request
    prompt = sequence.prompt
    sampling = request.sampling
    prompt_length = len(prompt.ids)
    needs_history = sampling.has_penalty or sampling.grammar or has_drafts
    needs_stop_ids = sampling.min_tokens or sampling.grammar
    _, sees_no_image = prompt.image_view()
    return Admission(
        slot=sequence.slot,
        sampling=sampling,
        noise_name=request.noise_name,
        history=tokens if needs_history else tokens[:0],
        prompt_length=prompt_length,
        stop_ids=request.stop_ids if needs_stop_ids else (),
        axis_offset=prompt.axes_at(prompt_length)[0] - prompt_length,
        image_rows=request.image_rows,
        sees_no_image=sees_no_image,
        adapter=prompt.adapter,
    )
