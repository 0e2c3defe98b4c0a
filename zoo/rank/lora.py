"""One rank's part of a model that is loaded with `lora=`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor, nn

from loaders.tensors.load import load_weights, push_slices
from loaders.tensors.sources import Source
from parallel.layers import Product
from parallel.placement import Region, Sharded
from zoo.blocks.lora import Factors
from zoo.core.adapters import TRAINED_ADAPTER
from zoo.kernels.autograd.matrix import FrozenMatrix
from zoo.rank.adapters import fill_adapter_slot
from zoo.rank.loading import load_stage
from zoo.rank.trainable import TrainableRuntime
from zoo.training.fsdp import all_rows


class LoraRuntime(TrainableRuntime):
    """Training and inference share one copy of the base, which the network for inference holds.

    The master network declares only what is trained: the adapter's factors, and PEFT's modules to save.
    """

    # By each master module that is trained whole, its twin in the network for inference.
    _trained_twins: dict[Sharded, Sharded]
    # The modules of the network for inference whose weights the master network borrows.
    _frozen: nn.ModuleList
    # By each adapted product of the network for inference, the master's factors for it.
    _factors: dict[Any, Factors]

    def load(self, source: Source) -> None:
        lora = self.blueprint.lora
        assert lora is not None
        load_stage(self.stage, self.blueprint, source, self.options)

        # The two networks are paired before the master gains the factors' modules.
        twins = {}
        for master, twin in zip(self.module.modules(), self.stage.network.modules(), strict=True):
            if isinstance(master, Sharded):
                twins[master] = cast(Sharded, twin)
        self.blueprint.adapted(self.module)

        self._trained_twins = {}
        self._frozen = nn.ModuleList()
        self._factors = {}
        for master, twin in twins.items():
            if isinstance(master, Product) and master.adapter:
                self._factors[twin] = master.adapter
            if _checkpoint_keys(master).isdisjoint(lora.copies):
                _borrow_weights(master, twin)
                self._frozen.append(twin)
            else:
                self._trained_twins[master] = twin

        load_weights(nn.ModuleList(self._trained_twins), source, self.mesh.device)
        for factors in self._factors.values():
            factors.load(lora.source, self.mesh.device)

    def refresh(self) -> None:
        dp = self.mesh.copies
        for master, twin in self._trained_twins.items():
            for name in master.placements:
                twin.write(name, all_rows(master.get_parameter(name), dp, twin.weight_dtype))
        adapter = []
        for product, factors in self._factors.items():
            pairs = factors.scaled(all_rows(factors.down, dp), all_rows(factors.up, dp))
            adapter.append((product, pairs))
        fill_adapter_slot(self, TRAINED_ADAPTER, adapter)

    @contextmanager
    def weights(self) -> Iterator[nn.Module]:
        with super().weights() as trained:
            yield nn.ModuleList([self._frozen, trained])

    def lora_change(self, module: nn.Module) -> Tensor | None:
        factors = self._factors.get(module)
        if factors is None:
            return None
        down, up = factors.scaled(factors.read("down"), factors.read("up"))[0]
        return up @ down

    def update(self, slices: Mapping[Region, Tensor]) -> None:
        super().update(slices)
        push_slices(self._frozen, slices)


def _checkpoint_keys(module: Sharded) -> set[str]:
    """The keys of all stored tensors that the module's weights may be made from."""
    keys: set[str] = set()
    for placement in module.placements.values():
        for piece in placement.pieces:
            keys.update(form.key for form in piece.forms)
    return keys


def _borrow_weights(master: Sharded, twin: Sharded) -> None:
    """Have `master` use the weights of `twin` as frozen ones. Only `twin` then declares them."""
    for name in master.placements:
        if isinstance(master, Product) and isinstance(twin, Product) and name == "weight":
            master.borrow(twin, FrozenMatrix)
        else:
            delattr(master, name)
            master.register_buffer(name, twin.read(name), persistent=False)
    master.placements = {}
