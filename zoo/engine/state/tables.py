"""What a rank remembers of each seat from one step to the next."""

import numpy as np

from zoo.core.adapters import NO_ADAPTER
from zoo.core.batch import PAGE
from zoo.engine.limits import SchedulerLimits
from zoo.engine.plan import StepPlan


class SlotTables:
    """Arrays on the host, by seat. The seat after the last is `padding`, which has no pages."""

    def __init__(self, limits: SchedulerLimits, strides: list[int], max_length: int) -> None:
        self.padding, rows = limits.seats, limits.seats + 1
        self.tokens = np.zeros((len(limits.groups.windows), rows, -(-max_length // PAGE)), np.int32)
        self.images = np.zeros((limits.groups.image_groups, rows, 1), np.int32)  # widened as images need
        self.image_rows = np.zeros(rows, np.int32)
        self.blind = np.ones(rows, bool)
        self.axis_offsets = np.zeros(rows, np.int64)
        self.adapters = np.full(rows, NO_ADAPTER, np.int64)
        self.has_axes = self.has_adapters = False  # whether any sequence has had an offset, or an adapter
        # No two states of any seats' tables have the same stamp, so a copy knows which of its rows are stale.
        self.stamps = np.zeros(rows, np.int64)
        self._strides, self._clock = np.array(strides, np.int64), 0

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            seat = admission.seat
            self.image_rows[seat], self.blind[seat] = admission.image_rows, admission.blind
            self.axis_offsets[seat] = admission.axis_offset
            self.has_axes |= admission.axis_offset != 0
            self.adapters[seat] = admission.adapter
            self.has_adapters |= admission.adapter != NO_ADAPTER
            while self.images.shape[2] * PAGE < admission.image_rows:
                self.images = np.concatenate([self.images, self.images], 2)
        if not plan.pages:
            return
        groups, seats, places, pages = np.array(plan.pages).reshape(-1, 4).T
        pages = pages * self._strides[groups]
        self._clock += len(self.stamps)
        self.stamps[seats] = self._clock + seats
        if len(self.images) and (own := groups >= len(self.tokens)).any():
            self.images[groups[own] - len(self.tokens), seats[own], places[own]] = pages[own]
            groups, seats, places, pages = groups[~own], seats[~own], places[~own], pages[~own]
        self.tokens[groups, seats, places] = pages


def places_in(tables: np.ndarray, seats: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
    """For each group, where in the cache those seats' rows at `positions` lie."""
    pages, offsets = np.divmod(positions, PAGE)
    return (tables[:, seats, pages] * PAGE + offsets).astype(np.int32, order="C")
