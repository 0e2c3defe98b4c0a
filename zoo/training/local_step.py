"""A step of launched ranks, for which each rank's program has read only the samples of its replica."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from parallel.communicator import Refusal, first_given
from parallel.mesh import Layout, Mesh
from zoo.training.packing import pack
from zoo.training.samples import Group
from zoo.training.step import TrainingStep
from zoo.training.totals import Outputs


class Failure(NamedTuple):
    """An error that every rank must raise, unless an earlier sample has one too."""

    error: Exception
    sample_index: int = 0


class _Summary(NamedTuple):
    """What some ranks have brought."""

    microbatch_count: int  # the most of any replica
    target_count: int
    failure: Failure | None

    def merged(self, later: "_Summary") -> "_Summary":
        failures = [failure for failure in (self.failure, later.failure) if failure is not None]
        return _Summary(
            max(self.microbatch_count, later.microbatch_count),
            self.target_count + later.target_count,
            min(failures, key=lambda failure: failure.sample_index, default=None),
        )


@dataclass(frozen=True)
class LocalStep:
    """`step` has the micro-batches and the count of targets of the replica of the rank `caller`.

    Under `local=True` each replica's programs have samples of their own. Otherwise all have one list, and
    each also digests the next replica's part of it, so that two programs vouch for every sample.
    """

    step: TrainingStep
    caller: int
    token_budget: int
    is_local: bool
    digest: bytes = b""  # of this replica's samples
    next_digest: bytes = b""
    failure: Failure | None = None  # that the program met while it read its samples
    # The call's result is rank 0's for every program. So under `local=True`, a rank leaves its outputs here.
    outputs: Outputs = field(default_factory=dict)

    def fingerprint(self) -> tuple[TrainingStep, int, bool]:
        """The part of the call that all replicas must agree on, which is everything but the samples."""
        loss = replace(self.step.loss, targets=0)
        token_budget = 0 if self.is_local else self.token_budget
        return replace(self.step, microbatches=(), loss=loss), token_budget, self.is_local

    def joined(self, mesh: Mesh) -> TrainingStep:
        """The step with all replicas' count of targets, and as many micro-batches as theirs.

        Every rank must ask.
        """
        disagreement = self._disagreement(mesh)
        is_first_of_replica = mesh.replica.rank == 0 and mesh.cp.rank == 0
        local_summary = _Summary(
            len(self.step.microbatches),
            self.step.loss.targets if is_first_of_replica else 0,
            first_given(self.failure, disagreement),
        )
        summary = mesh.world.all_reduce_objects(local_summary, _Summary.merged)
        if summary.failure is not None:
            raise Refusal(summary.failure.error)
        loss = replace(self.step.loss, targets=summary.target_count)
        return replace(self.step, microbatches=self._spread_over(summary.microbatch_count), loss=loss)

    def _disagreement(self, mesh: Mesh) -> Failure | None:
        """Compare this program's samples with those of the programs that must have the same."""
        rank = mesh.world.rank
        digests = (self.digest, self.next_digest) if self.failure is None else None
        first_digests = mesh.replica.all_reduce_objects(digests, first_given)
        first_digests = mesh.cp.all_reduce_objects(first_digests, first_given)
        expected_digest = None
        if not self.is_local:
            mesh.dp.post(digests and self.next_digest, (mesh.dp.rank + 1) % mesh.dp.size)
            expected_digest = mesh.dp.fetch((mesh.dp.rank - 1) % mesh.dp.size)

        if self.caller != rank:
            message = "local=True needs every rank to make the call, so none may be in follow()"
        elif digests != first_digests:
            message = f"rank {rank} gave other samples than the first rank of its replica"
        elif expected_digest not in (None, self.digest):
            other = mesh.layout.group("dp", rank)[mesh.dp.rank - 1]
            message = (
                f"the ranks made different calls: rank {rank} gave other samples than rank {other}. "
                "Give all the same samples, or pass local=True"
            )
        else:
            return None
        return Failure(ValueError(message))

    def _spread_over(self, count: int) -> Sequence[Sequence[Group]]:
        """The replicas run in step, so one that needs fewer micro-batches than another makes them smaller."""
        microbatches = list(self.step.microbatches)
        if len(microbatches) == count:
            return microbatches
        groups = [group for microbatch in microbatches for group in microbatch]
        packed = pack([group.tokens for group in groups], self.token_budget, Layout(), least=count)
        if len(packed) > count:
            return microbatches + [()] * (count - len(microbatches))
        return [[groups[index] for index in indices] for indices in packed]
