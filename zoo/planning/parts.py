"""What a rank would hold of each kind of layer, and of the model's ends."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import ceil, prod

import torch
from torch import nn

from loaders.formats.peft.lora import Lora
from loaders.quantized import format_of
from loaders.quantized.layer import Scheme
from parallel.communicator import Communicator
from parallel.layers import Product
from parallel.placement import Placement, Sharded, placed_weights
from zoo.blocks.lora import Factors, adapted_products
from zoo.checkpoint.quantization import multiplies_integers
from zoo.core.rank_options import RankOptions
from zoo.core.state import State, stateful_blocks
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import LayerRange
from zoo.kernels import choose_kernels
from zoo.kernels.interface import Kernels
from zoo.planning.memory import Footprint

MASTER_BYTES = 4

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """What a rank holds of one layer, or of the model's ends: the embedding, the final norm and the head."""

    trained_shapes: tuple[Shape, ...]
    weight_bytes: int
    states: tuple[State, ...]
    footprint: Footprint

    def trained_values(self, dp: int) -> int:
        """FSDP2 divides each weight's rows among the replicas, rounding up."""
        return sum(ceil(shape[0] / dp) * prod(shape[1:]) for shape in self.trained_shapes)


class Parts:
    """Measures a model's parts on a GPU or on a CPU. Layers are many, so it builds only one of each kind."""

    def __init__(self, blueprint: Blueprint, options: RankOptions, on_gpu: bool) -> None:
        self._blueprint = blueprint
        self._multiplies_integers = multiplies_integers(
            blueprint, options.activations, options.any_on_gpu, options.kernels
        )
        self._scheme_of = scheme_finder(blueprint)
        # A GPU keeps weights as they are stored, as the plain kernels do. The CPU's kernels repack them.
        self._kernels = Kernels() if on_gpu else choose_kernels(options.kernels, torch.device("cpu"))
        self.ends = cache(self._measure_ends)
        self.layers = cache(self._measure_layers)

    @cached_property
    def kinds(self) -> tuple[int, ...]:
        """For each layer, the number of the first layer that has the same modules and sizes."""
        first_of_kind: dict[tuple, int] = {}
        kinds = []
        for index, layer in enumerate(self._blueprint.whole.layers):
            description = (self._measure(layer), *map(type, layer.modules()))
            kinds.append(first_of_kind.setdefault(description, index))
        return tuple(kinds)

    def _measure_ends(self, tp: int, tp_rank: int, first: bool, last: bool) -> Part:
        only_ends = LayerRange.of(self._blueprint.family, range(0), first=first, last=last)
        network = self._blueprint.sketch(tp, tp_rank, [only_ends])
        return self._measure(nn.ModuleList([network.embedding, network.final, network.head]))

    def _measure_layers(self, tp: int, tp_rank: int) -> dict[int, Part]:
        """What a rank holds of each kind of layer."""
        no_ends = LayerRange.of(self._blueprint.family, range(0), first=False, last=False)
        kinds = sorted(set(self.kinds))
        ep = Communicator(tp_rank, tp) if self._blueprint.layout.ep > 1 else None
        network = self._blueprint.sketch(tp, tp_rank, [no_ends], only=kinds, ep=ep)
        return {kind: self._measure(network.layers[kind]) for kind in kinds}

    def _measure(self, module: nn.Module) -> Part:
        placed = list(placed_weights(module))
        placements = [placement for _, _, placement in placed]
        trained_shapes = [placement.shape for placement in placements]
        footprint = Footprint.of(module, self._blueprint)

        # Besides its stored weights, a module holds matrices that are derived from them.
        extra_shapes: list[Shape] = []
        for part in module.modules():
            if isinstance(part, Product):
                extra_shapes += part.derived
        if lora := self._blueprint.lora:
            factor_shapes = _factor_shapes(module, lora)
            extra_shapes += 2 * factor_shapes  # the factors are packed for training and for inference
            copied = [placement.shape for placement in placements if _is_copied(placement, lora)]
            trained_shapes = factor_shapes + copied
            trained_count = sum(map(prod, trained_shapes))
            footprint = replace(footprint, weight_count=trained_count, gathered_itemsize=MASTER_BYTES)

        weight_bytes = sum(self._weight_bytes(*weight) for weight in placed)
        weight_bytes += sum(
            self._kernels.packed_bytes(shape, self._blueprint.dtype) for shape in extra_shapes
        )
        states = tuple(block.state for block in stateful_blocks(module).values())
        return Part(tuple(trained_shapes), weight_bytes, states, footprint)

    def _weight_bytes(self, module: Sharded, name: str, placement: Placement) -> int:
        dtype = module.at.dtype
        if not isinstance(module, Product) or name != "weight":
            return prod(placement.shape) * dtype.itemsize
        if self._blueprint.is_quantized and not module.at.precise:
            from zoo.kernels.quantized import planned_bytes

            size = planned_bytes(self._scheme_of, placement, self._kernels, self._multiplies_integers)
            if size is not None:
                return size
        return self._kernels.packed_bytes(placement.shape, dtype)


def scheme_finder(blueprint: Blueprint) -> Callable[[str], Scheme | None]:
    """A function that tells how the weight of a key is quantised, if it is."""
    if not blueprint.quantization:
        return blueprint.schemes.get
    quantized_format = format_of(blueprint.quantization)

    def scheme_of(key: str) -> Scheme | None:
        layer = key.removesuffix(".weight")
        return quantized_format.scheme(layer) if quantized_format.covers(layer) else None

    return scheme_of


def _factor_shapes(module: nn.Module, lora: Lora) -> list[Shape]:
    shapes = []
    for product in adapted_products(module, lora):
        shapes += [placement.shape for placement in Factors(product, lora).placements.values()]
    return shapes


def _is_copied(placement: Placement, lora: Lora) -> bool:
    """Whether the adapter trains a whole copy of this weight, as PEFT's `modules_to_save` asks."""
    return bool(placement.pieces) and placement.pieces[0].forms[0].key in lora.copies
