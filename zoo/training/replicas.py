"""FSDP2 over the replicas. Each keeps a run of every parameter's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from parallel.communicator import Communicator
from parallel.mesh import Mesh
from parallel.placement import placed_weights
from zoo.definition.network import Network
from zoo.training.gradient_injection import inject


def shard_over_replicas(root: nn.Module, network: Network, mesh: Mesh) -> None:
    """Make a unit of each layer, and one of the rest of `root`, whose forward pass must include the head."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layers = [network.layers[index] for index in network.local]
    for module in (network.embedding, *layers):
        module.register_forward_hook(partial(_touch, [module]))
    root.register_forward_hook(partial(_touch, [network.final, network.head]))
    replicas = DeviceMesh.from_group(mesh.dp.group, mesh.device.type)
    ends = nn.ModuleList([network.embedding, network.final, network.head])
    for module, own in (*zip(layers, layers, strict=True), (root, ends)):
        # Products would cast their weights anyway. A unit has one type, so a float32 weight decides for all.
        dtypes = [holder.at.dtype for holder, _, _ in placed_weights(own)]
        gathered = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
        unit = fully_shard(module, mesh=replicas, mp_policy=policy)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def _touch(modules: Sequence[nn.Module], _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Give every parameter a gradient. Replicas must reduce the same ones, whichever their samples use."""
    weights = [weight for module in modules for weight in module.parameters() if weight.requires_grad]
    return inject(output, weights, [weight.new_zeros(()).expand(weight.shape) for weight in weights])


def replica_rows(total: int, dp: int) -> list[range]:
    """The rows that FSDP2 gives each replica. The last may have none."""
    size = -(-total // dp)
    return [range(total)[index * size : (index + 1) * size] for index in range(dp)]


def own_rows(tensor: Tensor) -> Tensor:
    """This replica's rows of a parameter or a gradient, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def all_rows(weight: Tensor, dp: Communicator, dtype: torch.dtype = torch.float32) -> Tensor:
    """A parameter with the other replicas' rows. All of them must ask."""
    if dp.size == 1:
        return weight.detach().to(dtype)
    sizes = [len(rows) * prod(weight.shape[1:]) for rows in replica_rows(len(weight), dp.size)]
    return dp.all_gather(own_rows(weight).flatten().to(dtype), sizes).view(weight.shape)


@contextmanager
def unsharded(network: Network, dp: Communicator) -> Iterator[None]:
    """Put plain parameters with all their rows in place of FSDP2's. They are on the CPU, to spare a GPU."""
    sharded = [(module, name, module.get_parameter(name)) for module, name, _ in placed_weights(network)]
    for module, name, weight in sharded:
        module.register_parameter(name, nn.Parameter(all_rows(weight, dp).cpu()))
    try:
        yield
    finally:
        for module, name, weight in sharded:
            module.register_parameter(name, weight)
