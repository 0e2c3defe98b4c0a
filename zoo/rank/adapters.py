"""Adding and removing the LoRA adapters that a rank's inference can choose among."""

from torch import Tensor

from loaders.formats.peft.lora import Lora
from parallel.layers import Product
from zoo.blocks.lora import Factors, LiveAdapters, adapted_products
from zoo.rank.captures import recapture_steps
from zoo.rank.runtime import Runtime

# A product, with the (down, up) pairs of factors that an adapter has for it.
ProductFactors = tuple[Product, list[tuple[Tensor, Tensor]]]


def add(runtime: Runtime, slot: int, lora: Lora) -> None:
    """Load an adapter into an adapter slot. If any rank cannot read it, no rank changes."""
    loaded: list[ProductFactors] = []
    with runtime.mesh.world.together():
        for product in adapted_products(runtime.stage.network, lora):
            factors = Factors(product, lora)
            factors.load(lora.source, runtime.mesh.device)
            pairs = factors.scaled(factors.read("down"), factors.read("up"))
            loaded.append((product, pairs))
    fill_adapter_slot(runtime, slot, loaded)
    recapture_steps(runtime)


def remove(runtime: Runtime, slot: int) -> None:
    runtime.adapter_slots.discard(slot)
    for product in _products_with_adapters(runtime):
        product.adapter.factors.pop(slot, None)
        if not product.adapter.factors:
            product.adapter = None
    _restack(runtime)
    recapture_steps(runtime)


def fill_adapter_slot(runtime: Runtime, slot: int, factors: list[ProductFactors]) -> None:
    runtime.adapter_slots.add(slot)
    for product, pairs in factors:
        if not product.adapter:
            product.adapter = LiveAdapters(product.at)  # type: ignore[arg-type]
        dtype = product.at.dtype
        product.adapter.factors[slot] = [(down.to(dtype), up.to(dtype, copy=True)) for down, up in pairs]
    _restack(runtime)


def _products_with_adapters(runtime: Runtime) -> list[Product]:
    modules = runtime.stage.network.modules()
    return [module for module in modules if isinstance(module, Product) and module.adapter]


def _restack(runtime: Runtime) -> None:
    """Rebuild each product's stack of all adapters' factors, which a batch with several adapters reads."""
    for product in _products_with_adapters(runtime):
        product.adapter.restack(max(runtime.adapter_slots) + 1)
