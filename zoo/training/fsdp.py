"""FSDP2 over the ranks that hold copies of a weight. Each of them keeps a range of the weight's rows.

A stack of experts is held as `[experts * outputs, inputs]`, because FSDP2 cuts unevenly only along the first
axis, and a rank may have fewer experts than they have copies.
"""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from parallel.communicator import Communicator
from parallel.mesh import Mesh
from parallel.placement import Placement, Sharded, placed_weights
from parallel.transport.host import SharedCommunicator
from zoo.training.root import RootModule
from zoo.training.unit_gradients import UnitGradients, require_gradient_if_trained

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_Weight = tuple[Sharded, str, Placement]


def is_sharded(placement: Placement, mesh: Mesh) -> bool:
    return placement.copies(mesh).size > 1 and prod(placement.shape) > 0


def kept_rows(placement: Placement, mesh: Mesh) -> range:
    """The rows of the folded weight that this rank keeps."""
    copies = placement.copies(mesh)
    return placement.shard_rows(copies.size, copies.rank)


def kept(placement: Placement, mesh: Mesh) -> Placement:
    """The placement of what this rank keeps of a weight."""
    if not is_sharded(placement, mesh):
        return placement
    rows = kept_rows(placement, mesh)
    pieces = [placement.piece_within(piece, rows) for piece in placement.pieces]
    shape = (len(rows), *placement.folded_shape[1:])
    return Placement(shape, tuple(filter(None, pieces)), trained=placement.trained)


