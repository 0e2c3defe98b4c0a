"""A step for which each replica has brought its own samples."""

from dataclasses import dataclass, replace

from parallel.communicator import Refusal
from parallel.launch.digest import digest
from parallel.mesh import Mesh
from zoo.training.step import TrainingStep


@dataclass(frozen=True)
class LocalStep:
    """`step` has the micro-batches and the targets of `caller`'s replica, unless it met a `failure`."""

    step: TrainingStep
    caller: int
    failure: Exception | None = None

    def fingerprint(self) -> TrainingStep:
        """What the replicas must agree on."""
        return replace(self.step, microbatches=(), loss=replace(self.step.loss, targets=0))

    def joined(self, mesh: Mesh) -> TrainingStep:
        """The step of all replicas, in which the others have no samples. All ranks must ask at once."""
        step, world = self.step, mesh.world
        with world.together():
            if self.failure is not None:
                raise self.failure
            if self.caller != world.rank:
                raise ValueError("local=True needs every rank to make the call, so none may be in follow()")
        reports = world.all_gather_objects(
            (digest(step.microbatches), len(step.microbatches), step.loss.targets)
        )
        layout = mesh.layout
        firsts = [reports[rank] for rank in layout.group("dp", 0)]
        for rank, report in enumerate(reports):
            if report != firsts[layout.coordinates(rank).dp]:
                raise Refusal(
                    ValueError(f"rank {rank} gave other samples than the first rank of its replica")
                )
        microbatches: list = [()] * (max(count for _, count, _ in firsts) * mesh.dp.size)
        for index, groups in enumerate(step.microbatches):
            microbatches[index * mesh.dp.size + mesh.dp.rank] = groups
        targets = sum(targets for _, _, targets in firsts)
        return replace(step, microbatches=microbatches, loss=replace(step.loss, targets=targets))
