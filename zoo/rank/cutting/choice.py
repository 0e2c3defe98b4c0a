"""The call in which the ranks tell rank 0 what they have, and it chooses the cut for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from parallel.communicator import Refusal
from parallel.launch import Rank
from parallel.layer_cut import Costs
from parallel.mesh import Layout, Mesh
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.fit import fitting_cut
from zoo.planning.memories import Hardware, gpu_hardware, host_hardware, memories_of
from zoo.planning.planner import Planner
from zoo.rank.runtime import Runtime


@dataclass(frozen=True)
class ModelToCut:
    blueprint: Blueprint
    options: RankOptions
    draft: Blueprint | None
    is_listed: bool  # whether the blueprint has the caller's own cut, which is then only checked
    is_measured: bool

    def fingerprint(self) -> tuple:
        """What launched ranks must agree on. Their devices and their models are compared later."""
        return self.blueprint.layout, replace(self.options, devices=()), self.is_listed, self.is_measured


def choose_cut(rank: Rank, model: ModelToCut) -> list[int]:
    """How many layers each range gets. Refuses a model that does not fit.

    One rank decides, because hosts with different processors plan slightly different sizes.
    """
    _require_same_devices(rank, model)
    runtime = Runtime(rank, model.blueprint, model.options)  # for its device and its kernels
    world = runtime.mesh.world
    planner = Planner(model.blueprint, model.options, model.draft)
    hardware = world.gather_objects(_hardware(runtime.mesh))
    timings = []
    if model.is_measured:
        from zoo.rank.cutting.timing import time_parts  # only such a load pays for this import

        with runtime.on_device():
            timings = world.gather_objects(time_parts(runtime, planner.parts(world.rank).kinds))

    counts = []
    with world.together():
        if world.rank == 0:
            memories = memories_of(model.options, hardware)
            stage_costs = _stage_costs(model.blueprint.layout, timings) if timings else None
            layout = fitting_cut(planner, memories, model.is_listed, stage_costs)
            counts = [len(layers) for layers in layout.layers]
    return counts


def _require_same_devices(rank: Rank, model: ModelToCut) -> None:
    """`device="auto"` means one thing on a host with a GPU, and another on a host without."""
    world = rank.mesh(model.blueprint.layout, "cpu").world
    first, *others = world.all_gather_objects(list(model.options.devices))
    for number, devices in enumerate(others, 1):
        if devices != first:
            problem = f"rank 0 has the devices {first}, but rank {number} has {devices}"
            advice = "give all of them one list with a device for each rank, as in device=['cuda', 'cpu']"
            raise Refusal(ValueError(f"{problem}; {advice}"))


def _hardware(mesh: Mesh) -> Hardware:
    if mesh.device.type == "cuda":
        return gpu_hardware(mesh.device.index)
    return host_hardware(identity=str(mesh.hosts[mesh.world.rank]))


def _stage_costs(layout: Layout, timings: Sequence[Costs]) -> list[Costs]:
    """A stage is as slow as its slowest rank in any replica, since all replicas share one cut."""
    stage_costs = []
    for stage in range(layout.pp):
        own = [costs for rank, costs in enumerate(timings) if layout.coordinates(rank).pp == stage]
        layers = np.max([costs.layers for costs in own], axis=0).tolist()
        first = max(costs.first for costs in own)
        last = max(costs.last for costs in own)
        stage_costs.append(Costs(layers, first, last))
    return stage_costs
