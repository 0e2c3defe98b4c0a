"""A trainable model's part on one rank."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from loaders.tensors.load import found_slices
from parallel.launch import Rank
from parallel.placement import Region, placed_weights
from zoo.core.interrupts import HeldSignals
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import Network
from zoo.engine.stage import Stage
from zoo.kernels.autograd import Differentiable
from zoo.rank.budget import MemoryReservation
from zoo.rank.runtime import Runtime
from zoo.training.replicas import all_rows, own_rows, replica_rows, unsharded
from zoo.training.trainer import Trainer


class TrainableRuntime(Runtime):
    """Holds float32 master weights. The copy for inference gets its memory when it is first needed."""

    trainer: Trainer

    def __init__(self, rank: Rank, blueprint: Blueprint, options: RankOptions) -> None:
        super().__init__(rank, blueprint, options)
        own = self.stage.kernels
        kernels = Differentiable(lambda _: own, own.exact)
        network = blueprint.build(self.mesh, kernels, trainable=True)
        self.master = replace(self.stage, network=network, kernels=kernels)
        self.stale = True  # whether the copy for inference lags behind
        self._has_copy = False

    @property
    def module(self) -> Network:
        return self.master.network

    def start(self) -> None:
        for group in self.mesh.pp, self.mesh.dp, self.mesh.world:
            group.connect()
        self.trainer = Trainer(self.master, self.blueprint.family)
        super().start()

    def claims(self) -> MemoryReservation:
        plan, weights, optimizer = self.plan, self.trainer.shards.weights, self.trainer.optimizer
        copy = (
            0
            if self._has_copy or self.blueprint.lora
            else plan.weight_bytes - sum(own_rows(weight).nbytes for weight in weights)
        )
        state = sum(own_rows(weight.grad).nbytes for weight in weights if weight.grad is not None)
        state += optimizer.state_bytes if optimizer else 0
        certain = max(copy, 0) + max(plan.state_bytes - state, 0) + plan.working.gathered
        others = super().claims()
        return MemoryReservation(others.certain + certain, others.working - plan.working.gathered)

    def serving(self) -> Stage:
        super().serving()
        if self.stale:
            with HeldSignals():  # even a call that Ctrl-C may end must not leave the copy half built
                self.refresh()
                self.stale, self._has_copy = False, True
        return self.stage

    def refresh(self) -> None:
        """Bring the copy for inference up to date."""
        pairs = zip(placed_weights(self.stage.network), self.trainer.shards.weights, strict=True)
        for (copy, name, _), master in pairs:
            copy.write(name, all_rows(master, self.mesh.dp, copy.weight_dtype))

    def weights_changed(self) -> None:
        self.stale = True
        super().weights_changed()

    @contextmanager
    def weights(self) -> Iterator[nn.Module]:
        if self.mesh.dp.size == 1:
            yield self.module
        else:
            with unsharded(self.module, self.mesh.dp):
                yield self.module

    def update(self, slices: Mapping[Region, Tensor]) -> None:
        dp = self.mesh.dp
        if dp.size == 1:
            super().update(slices)
            return
        self.weights_changed()
        for module, name, placement in placed_weights(self.module):
            if found := found_slices(placement, slices):
                own = own_rows(module.get_parameter(name))
                rows = replica_rows(placement.shape[0], dp.size)[dp.rank]
                whole = torch.zeros(placement.shape, dtype=own.dtype, device=own.device)
                whole[rows.start : rows.stop] = own
                for piece, values in found:
                    piece.view(whole).copy_(values)
                own.copy_(whole[rows.start : rows.stop])
