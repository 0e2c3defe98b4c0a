"""The programs that make a run: a single one, or under torchrun one for each rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from parallel.communicator import first_given
from parallel.launch import Ranks, launched_size, start_ranks
from parallel.mesh import Layout
from zoo.api.preparation import check_options, choose_layout
from zoo.core.load_options import LoadOptions
from zoo.training.packing import pack

T = TypeVar("T")


class Programs:
    """All programs must call the methods in the same order. Without `ranks`, this one is alone."""

    def __init__(self, ranks: Ranks | None = None, layout: Layout | None = None) -> None:
        self.rank = ranks.local.index if ranks and ranks.local else 0
        self._ranks = ranks
        self._replica_count = layout.dp if layout else 1
        self._replica = layout.coordinates(self.rank).dp if layout else 0

    def share_of(self, indices: Sequence[int], sizes: Sequence[int]) -> list[int]:
        """Those of some records that this program's replica takes. `sizes` are those of all in the file.

        The shares are about equally large, and keep the records' order.
        """
        if self._replica_count == 1:
            return list(indices)
        chosen_sizes = [sizes[index] for index in indices]
        shares = pack(chosen_sizes, sum(chosen_sizes) + 1, Layout(dp=self._replica_count))
        return [indices[position] for position in shares[self._replica]]

    def merged(self, value: T, merge: Callable[[T, T], T]) -> T:
        """All programs' values, merged in the order of the ranks."""
        return self._ranks.merge_over_callers(value, merge) if self._ranks else value

    def first_of(self, value: Any) -> Any:
        """The value of the first program whose value is not None."""
        return self.merged(value, first_given)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises in any program, all raise. The block must make no call on the ranks."""
        try:
            yield
        except Exception as error:
            self.first_of(error)
            raise
        if failure := self.first_of(None):
            raise failure

    def require_same(self, values: Mapping[str, Any]) -> None:
        """`values` are by what the error calls them."""
        first_values = self.first_of(dict(values))
        with self.together():
            for name, value in values.items():
                if value != first_values[name]:
                    raise ValueError(f"rank {self.rank} and rank 0 differ in {name}; give all ranks the same")


@contextmanager
def joined_programs(options: LoadOptions) -> Iterator[Programs]:
    """Join the other programs now, so that they can share the records before any model is loaded."""
    launched_count = launched_size()
    layout = choose_layout(options, launched_count)
    if launched_count is None or layout.size == 1:
        yield Programs()
        return
    check_options(options)
    with start_ranks(layout.size, timeout=float(options.timeout)) as ranks:
        yield Programs(ranks, layout)
