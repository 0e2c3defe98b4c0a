"""The slots of each sequence, and snapshots of them.

A slot cannot be cut back as a table of pages can. So a prefix is reusable only where a snapshot was taken.
"""

from zoo.core.batch import PAGE
from zoo.engine.limits import SchedulerLimits
from zoo.engine.sequence import Sequence
from zoo.engine.state.pool import Pool

ZEROS = -1  # as the source of a copy


class StateSlotManager:
    """`copies` collects the source of each slot that changes. They are all made at once, before a step."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.pool = Pool(limits.snapshots or 0)
        self.copies: dict[int, int] = {}
        self._first_snapshot = limits.slots - self.pool.capacity

    def has_snapshot(self, sequence: Sequence, pages: int) -> bool:
        return sequence.digest(pages - 1) in self.pool

    def start(self, sequence: Sequence, reused: int) -> None:
        """Set its slot to the state after `reused` pages."""
        if not reused:
            self._copy(ZEROS, sequence.seat)
            return
        spare = self.pool.share(sequence.digest(reused - 1))
        self._copy(self._first_snapshot + spare, sequence.seat)
        self.pool.release([spare])

    def snapshot(self, sequence: Sequence, position: int) -> None:
        """Keep its state before `position`, in place of its unpublished snapshot, if there is room."""
        if sequence.snapshot is None and not self.pool.available:
            return
        spare = self.pool.take() if sequence.snapshot is None else sequence.snapshot[1]
        self._copy(sequence.seat, self._first_snapshot + spare)
        sequence.snapshot = (position, spare)

    def publish(self, sequence: Sequence, stop: int) -> None:
        """Let go of its snapshot, and offer it to others if it lies within the first `stop` tokens."""
        if sequence.snapshot is not None:
            (position, spare), sequence.snapshot = sequence.snapshot, None
            if position <= stop:
                self.pool.publish(spare, sequence.digest(position // PAGE - 1))
            self.pool.release([spare])

    def back_up(self, sequence: Sequence) -> bool:
        """Keep its state as it is before the next step, for `settle`. False if there is no room."""
        if self.pool.available:
            sequence.backup = self.pool.take()
            self._copy(sequence.seat, self._first_snapshot + sequence.backup)
        return sequence.backup is not None

    def settle(self, sequence: Sequence, restore: bool) -> None:
        if (spare := sequence.backup) is not None:
            if restore:
                self._copy(self._first_snapshot + spare, sequence.seat)
            self.pool.release([spare])
            sequence.backup = None

    def _copy(self, source: int, target: int) -> None:
        self.copies[target] = self.copies.get(source, source)
