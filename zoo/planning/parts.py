"""What a rank would hold of each kind of layer, and of the model's ends."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod

import torch
from torch import nn

from loaders.formats.peft.lora import Lora
from loaders.quantized import format_of
from loaders.quantized.layer import Scheme
from parallel.communicator import Communicator
from parallel.layers import Product
from parallel.mesh import Layout
from parallel.placement import Placement, Sharded, placed_weights
from zoo.blocks.lora import Factors, adapted_products
from zoo.checkpoint.quantization import multiplies_integers
from zoo.core.rank_options import RankOptions
from zoo.core.state import State, stateful_blocks
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import LayerRange
from zoo.kernels import choose_kernels
from zoo.kernels.interface import Kernels
from zoo.planning.footprint import FLOAT32, Footprint, Weights

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """What a rank holds of one layer, or of the model's ends: the embedding, the final norm and the head."""

    trained: tuple[Placement, ...]  # without their pieces, which differ from layer to layer
    weight_bytes: int  # in the form for inference
    states: tuple[State, ...]
    footprint: Footprint

    def trained_values(self, layout: Layout) -> int:
        return sum(placement.shard_values(layout) for placement in self.trained)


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
        self._layers = cache(self._measure_layers)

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

    @cached_property
    def expert_counts(self) -> set[int]:
        """The numbers of experts that the layers have."""
        layers = self._blueprint.whole.layers
        footprints = [self._measure(layers[kind]).footprint for kind in set(self.kinds)]
        return {block.routed.total for footprint in footprints for block in footprint.blocks} - {0}

    def layers(self, layout: Layout, rank: int) -> dict[int, Part]:
        """What a rank holds of each kind of layer."""
        return self._layers(
            layout.tp, layout.coordinates(rank).tp, layout.ep, self.like_ep_rank(layout, rank)
        )

    def like_ep_rank(self, layout: Layout, rank: int) -> int:
        """The first of the ep ranks that hold as many experts as `rank`. Earlier ones may have one more."""
        ep_rank = layout.ep_rank(rank)
        remainders = [count % layout.ep for count in self.expert_counts]
        return max((remainder for remainder in remainders if remainder <= ep_rank), default=0)

    def _measure_layers(self, tp: int, tp_rank: int, ep: int, ep_rank: int) -> dict[int, Part]:
        no_ends = LayerRange.of(self._blueprint.family, range(0), first=False, last=False)
        kinds = sorted(set(self.kinds))
        network = self._blueprint.sketch(tp, tp_rank, [no_ends], only=kinds, ep=Communicator(ep_rank, ep))
        return {kind: self._measure(network.layers[kind]) for kind in kinds}

    def _measure(self, module: nn.Module) -> Part:
        placed = list(placed_weights(module))
        trained = [placement for _, _, placement in placed]
        dtypes = [self._blueprint.dtype, *(holder.at.dtype for holder, _, _ in placed)]
        gathered_itemsize = max(dtype.itemsize for dtype in dtypes)

        # Besides its stored weights, a module holds matrices that are derived from them.
        extra_shapes: list[Shape] = []
        for part in module.modules():
            if isinstance(part, Product):
                extra_shapes += part.derived
        if lora := self._blueprint.lora:
            factors = _factors(module, lora)
            # The factors are packed for training and for inference.
            extra_shapes += 2 * [factor.shape for factor in factors]
            trained = factors + [placement for placement in trained if _is_copied(placement, lora)]
            gathered_itemsize = FLOAT32

        weight_bytes = sum(self._weight_bytes(*weight) for weight in placed)
        weight_bytes += sum(
            self._kernels.packed_bytes(shape, self._blueprint.dtype) for shape in extra_shapes
        )
        states = tuple(block.state for block in stateful_blocks(module).values())
        expert_values = sum(prod(placement.shape) for placement in trained if placement.of_experts)
        dense_values = sum(prod(placement.shape) for placement in trained) - expert_values
        weights = Weights(dense_values, expert_values)
        footprint = Footprint.of(module, self._blueprint, weights, gathered_itemsize)
        return Part(tuple(map(_without_pieces, trained)), weight_bytes, states, footprint)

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


def _without_pieces(placement: Placement) -> Placement:
    if placement.of_experts:
        return Placement(placement.shape, (), of_experts=True)
    return Placement(placement.folded_shape, ())


def _factors(module: nn.Module, lora: Lora) -> list[Placement]:
    factors: list[Placement] = []
    for product in adapted_products(module, lora):
        factors += Factors(product, lora).placements.values()
    return factors


def _is_copied(placement: Placement, lora: Lora) -> bool:
    """Whether the adapter trains a whole copy of this weight, as PEFT's `modules_to_save` asks."""
    return bool(placement.pieces) and placement.pieces[0].forms[0].key in lora.copies
