"""A model with `lora=` on one rank. Training and inference share one copy of the base."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor, nn

from loaders.tensors.load import load_weights, push_slices
from loaders.tensors.sources import Source
from parallel.layers import Product
from parallel.placement import Region, Sharded
from zoo.blocks.lora import Factors
from zoo.core.adapters import OWN_ADAPTER
from zoo.kernels.autograd.matrix import FrozenMatrix
from zoo.rank.adapters import fill_slot
from zoo.rank.runtime import load_network
from zoo.rank.trainable import TrainableRuntime
from zoo.training.replicas import all_rows


class LoraRuntime(TrainableRuntime):
    """The master network declares only what is trained: the factors, and the modules to save."""

    def load(self, source: Source) -> None:
        lora, device = self.blueprint.lora, self.mesh.device
        assert lora is not None
        load_network(self.stage.network, self.blueprint, self.stage, source, self.options)
        twins = zip(self.module.modules(), self.stage.network.modules(), strict=True)
        self._copies = {master: cast(Sharded, copy) for master, copy in twins if isinstance(master, Sharded)}
        self._frozen = nn.ModuleList()
        self.blueprint.adapted(self.module)
        self._factors: dict[Any, Factors] = {
            copy: own.adapter
            for own, copy in self._copies.items()
            if isinstance(own, Product) and own.adapter
        }
        for master, copy in list(self._copies.items()):
            keys = {
                form.key for own in master.placements.values() for piece in own.pieces for form in piece.forms
            }
            if keys.isdisjoint(lora.copies):
                _freeze(master, self._copies.pop(master))
                self._frozen.append(copy)
        load_weights(nn.ModuleList(self._copies), source, device)
        for factors in self._factors.values():
            factors.load(lora.source, device)
        if self.blueprint.expert_parallel:
            # A rank with no experts has no factors, but must join each backward sum.
            self.module.embedding.register_forward_hook(lambda _, __, out: out.requires_grad_())

    def refresh(self) -> None:
        dp = self.mesh.dp
        for master, copy in self._copies.items():
            for name in master.placements:
                copy.write(name, all_rows(master.get_parameter(name), dp, copy.weight_dtype))
        pairs = [
            (copy, own.scaled(all_rows(own.down, dp), all_rows(own.up, dp)))
            for copy, own in self._factors.items()
        ]
        fill_slot(self, OWN_ADAPTER, pairs)

    @contextmanager
    def weights(self) -> Iterator[nn.Module]:
        with super().weights() as trained:
            yield nn.ModuleList([self._frozen, trained])

    def lora_change(self, module: nn.Module) -> Tensor | None:
        factors = self._factors.get(module)
        if factors is None:
            return None
        (down, up), *_ = factors.scaled(factors.read("down"), factors.read("up"))
        return up @ down

    def update(self, slices: Mapping[Region, Tensor]) -> None:
        super().update(slices)
        push_slices(self._frozen, slices)


def _freeze(master: Sharded, copy: Sharded) -> None:
    """Have `master` use the weights of `copy`, which then alone declares them."""
    for name in master.placements:
        if isinstance(master, Product) and isinstance(copy, Product) and name == "weight":
            master.borrow(copy, FrozenMatrix)
        else:
            delattr(master, name)
            master.register_buffer(name, copy.read(name), persistent=False)
    master.placements = {}
