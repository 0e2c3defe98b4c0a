"""What each rank of a layout would hold, worked out from the config alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from parallel.layers import Product
from parallel.mesh import Layout, Mesh
from parallel.placement import Placement, Sharded, placed_weights
from zoo.blueprint import Blueprint
from zoo.checkpoint import Checkpoint, Name
from zoo.engine.cache import cached_layers
from zoo.kernels import choose_kernels
from zoo.kernels.reference import Kernels
from zoo.settings import is_fp8, one_of, whole_number

_MASTER_BYTES = 4
_STATE_BYTES = 12  # a gradient and AdamW's two moments, in float32


@dataclass(frozen=True)
class RankPlan:
    layers: range
    heads: range
    kv_heads: range
    weight_bytes: int  # the inference form, and the master weights too if trainable
    state_bytes: int  # gradients and AdamW's state, if trainable
    token_bytes: int  # what one token takes in the KV cache, while every layer still sees it

    @property
    def held_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes


@dataclass(frozen=True)
class Plan:
    tp: int
    pp: int
    dp: int
    ranks: list[RankPlan]  # with tp counting fastest, then pp, then dp

    @property
    def peak_bytes(self) -> int:
        """What the fullest rank holds, before its cache and activations."""
        return max(rank.held_bytes for rank in self.ranks)

    def cache_tokens(self, memory: int) -> int:
        """How many tokens one replica could cache if each rank had `memory`."""
        return min(max(memory - rank.held_bytes, 0) // max(rank.token_bytes, 1) for rank in self.ranks)


def plan(
    arch: Name,
    tp: int = 1,
    pp: int = 1,
    *,
    dp: int = 1,
    dtype: str | torch.dtype = "auto",
    task: str = "auto",
    trainable: bool = False,
    device: str = "auto",
    kernels: str = "auto",
    kv_cache_dtype: str | None = None,
    weights: Name | None = None,
    config: Any = None,
    revision: str | None = None,
) -> Plan:
    """What `zoo.load` would put on each rank. It reads no weights, and `device` need not be present."""
    layout = Layout(whole_number("tp", tp), whole_number("pp", pp), whole_number("dp", dp, 1, 2**16))
    checkpoint = Checkpoint(arch, weights=weights, config=config, revision=revision, config_only=True)
    one_of("kernels", kernels, ("auto", "torch"))
    on_gpu = one_of("device", device, ("auto", "cpu", "cuda")) == "cuda"
    on_gpu |= device == "auto" and torch.cuda.is_available()
    planner = Planner(
        checkpoint.blueprint(layout, task, dtype), on_gpu, kernels, trainable, is_fp8(kv_cache_dtype)
    )
    return planner.plan(layout)


class Planner:
    """Plans one model at any layout."""

    def __init__(self, blueprint: Blueprint, on_gpu: bool, kernels: str, trainable: bool, fp8: bool) -> None:
        self.blueprint, self.trainable = blueprint, trainable
        # On a GPU, weights are kept as they are stored.
        self.kernels = Kernels() if on_gpu else choose_kernels(kernels, torch.device("cpu"))
        self.cache_itemsize = 1 if fp8 else blueprint.dtype.itemsize
        self.least_weight_bytes = 1 / 4 if blueprint.quantization else blueprint.dtype.itemsize

    def plan(self, layout: Layout) -> Plan:
        blueprint = self.blueprint.at(layout)
        replica = [
            self._rank(blueprint, Mesh.unconnected(layout, rank)) for rank in range(layout.tp * layout.pp)
        ]
        return Plan(layout.tp, layout.pp, layout.dp, replica * layout.dp)

    def plans(self, ranks: int, replicated: bool = True, most_tp: int = 2**16) -> Iterator[Plan]:
        """Every layout of exactly `ranks` that the model allows, with one replica unless `replicated`."""
        family = self.blueprint.family
        for tp in range(1, min(ranks, family.heads.query, most_tp) + 1):
            for pp in range(1, min(ranks // tp, family.depth) + 1):
                if ranks % (tp * pp) == 0 and (replicated or tp * pp == ranks):
                    try:
                        yield self.plan(Layout(tp, pp, ranks // (tp * pp)))
                    except ValueError:  # another part, such as a vision tower, cannot be split that far
                        continue

    def _rank(self, blueprint: Blueprint, mesh: Mesh) -> RankPlan:
        network = blueprint.build(mesh, self.kernels)
        placed = list(placed_weights(network))
        weight_bytes = sum(self._bytes(*weight) for weight in placed)
        # FSDP2 divides each weight's rows among the replicas, rounding up.
        shapes = [placement.shape for _, _, placement in placed] if self.trainable else []
        trained = sum(-(-shape[0] // mesh.dp.size) * prod(shape[1:]) for shape in shapes)
        specs = [layer.spec for layer in cached_layers(network).values()]
        return RankPlan(
            network.local,
            *blueprint.family.heads.share(mesh.tp.size, mesh.tp.rank),
            weight_bytes + trained * _MASTER_BYTES,
            trained * _STATE_BYTES,
            sum(2 * spec.kv_heads * spec.head_size for spec in specs) * self.cache_itemsize,
        )

    def _bytes(self, module: Sharded, name: str, placement: Placement) -> int:
        dtype, scheme = self.blueprint.dtype, self.blueprint.quantization
        if not isinstance(module, Product) or name != "weight":
            return prod(placement.shape) * dtype.itemsize
        if scheme:
            from zoo.kernels.quantized import planned_bytes

            if (size := planned_bytes(scheme, placement, self.kernels, dtype)) is not None:
                return size
        return self.kernels.packed_bytes(placement.shape, dtype)
