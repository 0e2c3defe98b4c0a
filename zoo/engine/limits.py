"""The limits within which a replica schedules."""

import math
from dataclasses import dataclass

from zoo.core.groups import PageGroups


@dataclass(frozen=True)
class SchedulerLimits:
    groups: PageGroups
    pages: int
    chunk_tokens: int  # the most tokens in a step
    seats: int  # the most sequences that run at once
    snapshots: int | None = None  # spare slots, if the model has slots
    stages: int = 1
    prefix_cache: bool = True
    stable_length: float = math.inf  # past it, keys depend on the sequence's length
    recomputes: bool = False  # whether growing past it makes earlier keys stale
    # Whether a sequence's next step is planned before its last token is known, which then stays on the ranks.
    lookahead: bool = False
    drafts: bool = False  # whether tokens may come back with guesses at the next ones

    @property
    def slots(self) -> int:
        """One for each seat, one for a captured step's padding, and then the snapshots."""
        return self.seats + 1 + (self.snapshots or 0)
