"""The two forms of latent attention, and the choice between them.

Absorbed, queries meet the latents themselves: nothing is done for each key, but each pair costs more.
Expanded, the latents become ordinary heads, which pays where many queries share the keys.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.blocks.attention.mixers import attention_spec
from zoo.blocks.latent.cache import LatentCache
from zoo.blocks.latent.projections import LatentSizes, UpProjection
from zoo.blocks.scope import Scope
from zoo.core.batch import PAGE, Batch, Chunk, Sequences, upload
from zoo.kernels.attention import LayerCache
from zoo.kernels.latent import Latents, merged

_EXPANDED_KEYS = 2048  # at a time, which keeps memory from growing with the context


class _Run(NamedTuple):
    """Successive sequences that take one form."""

    form: str
    rows: slice
    members: slice
    sequences: Sequences
    length: int  # of the first


class LatentMixer(nn.Module):
    """Takes what `LatentProjections` gives. A sequence no longer than `budget` has all its tokens chosen."""

    def __init__(self, at: Scope, sizes: LatentSizes, scale: float, budget: int | None = None) -> None:
        super().__init__()
        self.kernels, self.sizes, self.budget = at.kernels, sizes, budget or math.inf
        self.up = UpProjection(at / "kv_b_proj", sizes)
        self.cache = LatentCache(at, sizes.rank + sizes.rotary)
        self.spec = attention_spec(at, sizes.of(max(sizes.plain + sizes.rotary, sizes.value)), scale=scale)

    def forward(
        self, plain: Tensor, rotated: Tensor, new: Tensor, chosen: Tensor | None, batch: Batch
    ) -> Tensor:
        latents = self.cache(new, batch)
        if self.kernels.exact:  # the forms round differently
            return self._absorbed(plain, rotated, latents, chosen)
        if latents.tables is None:
            if latents.sequences.longest_query <= self.budget:
                return self._whole(plain, rotated, new, latents.sequences)
            return self._absorbed(plain, rotated, latents, chosen)
        if not batch.chunks or (self.up.adapter is not None and isinstance(batch.adapters, Tensor)):
            return self._absorbed(plain, rotated, latents, chosen)
        if (key := (LatentMixer, self.sizes, self.budget)) not in batch.memo:
            batch.memo[key] = list(self._runs(batch, latents.sequences))
        outs = []
        for form, rows, members, sequences, length in batch.memo[key]:
            q, own = (plain[rows], rotated[rows]), Latents(latents.rows, sequences, latents.tables[members])
            if form == "whole":
                outs.append(self._whole(*q, new[rows], sequences))
            elif form == "continued":
                outs.append(self._continued(*q, own, length))
            else:
                outs.append(self._absorbed(*q, own, None if chosen is None else chosen[rows]))
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def _form(self, chunk: Chunk) -> str:
        sizes = self.sizes
        if chunk.stop > self.budget:
            return "absorbed"
        if chunk.start == 0:
            return "whole"
        saved = len(chunk.ids) * (2 * sizes.rank + sizes.rotary - 2 * self.spec.head_size)
        return "continued" if saved > sizes.rank * (sizes.plain + sizes.value) else "absorbed"

    def _runs(self, batch: Batch, sequences: Sequences) -> Iterator[_Run]:
        chunks, count = batch.chunks, len(sequences.lengths)
        forms = [self._form(chunk) for chunk in chunks] + ["absorbed"] * (count - len(chunks))
        starts = [rows.start for rows, _ in batch.placed_chunks()] + [sum(len(own.ids) for own in chunks)]
        for _, run in groupby(range(count), lambda i: i if forms[i] == "continued" else forms[i]):
            members = list(run)
            first, end = members[0], members[-1] + 1
            rows = slice(starts[first], starts[end] if end < count else len(batch.ids))
            longest = max(len(own.ids) for own in chunks[first:end]) if forms[first] == "whole" else None
            own = Sequences(
                sequences.starts[first : end + 1] - rows.start,
                sequences.lengths[first:end],
                longest or sequences.longest_query,
            )
            length = chunks[first].stop if first < len(chunks) else 0
            yield _Run(forms[first], rows, slice(first, end), own, length)

    def _absorbed(self, plain: Tensor, rotated: Tensor, latents: Latents, chosen: Tensor | None) -> Tensor:
        keys, values = self.up.absorbed()
        q = self.kernels.latent.join(keys.grouped_product(plain), rotated)
        out, _ = self.kernels.latent.attend(q, latents, self.spec.scale, self.sizes.rank, chosen)
        return values.grouped_product(out)

    def _whole(self, plain: Tensor, rotated: Tensor, latents: Tensor, sequences: Sequences) -> Tensor:
        q, (k, v) = self._head(plain, rotated), self._expanded(latents)
        return self.kernels.packed_attention(q, k, v, self.spec, sequences)[..., -self.sizes.value :]

    def _continued(self, plain: Tensor, rotated: Tensor, latents: Latents, length: int) -> Tensor:
        """One sequence's chunk, over its expanded context. No block of keys is shorter than the chunk."""
        q, device, results = self._head(plain, rotated), plain.device, None
        step = max(_EXPANDED_KEYS, len(q))
        cuts = [0, *range(length % step + step, length, step), length]
        for first, end in pairwise(cuts):
            places = torch.arange(end - first, dtype=torch.int32, device=device)
            k, v = self._expanded(latents.rows[latents.row_numbers(0, places + first)])
            pages = q.new_empty(2, -(-len(k) // PAGE), self.spec.heads, PAGE * self.spec.head_size)
            cache = LayerCache(pages[0], pages[1], q.new_ones(2, dtype=torch.float32))
            self.kernels.write_cache(k, v, cache, places)
            reach = None if end == length else places[-1].repeat(len(q))
            lengths = upload(np.array([len(k)], np.int32), device)
            sequences = Sequences(latents.sequences.starts, lengths, len(q), reach)
            table = places[None, : len(cache.keys)]
            out, lse = self.kernels.paged_attention_lse(q, cache, table, self.spec, sequences)
            new = (out[..., -self.sizes.value :], lse)
            results = merged(*map(torch.stack, zip(results, new, strict=True))) if results else new
        assert results is not None
        return results[0].to(q.dtype)

    def _expanded(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Keys, and values of the same size. Their first columns are filler, as the results' then are."""
        sizes, size = self.sizes, self.spec.head_size
        heads = self.up(latents[:, : sizes.rank])
        k = self._head(heads[..., : sizes.plain], latents[:, None, sizes.rank :])
        return k, heads[..., -size:] if heads.shape[2] >= size else F.pad(heads, (size - heads.shape[2], 0))

    def _head(self, plain: Tensor, rotated: Tensor) -> Tensor:
        x = self.kernels.latent.join(plain, rotated)
        return x if x.shape[2] == self.spec.head_size else F.pad(x, (0, self.spec.head_size - x.shape[2]))
