"""The adapters that a rank's inference can choose among."""

from torch import Tensor

from loaders.formats.peft.lora import Lora
from parallel.layers import Product
from zoo.blocks.lora import Factors, LiveAdapters, adapted_products
from zoo.rank.captures import renew_steps
from zoo.rank.runtime import Runtime


def add(runtime: Runtime, slot: int, lora: Lora) -> None:
    loaded = []
    with runtime.mesh.world.together():
        for product in adapted_products(runtime.stage.network, lora):
            (factors := Factors(product, lora)).load(lora.source, runtime.mesh.device)
            loaded.append((product, factors.scaled(factors.read("down"), factors.read("up"))))
    fill_slot(runtime, slot, loaded)
    renew_steps(runtime)


def remove(runtime: Runtime, slot: int) -> None:
    runtime.adapter_slots.discard(slot)
    for product in _adapted(runtime):
        product.adapter.factors.pop(slot, None)
        product.adapter = product.adapter if product.adapter.factors else None
    _restack(runtime)
    renew_steps(runtime)


def fill_slot(
    runtime: Runtime, slot: int, factors: list[tuple[Product, list[tuple[Tensor, Tensor]]]]
) -> None:
    runtime.adapter_slots.add(slot)
    for product, pairs in factors:
        product.adapter, dtype = product.adapter or LiveAdapters(product.at), product.at.dtype  # type: ignore[arg-type]
        product.adapter.factors[slot] = [(down.to(dtype), up.to(dtype, copy=True)) for down, up in pairs]
    _restack(runtime)


def _adapted(runtime: Runtime) -> list[Product]:
    return [own for own in runtime.stage.network.modules() if isinstance(own, Product) and own.adapter]


def _restack(runtime: Runtime) -> None:
    for product in _adapted(runtime):
        product.adapter.restack(max(runtime.adapter_slots) + 1)
