"""A step with `local=True`, for which each replica's own program has brought the replica's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from parallel.communicator import Refusal
from parallel.launch.digest import digest
from parallel.mesh import Mesh
from zoo.training.samples import Group
from zoo.training.step import TrainingStep


class _SampleSummary(NamedTuple):
    """What one rank tells the others about its samples."""

    digest: bytes
    microbatch_count: int
    target_count: int


@dataclass(frozen=True)
class LocalStep:
    """`step` has the micro-batches and the count of targets of the replica of the rank `caller`.

    `failure` is the error that the caller met while it read its samples, which every rank must then raise.
    """

    step: TrainingStep
    caller: int
    failure: Exception | None = None

    def fingerprint(self) -> TrainingStep:
        """The part of the call that all replicas must agree on, which is everything but the samples."""
        loss = replace(self.step.loss, targets=0)
        return replace(self.step, microbatches=(), loss=loss)

    def joined(self, mesh: Mesh) -> TrainingStep:
        """The step of all replicas, with the other replicas' micro-batches empty. Every rank must ask."""
        with mesh.world.together():
            if self.failure is not None:
                raise self.failure
            if self.caller != mesh.world.rank:
                raise ValueError("local=True needs every rank to make the call, so none may be in follow()")
        summaries = self._summaries_by_replica(mesh)

        # The replicas take a step's micro-batches in turn, and each of them must run equally many.
        count_per_replica = max(summary.microbatch_count for summary in summaries)
        microbatches: list[Sequence[Group]] = [()] * (count_per_replica * mesh.dp.size)
        for index, groups in enumerate(self.step.microbatches):
            microbatches[index * mesh.dp.size + mesh.dp.rank] = groups
        loss = replace(self.step.loss, targets=sum(summary.target_count for summary in summaries))
        return replace(self.step, microbatches=microbatches, loss=loss)

    def _summaries_by_replica(self, mesh: Mesh) -> list[_SampleSummary]:
        """Refuses the step unless all ranks of each replica have brought the same samples."""
        step = self.step
        layout = mesh.layout
        local_summary = _SampleSummary(digest(step.microbatches), len(step.microbatches), step.loss.targets)
        by_rank = mesh.world.all_gather_objects(local_summary)
        by_replica = [by_rank[first_rank] for first_rank in layout.group("dp", 0)]
        for rank, summary in enumerate(by_rank):
            if summary != by_replica[layout.coordinates(rank).dp]:
                message = f"rank {rank} gave other samples than the first rank of its replica"
                raise Refusal(ValueError(message))
        return by_replica
