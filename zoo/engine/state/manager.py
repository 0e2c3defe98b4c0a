"""All that the scheduler asks about state, whichever kinds the model has."""

from zoo.core.batch import PAGE
from zoo.engine.limits import SchedulerLimits
from zoo.engine.plan import StepPlan
from zoo.engine.sequence import Sequence
from zoo.engine.state.pages import PageManager
from zoo.engine.state.recurrent import StateSlotManager


class StateManager:
    """`known` is always the number of a sequence's tokens that are final."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pages = PageManager(limits.groups, limits.pages)
        self.slots = None if limits.snapshots is None else StateSlotManager(limits)

    def horizon(self, sequence: Sequence, known: int) -> int:
        return known if self.limits.recomputes else len(sequence.prompt.ids)

    def shareable(self, sequence: Sequence, known: int) -> int:
        """How many of its first tokens have the state that any sequence starting with them would have."""
        if not self.limits.prefix_cache or self.horizon(sequence, known) > self.limits.stable_length:
            return 0
        return int(min(known, self.limits.stable_length))

    def reusable(self, sequence: Sequence) -> tuple[int, int]:
        """The pages that a waiting sequence can start after, and how many it could with a snapshot."""
        found = self.pages.prefixes(sequence, self._most_reusable(sequence, len(sequence.tokens)))
        counts = [count for count in found if sequence.prompt.cut_at(count * PAGE) == count * PAGE]
        whole = (
            count for count in reversed(counts) if not self.slots or self.slots.has_snapshot(sequence, count)
        )
        return next(whole, 0), max(counts, default=0)

    def common_pages(self, waiting: Sequence, other: Sequence, known: int, least: int) -> int:
        """How many pages `waiting` could take from `other`, or `least` if that is no more."""
        most = min(self._most_reusable(waiting, len(waiting.tokens)), self._most_reusable(other, known))
        return next(
            (page for page in range(least, most) if waiting.digest(page) != other.digest(page)),
            max(most, least),
        )

    def start(self, sequence: Sequence, known: int, reused: int, matched: int) -> None:
        """Give a newly seated sequence the prefix that `reusable` found."""
        self.pages.start(sequence, reused)
        if self.slots:
            self.slots.start(sequence, reused)
            # Others are likely to begin where this one left the cached pages, and where it ends.
            sequence.cuts = {matched * PAGE, self._most_reusable(sequence, known) * PAGE}

    def chunk_end(self, sequence: Sequence, start: int, stop: int, known: int) -> int:
        """Where to end a chunk that has room to reach `stop`."""
        if self.slots and self.limits.prefix_cache:
            if stop < known and stop - stop % PAGE > start:
                stop -= stop % PAGE
            stop = min([stop, *(cut for cut in sequence.cuts if cut > start)])
        return sequence.prompt.cut_at(stop)

    def trim(self, sequence: Sequence, position: int, known: int) -> None:
        if self.pages.has_windows:
            self.pages.publish(sequence, min(position, self.shareable(sequence, known)))
            self.pages.trim(sequence, position)

    def grow(self, sequence: Sequence, start: int, stop: int, known: int) -> None:
        """Make ready for the tokens from `start` to `stop`. There must be pages enough."""
        self.pages.grow(sequence, stop)
        if self.slots and start % PAGE == 0 and 0 < start <= self.shareable(sequence, known):
            is_kept = start < known and self.slots.has_snapshot(sequence, start // PAGE)
            if not is_kept:
                self.slots.snapshot(sequence, start)

    def publish(self, sequence: Sequence, computed: int, known: int) -> None:
        """Steps run in order, so final tokens can be shared from the step that computes them."""
        stop = min(computed, self.shareable(sequence, known))
        self.pages.publish(sequence, stop)
        if self.slots:
            self.slots.publish(sequence, stop)

    def release(self, sequence: Sequence, computed: int, known: int) -> None:
        self.publish(sequence, computed, known)
        self.pages.release(sequence)
        if self.slots:
            self.slots.settle(sequence, restore=False)

    def hand_over(self, plan: StepPlan) -> None:
        """Move the changes so far into `plan`."""
        plan.pages, self.pages.changes = self.pages.changes, []
        if self.slots:
            plan.slot_copies, self.slots.copies = self.slots.copies, {}

    def _most_reusable(self, sequence: Sequence, known: int) -> int:
        return min(self.shareable(sequence, known), known - 1) // PAGE  # the last token gives the logits
