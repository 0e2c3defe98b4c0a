"""Attention both ways, with a learned bias for each head and each bucket of distances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel.partition import Heads
from parallel.placement import Placement, Sharded
from zoo.blocks.bundle import BundleReader, BundleWriter
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch
from zoo.core.context import Span

_ENTRY = "relative_bias"


class RelativeBias(Sharded):
    """The `[buckets, heads]` table that all layers share. It passes its input on, and the table with it."""

    weight: Tensor

    def __init__(self, at: Scope, heads: Heads, buckets: int) -> None:
        super().__init__(at)
        query, _ = heads.shard(at.tp.size, at.tp.rank)
        self.declare("weight", Placement.of(at.region("weight", buckets, heads.query).narrow(1, query)))
        self.write_entry = BundleWriter(at, _ENTRY, buckets * len(query))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        # The bundle has a row for each token. The rows share their memory until they cross a stage.
        self.write_entry(self.weight.to(x.dtype).flatten().expand(len(x), -1), batch)
        return x


class RelativeAttention(nn.Module):
    """A mixer that adds the `RelativeBias` of an earlier block to its scores. It keeps no cache.

    Half of the buckets are for keys after the query. In each half, the first half is for one distance each,
    and the rest grow geometrically up to `max_distance`.
    """

    host_need = "a bias on attention's scores"

    def __init__(self, heads: Heads, buckets: int, max_distance: int) -> None:
        super().__init__()
        self.scale = heads.size**-0.5
        self.buckets = buckets
        self.max_distance = max_distance
        self.read_entry = BundleReader(_ENTRY)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        dtype = torch.float32 if q.is_cpu else q.dtype  # 16-bit attention is slower on a CPU
        table = self.read_entry(batch)[0].view(self.buckets, -1).to(dtype)
        context = batch.context
        if context is None:
            lengths = batch.sequences.starts.diff().tolist()
            spans = [Span(document, range(length)) for document, length in enumerate(lengths)]
        else:
            lengths = context.lengths
            spans = context.spans
            k, v = context.gather(torch.stack([k, v], 1)).unbind(1)
        longest = max(lengths)
        offsets = torch.arange(1 - longest, longest, device=q.device)
        by_distance = table[self._buckets(offsets)].T.contiguous()
        bias = by_distance.unfold(1, longest, 1).flip(1)  # [heads, query, key]
        queries = _by_head(q, dtype).split([len(span.positions) for span in spans], 2)
        keys = _by_head(k, dtype).split(lengths, 2)
        values = _by_head(v, dtype).split(lengths, 2)
        outputs = []
        for query, (document, positions) in zip(queries, spans, strict=True):
            span_bias = bias[None, :, positions.start : positions.stop, : lengths[document]]
            inputs = query, keys[document], values[document], span_bias
            outputs.append(F.scaled_dot_product_attention(*inputs, scale=self.scale)[0].transpose(0, 1))
        return torch.cat(outputs).to(q.dtype)

    def _buckets(self, offsets: Tensor) -> Tensor:
        """The bucket of each offset, which is a key's position less the query's."""
        half = self.buckets // 2
        near_count = half // 2
        distances = offsets.abs()
        ratios = distances.clamp(min=near_count).float() / near_count
        growth = ratios.log() / math.log(self.max_distance / near_count)
        far_buckets = (near_count + (growth * (half - near_count)).long()).clamp(max=half - 1)
        return torch.where(distances < near_count, distances, far_buckets) + half * (offsets > 0)


def _by_head(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`[tokens, heads, size]` as `[1, heads, tokens, size]`."""
    return x.to(dtype).transpose(0, 1)[None]
