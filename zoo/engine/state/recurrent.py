"""Keeps each sequence's recurrent state, and the prefix cache of snapshots of it.

Recurrent state cannot be cut back as a table of pages can. So a prefix is reusable only where a snapshot was
taken, and a wrong draft is undone from a backup. Both are copies in spare state slots.
"""

from zoo.core.batch import PAGE
from zoo.engine.limits import SchedulerLimits
from zoo.engine.sequence import Sequence, Snapshot
from zoo.engine.state.pool import Pool

ZEROS = -1  # as the source of a copy, this clears the target


class StateSlotManager:
    """A sequence's state lies in the state slot that has the number of its sequence slot."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.pool = Pool(limits.snapshots or 0)  # of the spare state slots, numbered from 0
        self.copies: dict[int, int] = {}  # in the form of a plan's `state_copies`
        self._first_spare = limits.first_snapshot_slot

    def has_snapshot(self, sequence: Sequence, pages: int) -> bool:
        """Whether the state after the sequence's first `pages` is cached."""
        return sequence.page_hash(pages - 1) in self.pool

    def start(self, sequence: Sequence, reused_pages: int) -> None:
        """Set the sequence's state to that after its first `reused_pages`."""
        if not reused_pages:
            self._copy(source=ZEROS, target=sequence.slot)
            return
        spare = self.pool.share(sequence.page_hash(reused_pages - 1))
        self._copy(source=self._first_spare + spare, target=sequence.slot)
        self.pool.release([spare])

    def take_snapshot(self, sequence: Sequence, position: int) -> None:
        """Copy its state from before `position` over its unpublished snapshot, or else to a free spare."""
        if sequence.snapshot is not None:
            spare = sequence.snapshot.spare
        elif self.pool.available:
            spare = self.pool.take()
        else:
            return
        self._copy(source=sequence.slot, target=self._first_spare + spare)
        sequence.snapshot = Snapshot(position, spare)

    def publish(self, sequence: Sequence, stop: int) -> None:
        """Release the sequence's snapshot, which stays cached if it lies within the first `stop` tokens."""
        if sequence.snapshot is None:
            return
        position, spare = sequence.snapshot
        sequence.snapshot = None
        if position <= stop:
            self.pool.publish(spare, sequence.page_hash(position // PAGE - 1))
        self.pool.release([spare])

    def back_up(self, sequence: Sequence) -> bool:
        """Copy the sequence's state as it is before the next step. Returns False if there is no room."""
        if self.pool.available:
            sequence.backup = self.pool.take()
            self._copy(source=sequence.slot, target=self._first_spare + sequence.backup)
        return sequence.backup is not None

    def release_backup(self, sequence: Sequence, restore: bool) -> None:
        """Give back the sequence's backup, if it has one. With `restore`, its state goes back to that."""
        if sequence.backup is None:
            return
        if restore:
            self._copy(source=self._first_spare + sequence.backup, target=sequence.slot)
        self.pool.release([sequence.backup])
        sequence.backup = None

    def _copy(self, source: int, target: int) -> None:
        add_state_copy(self.copies, source, target)


def add_state_copy(copies: dict[int, int], source: int, target: int) -> None:
    """A plan's copies are all made at once. If `source` is itself yet to be written, its source is read."""
    copies[target] = copies.get(source, source)
