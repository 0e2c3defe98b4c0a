"""Keeps each sequence's page tables, and the prefix cache of pages."""

from collections.abc import Iterator

from zoo.core.batch import PAGE, page_count
from zoo.core.groups import PageGroups
from zoo.engine.sequence import Sequence
from zoo.engine.state.pool import Pool


class PageManager:
    """A sequence has a table for each group. Column `i` of it has the page of its `i`-th `PAGE` tokens."""

    def __init__(self, groups: PageGroups, capacity: int) -> None:
        self.groups = groups
        self.pool = Pool(capacity)
        self.new_entries: list[int] = []  # of the tables, in the form of a plan's `new_pages`
        self._windowed_groups = [group for group, window in enumerate(groups.windows) if window]

    @property
    def has_windows(self) -> bool:
        return bool(self._windowed_groups)

    def cached_prefix_lengths(self, sequence: Sequence, max_pages: int) -> Iterator[int]:
        """Each number of pages, up to `max_pages`, after which every group has the pages that it still sees.

        A group with a window may lack earlier pages, so a longer prefix can be usable where a shorter is not.
        """
        groups = self.groups
        cached_from = [0] * len(groups.windows)  # for each group, the column after the last that it lacks
        for column in range(max_pages):
            page_hash = sequence.page_hash(column)
            for group, window in enumerate(groups.windows):
                if (group, page_hash) not in self.pool:
                    if not window:
                        return
                    cached_from[group] = column + 1
            position = (column + 1) * PAGE
            if all(first <= groups.first_page(group, position) for group, first in enumerate(cached_from)):
                yield column + 1

    def start(self, sequence: Sequence, reused_pages: int) -> None:
        """Give the sequence its tables, with the cached pages of one of its `cached_prefix_lengths`."""
        sequence.page_tables = []
        sequence.dropped_pages = []
        sequence.published_pages = reused_pages
        for group in range(len(self.groups.windows)):
            first_column = self.groups.first_page(group, reused_pages * PAGE)
            sequence.dropped_pages.append(first_column)
            sequence.page_tables.append([0] * first_column)
            for column in range(first_column, reused_pages):
                page = self.pool.share((group, sequence.page_hash(column)))
                self._append(sequence, group, page)

    def count_missing(self, sequence: Sequence, stop: int) -> int:
        """The number of pages that `grow` would take."""
        tables = sequence.page_tables
        if not tables:
            return 0
        return (page_count(stop) - len(tables[0])) * len(tables)

    def grow(self, sequence: Sequence, stop: int) -> None:
        """Add pages until the sequence has room for `stop` tokens."""
        for group, table in enumerate(sequence.page_tables):
            while len(table) * PAGE < stop:
                self._append(sequence, group, self.pool.take())

    def hold_images(self, sequence: Sequence) -> None:
        """Give the sequence the pages for its images' keys.

        Sequences with the same images share these pages. Each of them writes the keys before it reads them.
        """
        first_group = len(self.groups.windows)
        for group in range(first_group, first_group + self.groups.image_groups):
            for column in range(page_count(sequence.request.image_rows)):
                key = (group, sequence.prompt.salt, column)
                if key in self.pool:
                    page = self.pool.share(key)
                else:
                    page = self.pool.take()
                    self.pool.publish(page, key)
                sequence.image_pages.append(page)
                self.new_entries += (group, sequence.slot, column, page)

    def publish(self, sequence: Sequence, stop: int) -> None:
        """Offer the full pages before `stop` for reuse. Their tokens must be final and in a plan."""
        for column in range(sequence.published_pages, stop // PAGE):
            for group, table in enumerate(sequence.page_tables):
                if column >= sequence.dropped_pages[group]:
                    self.pool.publish(table[column], (group, sequence.page_hash(column)))
            sequence.published_pages = column + 1

    def trim(self, sequence: Sequence, position: int) -> None:
        """Give back the pages that have left the windows of a query at `position`."""
        for group in self._windowed_groups:
            first_held = sequence.dropped_pages[group]
            first_seen = self.groups.first_page(group, position)
            if first_seen > first_held:
                self.pool.release(sequence.page_tables[group][first_held:first_seen])
                sequence.dropped_pages[group] = first_seen

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.image_pages)
        for table, first_held in zip(sequence.page_tables, sequence.dropped_pages, strict=True):
            # In reverse, so that the end of a prefix is evicted before its start.
            self.pool.release(reversed(table[first_held:]))
        sequence.page_tables = []
        sequence.dropped_pages = []
        sequence.image_pages = []

    def _append(self, sequence: Sequence, group: int, page: int) -> None:
        table = sequence.page_tables[group]
        self.new_entries += (group, sequence.slot, len(table), page)
        table.append(page)
