"""The parts that towers are composed of, besides those of `zoo.blocks`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel.communicator import Communicator
from parallel.layers import ColumnLinear, RowLinear
from parallel.partition import Heads
from parallel.placement import set_partial
from zoo.blocks import Attention, Embedding, Scope, Weight
from zoo.blocks.vision.inputs import ImagePrompt
from zoo.core.batch import Batch
from zoo.core.prompt import Prompt
from zoo.kernels.activations import activation_name
from zoo.kernels.attention import Sequences


class PatchProjection(nn.Module):
    """A convolution whose stride is its `kernel`, applied to patches that are already cut and flattened."""

    def __init__(self, at: Scope, width: int, kernel: Sequence[int], bias: bool = False) -> None:
        super().__init__()
        self.kernel = Weight(at, "weight", width, *kernel)
        self.bias = Weight(at, "bias", width) if bias else None

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.kernel().flatten(1), None if self.bias is None else self.bias())


def cut_patches(pixels: Tensor, size: int) -> Tensor:
    """From `[..., channels, height, width]` to `[..., patches, channels * size * size]`, row by row."""
    squares = pixels.unfold(-2, size, size).unfold(-2, size, size)
    return squares.movedim(-5, -3).flatten(-3).flatten(-3, -2)


def grid_axes(*sizes: int) -> Tensor:
    """The coordinates of each cell of a grid, the last fastest."""
    return torch.cartesian_prod(*map(torch.arange, sizes))


def patch_batch(lengths: Sequence[int], device: torch.device) -> Batch:
    """Patches that attend within consecutive groups of `lengths`."""
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    unread = torch.zeros(sum(lengths), dtype=torch.int64, device=device)
    return Batch(unread, unread, unread, Sequences(starts, starts.diff(), max(lengths)))


def split_or_whole(at: Scope, heads: Heads, attention: Callable[[Scope], nn.Module]) -> nn.Module:
    """`attention`, split over tp. With fewer heads than ranks, every rank computes all of it."""
    if at.tp.size <= heads.query:
        return attention(at)
    whole = attention(replace(at, tp=Communicator(0, 1)))
    set_partial(whole, False)  # each copy gets the whole gradient
    return whole


def tower_attention(at: Scope, width: int, count: int, **parts: Any) -> nn.Module:
    """Attention in both directions over `count` heads."""
    if width % count:
        raise ValueError(f"the tower's width of {width} does not divide into its {count} heads")
    heads = Heads(count, count, width // count)
    return split_or_whole(at, heads, lambda at: Attention(at, width, heads, causal=False, **parts))


class Projector(nn.Module):
    """An MLP whose two layers lie under `keys`. `widths` are those of its input, its middle and its output.

    Successive rows are first joined side by side until they have the input's width.
    """

    def __init__(
        self,
        at: Scope,
        keys: tuple[str, str],
        widths: tuple[int, int, int],
        activation: str,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.activation = activation_name(activation)
        self.inputs = widths[0]
        self.up = ColumnLinear(at / keys[0], widths[0], widths[1], bias)
        self.down = RowLinear(at / keys[1], widths[1], widths[2], bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.activate(self.up(x.reshape(-1, self.inputs)), self.activation))


class TanhGated(nn.Module):
    """A block's output times the tanh of the learned number `gate`."""

    def __init__(self, at: Scope, gate: str, block: nn.Module) -> None:
        super().__init__()
        self.gate = Weight(at, gate, 1)
        self.block = block

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.block(x, batch) * self.gate().tanh()


class ImageEmbedding(nn.Module):
    """The words' rows, with the tower's in place of the placeholders'.

    The tower runs when a chunk first reaches an image, so not at all for one that the prefix cache covers.
    """

    def __init__(self, words: Embedding, tower: nn.Module) -> None:
        super().__init__()
        self.words = words
        self.tower = tower

    def forward(self, batch: Batch) -> Tensor:
        x = self.words(batch)
        image_features = self.features(batch, x)
        if image_features is None:
            return x
        targets, features = image_features
        return x.index_copy(0, targets, features * self.words.embeds_scale)

    def features(self, batch: Batch, like: Tensor) -> tuple[Tensor, Tensor] | None:
        """The batch's rows that are placeholders, if any, and the tower's row for each."""
        targets = []
        features = []
        # Under context parallelism, a prompt's two spans on this rank may both hold tokens of one image.
        stores: dict[Prompt, dict[Any, Any]] = defaultdict(dict)
        for rows, chunk in batch.placed_chunks():
            if not isinstance(chunk.prompt, ImagePrompt):
                continue
            store = stores[chunk.prompt] if chunk.store is None else chunk.store
            for image in chunk.prompt.images:
                in_chunk = slice(
                    bisect_left(image.places, chunk.start), bisect_left(image.places, chunk.stop)
                )
                places = image.places[in_chunk]
                if not places:
                    continue
                if image not in store:
                    with self.words.adapters.only(chunk.prompt.adapter):
                        store[image] = self.tower(image.pixels.to(like), *image.details)
                targets += [rows.start + place - chunk.start for place in places]
                features.append(store[image][in_chunk])
        if not targets:
            return None
        return torch.tensor(targets, device=like.device), torch.cat(features)


class PlaceholdersAs(nn.Module):
    """`embedding`, which is shown the id `token` in place of each of `placeholders`."""

    def __init__(self, token: int, placeholders: Sequence[int], embedding: nn.Module) -> None:
        super().__init__()
        self.token = token
        self.embedding = embedding
        self.placeholders = torch.tensor(placeholders, device="cpu")

    def forward(self, batch: Batch) -> Tensor:
        self.placeholders = self.placeholders.to(batch.ids.device)
        is_placeholder = (batch.ids[:, None] == self.placeholders).any(1)
        return self.embedding(replace(batch, ids=batch.ids.masked_fill(is_placeholder, self.token)))
