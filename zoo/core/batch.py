"""The tokens of several sequences on one flat axis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.core.adapters import NO_ADAPTER
from zoo.core.bundle import Bundle
from zoo.core.prompt import Prompt

PAGE = 16  # tokens in a page of the KV cache


@dataclass(frozen=True)
class Sequences:
    """How the flat token axis divides. A sequence's queries are its last tokens.

    A padding row of a captured step is a sequence of one query and length 0; its output is zero.
    """

    starts: Tensor  # int32 [sequences + 1]: offsets of each sequence's queries
    lengths: Tensor  # int32 [sequences]: keys of each sequence, cached ones included
    longest_query: int
    reach: Tensor | None = None  # int32 [tokens]: the last key position a causal query sees, if not its own
    decoding: int = 0  # this many of the last sequences are known to have one query each


@dataclass(frozen=True)
class ImageIndex:
    """Where images' keys lie in the cache. All but `places` is about the batch's decoding rows."""

    tables: Tensor  # int32 [image groups, rows, pages]
    sequences: Sequences  # whose lengths are the numbers of image keys
    blind: Tensor  # bool [rows]: the token is shown no image
    places: Mapping[int, Tensor]  # by chunk, for those that end a prompt: int32 [image groups, keys]


@dataclass(frozen=True)
class CacheIndex:
    """Where a batch's sequences have their state."""

    tables: Tensor  # int32 [groups, sequences, pages]
    places: Tensor  # int32 [groups, tokens]: `page * PAGE + offset`, or -1 for nowhere
    slots: Tensor  # int64 [sequences]: each one's slot
    images: ImageIndex | None = None


class Chunk(NamedTuple):
    """A run of one sequence's tokens, from position `start`."""

    prompt: Prompt
    ids: Sequence[int]
    start: int = 0
    horizon: int = 0  # the length of the sequence when these tokens first became known
    image_rows: int = 0  # the prompt's, if its image states travel with this chunk
    store: dict[Any, Any] | None = None  # in generation, where blocks may leave work for the next chunks

    @classmethod
    def whole(cls, prompt: Prompt) -> "Chunk":
        return cls(prompt, prompt.ids, horizon=len(prompt.ids), image_rows=prompt.image_rows)

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)


class Decoding(NamedTuple):
    """Sequences that are past their prompts, with one token each."""

    ids: np.ndarray
    positions: np.ndarray
    axis_offsets: np.ndarray  # how far rotary's three axes are ahead of the position
    adapters: np.ndarray


_NOT_DECODING = Decoding(*np.zeros((4, 0), np.int64))


@dataclass
class Batch:
    """What blocks know besides the hidden states. A host with its own attention gives no `sequences`.

    The chunks' tokens come first. Any rows after them are decoding, and blocks know these by tensors only.
    """

    ids: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens]
    horizons: Tensor  # int64 [tokens]: the sequence length that length-dependent rotary takes
    sequences: Sequences | None = None
    cache: CacheIndex | None = None
    chunks: Sequence[Chunk] = ()
    dropout: float = 0.0
    router_logits: list[Tensor] | None = None  # if a list, each expert layer adds its own
    memo: dict[Any, Any] = field(default_factory=dict)  # for work that several layers of a stage share
    axes: Tensor | None = None  # int64 [tokens, 3], if any prompt has them
    bundle: Bundle = field(default_factory=Bundle)
    adapters: Tensor | int = NO_ADAPTER  # as `AdapterChoice.slots`
    dropout_seed: int | None = None  # in a backward pass, for an adapter's dropout
    dropout_generator: torch.Generator | None = None  # draws the masks for `dropout`

    def dropped(self, x: Tensor) -> Tensor:
        """`x` after dropout."""
        kept = torch.empty_like(x).bernoulli_(1 - self.dropout, generator=self.dropout_generator)
        return x * kept if self.dropout == 1 else x * kept.div_(1 - self.dropout)

    @classmethod
    def pack(
        cls, chunks: Sequence[Chunk], device: torch.device, decoding: Decoding = _NOT_DECODING
    ) -> "Batch":
        def joined(own: Sequence[Any], rest: np.ndarray, dtype: type) -> Tensor:
            return upload(np.concatenate([*own, rest], dtype=dtype, casting="unsafe"), device)

        spans, ends = [np.arange(chunk.start, chunk.stop) for chunk in chunks], decoding.positions + 1
        pairs = list(zip(chunks, spans, strict=True))
        counts = np.concatenate([[0, *map(len, spans)], np.ones_like(ends)])
        reach = None
        if any(chunk.prompt.reach and chunk.start < len(chunk.prompt.reach) for chunk in chunks):
            seen = [[chunk.prompt.cut_at(p + 1) - 1 for p in span.tolist()] for chunk, span in pairs]
            reach = joined(seen, decoding.positions, np.int32)
        lengths = joined([[chunk.stop for chunk in chunks]], ends, np.int32)
        starts = upload(counts.cumsum(dtype=np.int32), device)
        batch = cls(
            joined([chunk.ids for chunk in chunks], decoding.ids, np.int64),
            joined(spans, decoding.positions, np.int64),
            joined([np.maximum(span + 1, chunk.horizon) for chunk, span in pairs], ends, np.int64),
            Sequences(starts, lengths, int(counts.max()), reach, len(ends)),
            chunks=chunks,
        )
        if decoding.axis_offsets.any() or any(chunk.prompt.axes for chunk in chunks):
            axes = [[chunk.prompt.axes_at(p) for p in span.tolist()] for chunk, span in pairs]
            later = (decoding.positions + decoding.axis_offsets)[:, None].repeat(3, 1)
            batch.axes = joined(axes, later, np.int64)
        slots = {*(chunk.prompt.adapter for chunk in chunks), *np.unique(decoding.adapters).tolist()}
        if len(slots) > 1:
            by_token = [np.full(len(chunk.ids), chunk.prompt.adapter) for chunk in chunks]
            batch.adapters = joined(by_token, decoding.adapters, np.int64)[:, None]
        else:
            batch.adapters = min(slots, default=NO_ADAPTER)
        return batch

    def placed_chunks(self) -> Iterator[tuple[slice, Chunk]]:
        """Each chunk with its rows on the flat axis."""
        row = 0
        for chunk in self.chunks:
            yield slice(row, row + len(chunk.ids)), chunk
            row += len(chunk.ids)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """`values` on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
