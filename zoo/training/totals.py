"""Adds up what the ranks have measured in a training call."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from parallel.communicator import Refusal, first_given
from parallel.mesh import Mesh
from zoo.training.losses import LossTotals

Outputs = dict[int, dict[str, Tensor]]  # the tensors among a loss function's metrics, by the sample's index


class _Sums(NamedTuple):
    """What some ranks have measured, but for the outputs, whose size grows with the number of samples."""

    loss: float
    metrics: dict[str, float]
    # A tensor with a value for each token has one element for a sample with one prediction, and was then
    # summed as a metric. If any sample's tensor of that name has another size, it is no metric.
    tensor_names: set[str]
    failure: Exception | None

    def merged(self, later: "_Sums") -> "_Sums":
        return _Sums(
            self.loss + later.loss,
            sum_by_key(self.metrics, later.metrics),
            self.tensor_names | later.tensor_names,
            first_given(self.failure, later.failure),
        )


def sum_by_key(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    sums = dict(first)
    for key, value in second.items():
        sums[key] = sums[key] + value if key in sums else value
    return sums


def sum_over_replicas(local: LossTotals, mesh: Mesh) -> LossTotals:
    """The totals of the whole call, with this rank's outputs.

    If the loss function failed anywhere, all ranks raise its error.
    """
    tensor_names: set[str] = set()
    for tensors in local.outputs.values():
        tensor_names.update(name for name, tensor in tensors.items() if tensor.numel() != 1)
    local_sums = _Sums(local.loss, dict(local.metrics), tensor_names, local.failure)
    sums = mesh.world.all_reduce_objects(local_sums, _Sums.merged)
    if sums.failure is not None:
        raise Refusal(sums.failure)
    metrics = {name: value for name, value in sums.metrics.items() if name not in sums.tensor_names}
    return LossTotals(sums.loss, metrics=metrics, outputs=local.outputs)


def outputs_on_first_rank(local: Outputs, mesh: Mesh) -> Outputs:
    """The outputs of all replicas on rank 0, and none elsewhere. Every rank must ask."""
    return mesh.world.reduce_objects(local, operator.or_) or {}


def outputs_of_replica(local: Outputs, mesh: Mesh) -> Outputs:
    """The outputs of the samples that this rank has worked on. Every rank must ask."""
    outputs = mesh.replica.all_reduce_objects(local, operator.or_)
    return mesh.cp.all_reduce_objects(outputs, operator.or_)
