"""Divides the samples of a step among the replicas, and packs each replica's into micro-batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parallel.launch import ByRank
from parallel.launch.digest import digest
from parallel.mesh import Layout
from zoo.data.samples import SampleReader, listed_samples
from zoo.training.local_step import Failure, LocalStep
from zoo.training.packing import pack
from zoo.training.samples import Group, samples_of
from zoo.training.step import TrainingStep


class Shares:
    """Makes what the ranks get of one call. `step` has all of that but the samples."""

    def __init__(self, step: TrainingStep, reader: SampleReader, token_budget: int, layout: Layout) -> None:
        self.sample_count = 0  # known once the samples have been read
        self._step = step
        self._reader = reader
        self._token_budget = token_budget
        self._layout = layout
        self._items: list[Any] | None = None

    def for_all_ranks(self, samples: Any) -> TrainingStep | ByRank:
        """For a program that makes the call alone, and so reads all samples."""
        layout = self._layout
        groups = self._reader.read(self._listed(samples, may_be_empty=False))
        step = self._with_microbatches(self._packed(groups, layout))
        if layout.dp == 1:
            return step
        steps = [replace(step, microbatches=step.microbatches[dp :: layout.dp]) for dp in range(layout.dp)]
        return ByRank([steps[layout.coordinates(rank).dp] for rank in range(layout.size)])

    def for_local_samples(self, samples: Any, rank: int) -> LocalStep:
        """For the program of `rank`, which has only its replica's samples."""
        empty = LocalStep(self._step, rank, self._token_budget, is_local=True)
        try:
            groups = self._reader.read(self._listed(samples, may_be_empty=True))
        except Exception as error:  # the other replicas must hear of it, or they hang
            return replace(empty, failure=Failure(ValueError(f"on rank {rank}, {_described(error)}")))
        step = self._with_microbatches(self._packed(groups, Layout(pp=self._layout.pp)))
        return replace(empty, step=step, digest=digest(step.microbatches))

    def for_common_samples(self, samples: Any, rank: int) -> LocalStep:
        """For the program of `rank`, which has all replicas' samples. Of the others' it needs the lengths.

        Its replica gets the same micro-batches as from `for_all_ranks`.
        """
        layout = self._layout
        empty = LocalStep(self._step, rank, self._token_budget, is_local=False)
        try:
            items = self._listed(samples, may_be_empty=False)
        except Exception as error:
            return replace(empty, failure=Failure(ValueError(_described(error))))
        places = []  # of each group: the index of its item, and its place among the groups of that
        sizes = []
        for index, item in enumerate(items):
            item_sizes = self._reader.group_sizes(item)
            places += [(index, place) for place in range(len(item_sizes))]
            sizes += item_sizes
        packed = pack(sizes, self._token_budget, layout)

        def indices_of(replica: int) -> list[int]:
            return sorted({places[group][0] for batch in packed[replica :: layout.dp] for group in batch})

        def digest_of(replica: int) -> bytes:
            followed = [self._reader.followed_part(items[index]) for index in indices_of(replica)]
            return digest((sizes, followed))

        replica = layout.coordinates(rank).dp
        groups = {}
        for index in indices_of(replica):
            try:
                for place, group in enumerate(self._reader.groups_of(items[index], index)):
                    groups[index, place] = group
            except Exception as error:
                return replace(empty, failure=Failure(ValueError(_described(error)), index))
        microbatches = [[groups[places[group]] for group in batch] for batch in packed[replica :: layout.dp]]
        return replace(
            empty,
            step=self._with_microbatches(microbatches),
            digest=digest_of(replica),
            next_digest=digest_of((replica + 1) % layout.dp),
        )

    def _listed(self, samples: Any, may_be_empty: bool) -> list[Any]:
        """The samples as a list. They may be an iterator, which gives them only once."""
        if self._items is None:
            self._items = listed_samples(samples)
        if not self._items and not may_be_empty:
            raise ValueError("samples is empty")
        self.sample_count = len(self._items)
        return self._items

    def _packed(self, groups: Sequence[Group], layout: Layout) -> list[list[Group]]:
        packed = pack([group.tokens for group in groups], self._token_budget, layout)
        return [[groups[index] for index in indices] for indices in packed]

    def _with_microbatches(self, microbatches: Sequence[Sequence[Group]]) -> TrainingStep:
        target_count = 0
        for groups in microbatches:
            target_count += sum(int((sample.targets >= 0).sum()) for sample in samples_of(groups))
        loss = replace(self._step.loss, targets=target_count)
        return replace(self._step, microbatches=microbatches, loss=loss)


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
