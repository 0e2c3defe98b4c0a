"""How blocks with different windows and shapes share one pool of pages."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from zoo.core.batch import PAGE, page_count
from zoo.core.state import Paged

_MAX_GROUPS = 12  # each group costs the scheduler a page table for every sequence


@dataclass(frozen=True)
class PageGroups:
    """A page holds `PAGE` rows for one group, which is a few blocks of each stage with one window and shape.

    A sequence has a page table for each group. All pages have the same size, so one that a windowed group
    no longer sees can serve any other. The groups of images' keys are numbered after those of tokens.
    """

    windows: tuple[int | None, ...]  # for each group of tokens
    image_groups: int = 0
    # By a block's name: its group, and its index among the blocks that its stage has in that group.
    places: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def arrange(cls, stages: Sequence[Mapping[str, Paged]]) -> "PageGroups":
        """Group a model's blocks. `stages` has the pages that each stage holds, by the blocks' names."""
        kinds_by_stage = [_kinds_of_blocks(stage) for stage in stages]
        block_counts: Counter[Paged] = Counter()  # the most blocks of each kind on any one stage
        for kinds in kinds_by_stage:
            block_counts |= Counter(kinds.values())
        if not block_counts:
            return cls(windows=())

        page_size = _best_page_size(block_counts)
        group_kinds = _kinds_of_groups(block_counts, page_size)
        places = {}
        for kinds in kinds_by_stage:
            placed_counts: Counter[Paged] = Counter()
            for name, kind in kinds.items():
                blocks_per_group = page_size // kind.page_size
                group_of_kind, index_in_group = divmod(placed_counts[kind], blocks_per_group)
                places[name] = (group_kinds.index(kind) + group_of_kind, index_in_group)
                placed_counts[kind] += 1
        windows = tuple(kind.window for kind in group_kinds if not kind.of_images)
        return cls(windows, image_groups=len(group_kinds) - len(windows), places=places)

    def first_page(self, group: int, position: int) -> int:
        """The first column of the group's page table that a query at `position` sees."""
        window = self.windows[group]
        return max(position - window + 1, 0) // PAGE if window else 0

    def pages_for(self, length: int, chunk: int, image_rows: int = 0) -> int:
        """The most pages that a sequence holds on its way to `length`, in chunks of up to `chunk` tokens."""
        full_table = page_count(length)
        pages = self.image_groups * page_count(image_rows)
        for window in self.windows:
            if window:
                # A chunk and its window may start and end in the middle of a page.
                pages += min(full_table, (window + chunk) // PAGE + 2)
            else:
                pages += full_table
        return pages


def _kinds_of_blocks(stage: Mapping[str, Paged]) -> dict[str, Paged]:
    """Blocks are of one kind if their pages differ in no more than the name that they are shared as."""
    return {name: replace(pages, shared_as=None) for name, pages in stage.items()}


def _kinds_of_groups(block_counts: Counter[Paged], page_size: int) -> list[Paged]:
    """The kind of each group, if a page has room for `page_size` values. The images' groups come last."""
    group_kinds = []
    for kind, block_count in block_counts.items():
        blocks_per_group = page_size // kind.page_size
        group_kinds += [kind] * math.ceil(block_count / blocks_per_group)
    return sorted(group_kinds, key=lambda kind: kind.of_images)


def _best_page_size(block_counts: Counter[Paged]) -> int:
    """The size that wastes least room without making too many groups. In a tie, the largest one wins."""
    least_size = max(kind.page_size for kind in block_counts)
    max_groups = max(_MAX_GROUPS, len(block_counts))
    total_sizes = {}  # for each size that is allowed, that of one page of every group
    for kind, block_count in block_counts.items():
        for blocks_per_group in range(1, block_count + 1):
            size = kind.page_size * blocks_per_group
            if size >= least_size:
                group_count = len(_kinds_of_groups(block_counts, size))
                if group_count <= max_groups:
                    total_sizes[size] = size * group_count
    return min(total_sizes, key=lambda size: (total_sizes[size], -size))
