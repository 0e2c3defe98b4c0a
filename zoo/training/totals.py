"""Adds up what the ranks have measured in a training call."""

from parallel.communicator import Refusal
from parallel.mesh import Mesh
from zoo.training.losses import LossTotals


def sum_over_replicas(local: LossTotals, mesh: Mesh) -> LossTotals:
    """The totals of the whole call. If the loss function failed anywhere, all ranks raise its error."""
    layout = mesh.layout
    totals = LossTotals()
    for rank, rank_totals in enumerate(mesh.world.all_gather_objects(local)):
        if rank_totals.failure is not None:
            raise Refusal(rank_totals.failure)
        totals.loss += rank_totals.loss
        for name, value in rank_totals.metrics.items():
            totals.metrics[name] += value
        replica = layout.coordinates(rank).dp
        for index, tensors in rank_totals.outputs.items():
            totals.outputs[replica, index] = tensors
    # A tensor with a value for each token has one element for a sample with one prediction, and was then
    # summed as a metric. If any sample's tensor of that name has another size, it is no metric.
    for tensors in totals.outputs.values():
        for name, tensor in tensors.items():
            if tensor.numel() != 1:
                totals.metrics.pop(name, None)
    return totals
