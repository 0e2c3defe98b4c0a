"""FSDP2 over the replicas. Each replica keeps a range of the rows of every parameter."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel.communicator import Communicator
from parallel.mesh import Mesh
from parallel.placement import placed_weights
from zoo.definition.network import Network
from zoo.training.gradient_injection import inject_gradients


def shard_over_replicas(root: nn.Module, network: Network, mesh: Mesh) -> None:
    """Make an FSDP2 unit of each layer, and one more of the rest of `root`.

    The forward pass of `root` must include the head, whose weights are gathered only while that pass runs.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layers = [network.layers[index] for index in network.local]
    for module in (network.embedding, *layers):
        module.register_forward_hook(partial(_inject_zero_gradients, [module]))
    network.final.register_forward_hook(partial(_inject_zero_gradients, [network.final, network.head]))
    device_mesh = DeviceMesh.from_group(mesh.copies.group, mesh.device.type)

    def make_unit(module: nn.Module, dtype: torch.dtype | None) -> None:
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        unit = fully_shard(module, mesh=device_mesh, mp_policy=policy)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)

    for layer in layers:
        make_unit(layer, _all_gather_dtype(layer))
    outside_layers = nn.ModuleList([network.embedding, network.final, network.head])
    make_unit(root, _all_gather_dtype(outside_layers))


@contextmanager
def reducing_once(root: Any) -> Iterator[None]:
    """Keep the weights and gradients of the block's backward passes whole, and sum the gradients after it."""
    root.set_requires_gradient_sync(False)
    root.set_reshard_after_backward(False)
    try:
        yield
    finally:
        root.set_requires_gradient_sync(True)
        root.set_reshard_after_backward(True)
    collect_gradients(root)


def collect_gradients(root: Any) -> None:
    """Have FSDP2 take the gradients that have reached any unit's whole weights outside a backward pass.

    It does that at the end of every backward pass through `root`, even of one that does no work. Within
    `reducing_once` it adds them up in float32, and otherwise it sums them over the replicas.
    """
    root(torch.zeros((), requires_grad=True)).backward()


def _all_gather_dtype(unit: nn.Module) -> torch.dtype | None:
    """The dtype in which a unit's weights are used, and so may as well be gathered.

    FSDP2 gathers a unit in one dtype, so a single weight that is used in float32 decides for all of them.
    """
    dtypes = [module.at.dtype for module, _, _ in placed_weights(unit)]
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=None)


def _inject_zero_gradients(modules: Sequence[nn.Module], _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """A forward hook that gives every trained parameter of `modules` a gradient.

    All replicas must reduce the gradients of the same parameters, whichever of them their samples have used.
    """
    weights: list[Tensor] = []
    for module in modules:
        weights.extend(weight for weight in module.parameters() if weight.requires_grad)
    zeros = [weight.new_zeros(()).expand(weight.shape) for weight in weights]
    return inject_gradients(output, weights, zeros)


def rows_per_replica(total: int, dp: int) -> int:
    """How many of a parameter's `total` rows FSDP2 gives each replica, for as long as there are rows left."""
    return math.ceil(total / dp)


def replica_rows(total: int, dp: int) -> list[range]:
    """The rows that FSDP2 gives each replica. The last replicas may have fewer, or none."""
    size = rows_per_replica(total, dp)
    rows = range(total)
    return [rows[replica * size : (replica + 1) * size] for replica in range(dp)]


def own_rows(tensor: Tensor) -> Tensor:
    """This replica's rows of a parameter or a gradient. The result shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def all_rows(weight: Tensor, dp: Communicator, dtype: torch.dtype = torch.float32) -> Tensor:
    """A parameter with the rows of all replicas. Every replica must ask."""
    if dp.size == 1:
        return weight.detach().to(dtype)
    row_size = math.prod(weight.shape[1:])
    sizes = [len(rows) * row_size for rows in replica_rows(len(weight), dp.size)]
    local_values = own_rows(weight).flatten().to(dtype)
    return dp.all_gather(local_values, sizes).view(weight.shape)


@contextmanager
def unsharded(network: Network, dp: Communicator) -> Iterator[None]:
    """Put plain parameters with all rows in place of FSDP2's. They are on the CPU, to spare GPU memory."""
    sharded = [(module, name, module.get_parameter(name)) for module, name, _ in placed_weights(network)]
    for module, name, weight in sharded:
        module.register_parameter(name, nn.Parameter(all_rows(weight, dp).cpu()))
    try:
        yield
    finally:
        for module, name, weight in sharded:
            module.register_parameter(name, weight)