def own_rows(tensor: Tensor) -> Tensor:
    """This rank's rows of a parameter or a gradient. The result shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if _is_distributed(tensor) else tensor


def _is_distributed(tensor: Tensor) -> "TypeGuard[DTensor]":
    """A lone rank never imports `DTensor`, which takes long."""
    return hasattr(tensor, "to_local")


def folded_rows(tensor: Tensor, placement: Placement) -> Tensor:
    """`own_rows`, with a stack folded even if no other rank has a copy of it."""
    rows = own_rows(tensor)
    return rows if rows.dim() == len(placement.folded_shape) else rows.view(placement.folded_shape)


def all_rows(module: Sharded, name: str, mesh: Mesh, dtype: torch.dtype = torch.float32) -> Tensor:
    """A weight as its module declares it. All ranks that hold copies of it must ask."""
    weight = module.get_parameter(name)
    if not _is_distributed(weight):
        return weight.detach().to(dtype)
    placement = module.placements[name]
    copies = placement.copies(mesh)
    row_size = prod(weight.shape[1:])
    sizes = [len(placement.shard_rows(copies.size, index)) * row_size for index in range(copies.size)]
    local_values = own_rows(weight).flatten().to(dtype)
    return copies.all_gather(local_values, sizes).view(placement.shape)


class Units:
    """Makes FSDP2 units of a stage's ends, of each layer's experts, and of the rest of each layer.

    Each parameter must hold just what is `kept` of it. A unit's weights are whole only while it runs, and its
    gradients only until its backward pass has ended.
    """

    def __init__(self, root: RootModule, mesh: Mesh) -> None:
        self._root = root
        self._mesh = mesh
        self._units: list[Any] = []
        groups = [group for group in (mesh.copies, mesh.expert_copies) if group.size > 1]
        if not groups:
            return
        from torch.distributed.device_mesh import DeviceMesh

        self._device_meshes = {
            group: DeviceMesh.from_group(group.group, mesh.device.type) for group in groups
        }
        for layers in root.layers_by_range:
            previous: list[Any] = []
            for layer in layers:
                experts = self._shard_experts(layer)
                units = self._shard(layer, mesh.copies, prefetched=[*experts, *previous])
                previous = units or previous
        root.ends.embedding.register_forward_hook(require_gradient_if_trained)
        # Not every replica runs its tower, so a tower's experts stay with the ends wherever they can.
        if mesh.expert_copies is not mesh.copies:
            self._shard_experts(root.ends)
        # The head's backward pass follows its forward pass at once, so it stays gathered in between.
        self._shard(root.ends, mesh.copies, stays_gathered=True)
        self._make_unit(root, [], groups[0], stays_gathered=True, prefetched=[])
        # FSDP2 settles each unit's dtypes in the first pass, from the weights that are not frozen by then.
        root(torch.zeros((), device=mesh.device))

    def reshard(self) -> None:
        """Free the whole weights that passes without a backward pass have left."""
        for unit in self._units:
            unit.reshard()

    def _shard_experts(self, module: nn.Module) -> list[Any]:
        """A layer's stacks are never called themselves, so their unit is the module that has them."""
        if any(
            isinstance(child, Sharded) and placement.of_experts
            for child in module.children()
            for _, _, placement in placed_weights(child)
        ):
            return self._shard(module, self._mesh.expert_copies)
        return [unit for child in module.children() for unit in self._shard_experts(child)]

    def _shard(
        self,
        module: nn.Module,
        copies: Communicator,
        *,
        stays_gathered: bool = False,
        prefetched: Sequence[Any] = (),
    ) -> list[Any]:
        """Make `module` the unit of its weights that have `copies` and are in no unit yet, if it has any."""
        weights = [
            (holder, name, placement)
            for holder, name, placement in placed_weights(module)
            if placement.copies(self._mesh) is copies
            and is_sharded(placement, self._mesh)
            and not _is_distributed(holder.get_parameter(name))
        ]
        if not weights:
            return []
        for weight in weights:
            self._widen(*weight)
        names = [(holder, name) for holder, name, _ in weights]
        gradients = UnitGradients(names, self._mesh.device, None if stays_gathered else self._sum_gradients)
        module.register_forward_pre_hook(gradients.before_forward)
        module.register_forward_hook(gradients.after_forward, always_call=True)
        return [self._make_unit(module, weights, copies, stays_gathered, prefetched)]

    def _widen(self, module: Sharded, name: str, placement: Placement) -> None:
        """FSDP2 takes a rank's rows from a whole weight. It never reads the other rows, and frees them."""
        parameter = module.get_parameter(name)
        rows = kept_rows(placement, self._mesh)
        whole = parameter.new_empty(placement.folded_shape)
        whole[rows.start : rows.stop] = parameter.detach()
        module.register_parameter(name, nn.Parameter(whole, parameter.requires_grad))

    def _make_unit(
        self,
        module: nn.Module,
        weights: Sequence[_Weight],
        copies: Communicator,
        stays_gathered: bool,
        prefetched: Sequence[Any],
    ) -> Any:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        parameters = {holder.get_parameter(name) for holder, name, _ in weights}
        policy = MixedPrecisionPolicy(_all_gather_dtype(weights), torch.float32, cast_forward_inputs=False)
        unit: Any = fully_shard(
            module,
            mesh=self._device_meshes[copies],
            mp_policy=policy,
            reshard_after_forward=not stays_gathered,
            ignored_params=set(module.parameters()) - parameters,
        )
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        # Unless it is told what to prefetch, FSDP2 takes the unit that ran before. That differs between ranks
        # with experts and without, which would then wait for each other. A unit itself is gathered already.
        unit.set_modules_to_backward_prefetch(list(prefetched) or [unit])
        if isinstance(copies, SharedCommunicator):
            unit.set_custom_all_gather(_AllGather(copies))
            unit.set_custom_reduce_scatter(_ReduceScatter(copies))
        self._units.append(unit)
        return unit

    def _sum_gradients(self) -> None:
        """Have FSDP2 sum the gradients that a unit's whole weights have got outside a backward pass.

        It does that at the end of every backward pass through the root, even of one that does no work.
        """
        self._root(torch.zeros((), device=self._mesh.device, requires_grad=True)).backward()


def _all_gather_dtype(weights: Sequence[_Weight]) -> torch.dtype | None:
    """The dtype in which a unit's weights are used, and so may as well be gathered.

    FSDP2 gathers a unit in one dtype, so a single weight that is used in float32 decides for all of them.
    """
    dtypes = [module.at.dtype for module, _, _ in weights]
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=None)


class _Collective:
    """Takes the place of one of Gloo's collectives in FSDP2, since shared memory is several times faster."""

    def __init__(self, copies: Communicator) -> None:
        self.copies = copies

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        counts = [len(input_tensor)] * self.copies.size
        # FSDP2's buffer takes over the result's memory, which spares a copy of the unit.
        output_tensor.data = self.copies.all_gather_rows(input_tensor, counts)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        counts = [len(output_tensor)] * self.copies.size
        output_tensor.copy_(self.copies.reduce_scatter_rows(input_tensor, counts))
