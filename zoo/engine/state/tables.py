"""What a rank remembers of each running sequence from one step to the next."""

import numpy as np

from zoo.core.adapters import NO_ADAPTER
from zoo.core.batch import PAGE, page_count
from zoo.engine.limits import SchedulerLimits
from zoo.engine.plan import Admission, StepPlan


class SlotTables:
    """Arrays on the host, by slot. One more slot, which has no pages, pads the rows of a captured step."""

    def __init__(self, limits: SchedulerLimits, strides: list[int], max_length: int) -> None:
        self.padding_slot = limits.sequence_slots
        slot_count = limits.sequence_slots + 1
        groups = limits.groups
        # The page tables, as int32 [groups, slots, columns]. Those of images are widened as needed.
        self.token_pages = np.zeros((len(groups.windows), slot_count, page_count(max_length)), np.int32)
        self.image_pages = np.zeros((groups.image_groups, slot_count, 1), np.int32)
        self._strides = np.array(strides, np.int64)

        # These are from each slot's `Admission`.
        self.image_rows = np.zeros(slot_count, np.int32)
        self.sees_no_image = np.ones(slot_count, bool)
        self.axis_offsets = np.zeros(slot_count, np.int64)
        self.adapters = np.full(slot_count, NO_ADAPTER, np.int64)
        # Whether any sequence so far has had an offset on its axes, or an adapter.
        self.has_axes = False
        self.has_adapters = False

        # A slot gets a new version whenever its page tables change. No version is given twice, even to
        # different slots, so a copy of some slots' tables can tell which of its rows are stale.
        self.versions = np.zeros(slot_count, np.int64)
        self._version_base = 0

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._admit(admission)
        if plan.new_pages:
            self._add_pages(plan.new_pages)

    def _admit(self, admission: Admission) -> None:
        slot = admission.slot
        self.image_rows[slot] = admission.image_rows
        self.sees_no_image[slot] = admission.sees_no_image
        self.axis_offsets[slot] = admission.axis_offset
        self.adapters[slot] = admission.adapter
        self.has_axes |= admission.axis_offset != 0
        self.has_adapters |= admission.adapter != NO_ADAPTER
        while self.image_pages.shape[2] * PAGE < admission.image_rows:
            self.image_pages = np.concatenate([self.image_pages, self.image_pages], 2)

    def _add_pages(self, new_pages: list[int]) -> None:
        entries = np.array(new_pages).reshape(-1, 4).T
        groups, slots, columns, pages = entries
        pages *= self._strides[groups]  # in place, so that `entries` has the result too
        self._version_base += len(self.versions)
        self.versions[slots] = self._version_base + slots

        if len(self.image_pages):
            first_image_group = len(self.token_pages)
            is_of_images = groups >= first_image_group
            if is_of_images.any():
                groups, slots, columns, pages = entries[:, is_of_images]
                self.image_pages[groups - first_image_group, slots, columns] = pages
                groups, slots, columns, pages = entries[:, ~is_of_images]
        self.token_pages[groups, slots, columns] = pages


def cache_places(page_tables: np.ndarray, slots: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
    """For each group, where in the cache the rows at `positions` of those slots' sequences lie."""
    columns, offsets = np.divmod(positions, PAGE)
    places = page_tables[:, slots, columns] * PAGE + offsets
    return places.astype(np.int32, order="C")
