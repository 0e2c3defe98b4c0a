"""The limits within which a replica schedules."""

import math
from dataclasses import dataclass

from zoo.core.groups import PageGroups


@dataclass(frozen=True)
class SchedulerLimits:
    groups: PageGroups
    pages: int
    chunk_tokens: int  # the most tokens in a step
    sequence_slots: int  # the most sequences that run at once
    snapshots: int | None = None  # the spare state slots, or None if the model has no recurrent state
    stages: int = 1
    prefix_cache: bool = True
    # With some kinds of rotary, the keys of a sequence that is longer than this depend on its length.
    stable_length: float = math.inf
    # Whether a sequence that grows past `stable_length` must compute its earlier keys again.
    recomputes: bool = False
    # Whether a sequence's next step is planned before its last token is known. The ranks keep that token.
    lookahead: bool = False
    # Whether sampled tokens may come back with drafts, which are guesses at the tokens after them.
    has_drafts: bool = False

    @property
    def has_recurrent_state(self) -> bool:
        return self.snapshots is not None

    @property
    def first_snapshot_slot(self) -> int:
        """The state slots begin with one for each sequence slot, and one for a captured step's padding."""
        return self.sequence_slots + 1

    @property
    def state_slots(self) -> int:
        return self.first_snapshot_slot + (self.snapshots or 0)

    @property
    def drafts_end_chunks(self) -> bool:
        """Whether drafts go at the end of a prefill chunk.

        Usually they are extra rows of a decode step, but recurrent state cannot follow such rows.
        """
        return self.has_drafts and self.has_recurrent_state

    def last_position(self, max_length: int, num_known: int) -> int:
        """The position of the last token that a sequence samples before it ends or is computed again."""
        if self.recomputes and num_known <= self.stable_length:
            return int(min(max_length - 1, self.stable_length))
        return int(max_length - 1)
