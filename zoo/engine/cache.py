"""A rank's KV cache, and the attention back end that uses it."""

from math import prod

import torch
from torch import Tensor, nn

from zoo.blocks.scope import Scope
from zoo.engine.batch import Batch
from zoo.engine.groups import CacheGroups
from zoo.kernels.attention import FP8, PAGE, AttentionSpec, LayerCache, to_fp8
from zoo.kernels.cpu.memory import huge_pages


class CachedAttention(nn.Module):
    """Attends through the cache if the batch has pages, and within the batch if not."""

    def __init__(self, at: Scope, spec: AttentionSpec) -> None:
        super().__init__()
        self.kernels, self.spec, self.layer = at.kernels, spec, at.layer
        self.scales: Tensor | None = None  # for keys and values, if the cache is FP8
        self.cache: LayerCache | None = None
        self.group = 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        if batch.tables is None or batch.slots is None or self.cache is None:
            if self.scales is not None:
                # Scoring sees what generation would read back from the cache.
                pairs = zip((k, v), self.scales, strict=True)
                k, v = ((to_fp8(x, scale).float() * scale).to(x.dtype) for x, scale in pairs)
            return self.kernels.packed_attention(q, k, v, self.spec, batch.sequences)
        self.kernels.write_cache(k, v, self.cache, batch.slots[self.group])
        return self.kernels.paged_attention(
            q, self.cache, batch.tables[self.group], self.spec, batch.sequences
        )


def cached_layers(network: nn.Module) -> dict[int, CachedAttention]:
    """The attention of each local layer that has one, by the layer's index."""
    found = (module for module in network.modules() if isinstance(module, CachedAttention))
    return {module.layer: module for module in found if module.layer is not None}


class KVCache:
    """The pages of this stage's layers. They take no memory until `allocate`."""

    def __init__(self, network: nn.Module, groups: CacheGroups, dtype: torch.dtype, fp8: bool) -> None:
        self.layers, self.groups = cached_layers(network), groups
        self.dtype = FP8 if fp8 else dtype
        shapes = {(layer.spec.kv_heads, PAGE * layer.spec.head_size) for layer in self.layers.values()}
        if len(shapes) > 1:
            raise ValueError(f"layers with different KV shapes cannot share the cache: {sorted(shapes)}")
        self.shape = shapes.pop() if shapes else (1, 1)
        self.depth = max((groups.places[index][1] + 1 for index in self.layers), default=1)
        self.page_bytes = 2 * self.depth * prod(self.shape) * self.dtype.itemsize
        self.storage: Tensor | None = None

    def allocate(self, pages: int, device: torch.device) -> None:
        shape = (self.depth, 2, pages, *self.shape)
        if device.type == "cpu":
            # A map of its own goes back to the system when released, which the heap does not promise.
            self.storage = torch.frombuffer(huge_pages(pages * self.page_bytes), dtype=self.dtype).view(shape)
        else:
            self.storage = torch.empty(shape, dtype=self.dtype, device=device)
        unit = torch.ones(2, device=device)
        for index, layer in self.layers.items():
            layer.group, place = self.groups.places[index]
            keys, values = self.storage[place]
            layer.cache = LayerCache(keys, values, unit if layer.scales is None else layer.scales)

    def release(self) -> None:
        self.storage = None
        for layer in self.layers.values():
            layer.cache = None
