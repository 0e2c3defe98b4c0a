"""Checks that the ranks' GPUs can run a model, and chooses kernels that all of them can run."""

import torch

from parallel.mesh import Mesh
from parallel.transport.cuda import NcclCommunicator, require_unregistered_graphs
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.kernels import Kernels, choose_kernels
from zoo.kernels.gpu import kernels_unless, too_old, triton_fault


def agree_on_kernels(mesh: Mesh, blueprint: Blueprint, options: RankOptions) -> Kernels:
    """Every rank must call this at once. It refuses GPUs that cannot run the model."""
    if not options.on_gpu:
        return choose_kernels(options.kernels, mesh.device, blueprint.exact)
    with mesh.world.together():
        _require_dtype(mesh.device, blueprint.dtype)
        if options.kernels == "torch":
            return Kernels()
        if isinstance(mesh.tp, NcclCommunicator) and mesh.tp.size > 1:
            require_unregistered_graphs()
        local_fault = triton_fault(mesh.device, blueprint.dtype, blueprint.exact)

    # If Triton fails on one rank, all ranks do without it. A capture runs its collectives, so a rank that
    # captured while another did not would wait for ever.
    faults = [fault for fault in mesh.world.all_gather_objects(local_fault) if fault]
    with mesh.world.together():
        return kernels_unless(faults[0] if faults else "", blueprint.exact)


def _require_dtype(device: torch.device, dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        return
    if reason := too_old(device):
        raise ValueError(
            f"the model is in bfloat16, but {reason}; pass dtype='float32', "
            "or dtype='float16' if the model's activations stay within its range"
        )
