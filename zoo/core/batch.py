"""A batch: the tokens of several sequences on one flat axis, and where their state lies in the cache."""

from collections import UserList
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel.communicator import Communicator
from zoo.core.adapters import NO_ADAPTER
from zoo.core.bundle import Bundle
from zoo.core.context import Context
from zoo.core.prompt import Prompt

PAGE = 16  # the number of tokens in a page of the KV cache


def page_count(tokens: int) -> int:
    """The number of pages that hold that many tokens."""
    return (tokens + PAGE - 1) // PAGE


@dataclass(frozen=True)
class Sequences:
    """How the flat token axis divides into sequences. A sequence's queries are its last tokens.

    A padding row of a captured step is a sequence of one query and length 0. Its output is zero.
    """

    starts: Tensor  # int32 [sequences + 1]: the offset of each sequence's queries on the axis
    lengths: Tensor  # int32 [sequences]: the number of each sequence's keys, cached ones included
    longest_query: int
    # int32 [tokens]: the position of the last key that each causal query sees, if some see past their own.
    reach: Tensor | None = None
    decoding: int = 0  # this many of the last sequences are known to have one query each
    # int32 [sequences + 1], for attention with no cache: the offset of each sequence's keys, if they are more
    # than its queries. Keys may then follow the first `lengths`, but only those that some query sees.
    key_starts: Tensor | None = None
    longest_key: int = 0


@dataclass(frozen=True)
class ImageIndex:
    """Where images' keys lie in the cache. All fields but `places` are about the batch's decode rows."""

    tables: Tensor  # int32 [image groups, rows, pages]
    sequences: Sequences  # their lengths are the numbers of image keys
    sees_no_image: Tensor  # bool [rows]: whether the token is shown no image
    # By its index, where each chunk that ends a prompt writes the keys: int32 [image groups, keys].
    places: Mapping[int, Tensor]


@dataclass(frozen=True)
class CacheIndex:
    """Where a batch's sequences have their keys, values and recurrent state."""

    tables: Tensor  # int32 [groups, sequences, pages]: the page tables
    places: Tensor  # int32 [groups, tokens]: where each token's keys go, as `page * PAGE + offset`, or -1
    slots: Tensor  # int64 [sequences]: each sequence's slot, which also indexes its recurrent state
    images: ImageIndex | None = None


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, from position `start`."""

    prompt: Prompt
    ids: Sequence[int]
    start: int = 0
    # The length of the sequence when these tokens first became known, which length-dependent rotary takes.
    horizon: int = 0
    image_rows: int = 0  # the prompt's, if its image states travel between the stages with this chunk
    store: dict[Any, Any] | None = None  # in generation, where blocks may leave work for the next chunks

    @classmethod
    def whole(cls, prompt: Prompt) -> "Chunk":
        return cls(prompt, prompt.ids, horizon=len(prompt.ids), image_rows=prompt.image_rows)

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)


class Filler(Prompt):
    """A token that counts for nothing. A rank that has no tokens runs it to stay in step with the others."""


def filler_for(prompt: Prompt) -> Chunk:
    """A filler that takes the same adapter as `prompt`."""
    return Chunk.whole(Filler([0], adapter=prompt.adapter))


class DecodeRows(NamedTuple):
    """Rows of one token each, from sequences that are past their prompts."""

    ids: np.ndarray
    positions: np.ndarray
    axis_offsets: np.ndarray  # how far rotary's three axes are ahead of the position
    adapters: np.ndarray


_NO_DECODE_ROWS = DecodeRows(*np.zeros((4, 0), np.int64))


@dataclass
class Batch:
    """What blocks know besides the hidden states.

    The chunks' tokens come first. Any rows after them are decode rows, which only the tensors describe.
    A host that has its own attention, such as vLLM, gives no `sequences`.
    """

    ids: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens]
    horizons: Tensor  # int64 [tokens]: the sequence length that length-dependent rotary takes
    sequences: Sequences | None = None
    cache: CacheIndex | None = None
    chunks: Sequence[Chunk] = ()
    dropout: float = 0.0
    router_logits: list[Tensor] | None = None  # if this is a list, each expert layer appends its logits
    memo: dict[Any, Any] = field(default_factory=dict)  # for work that several layers of a stage share
    axes: Tensor | None = None  # int64 [tokens, 3]: the positions on rotary's axes, if any prompt has them
    bundle: Bundle = field(default_factory=Bundle)
    adapters: Tensor | int = NO_ADAPTER  # in the form of `AdapterChoice.slots`
    dropout_seed: int | None = None  # for an adapter's dropout, in a pass that has a backward
    dropout_generator: torch.Generator | None = None  # draws the masks for `dropout`
    allows_tiles: bool = False  # whether a block may work on some tokens at a time, and do so again
    # Under context parallelism, the chunks and tensors above are this rank's spans of the documents. `whole`
    # is then the batch of all their tokens, fillers included, and `context` says how they are divided.
    context: Context | None = None
    whole: "Batch | None" = None

    @classmethod
    def pack(
        cls, chunks: Sequence[Chunk], device: torch.device, decode_rows: DecodeRows = _NO_DECODE_ROWS
    ) -> "Batch":
        """Lay the chunks end to end, with the decode rows after them."""
        ids = [chunk.ids for chunk in chunks]
        positions = [np.arange(chunk.start, chunk.stop) for chunk in chunks]
        horizons = [
            np.maximum(span + 1, chunk.horizon) for chunk, span in zip(chunks, positions, strict=True)
        ]
        return cls(
            ids=_upload_joined([*ids, decode_rows.ids], np.int64, device),
            positions=_upload_joined([*positions, decode_rows.positions], np.int64, device),
            horizons=_upload_joined([*horizons, decode_rows.positions + 1], np.int64, device),
            sequences=_pack_sequences(chunks, decode_rows, device),
            # FSDP2 searches a layer's arguments for tensors. In a plain list, it would visit every token.
            chunks=UserList(chunks),
            axes=_pack_axes(chunks, decode_rows, device),
            adapters=_pack_adapters(chunks, decode_rows, device),
        )

    @classmethod
    def share(cls, documents: Sequence[Chunk], cp: Communicator, device: torch.device) -> "Batch":
        """This cp rank's part of the batch of whole `documents`."""
        if cp.size == 1:
            return cls.pack(documents, device)
        context = Context(cp, [len(document.ids) for document in documents], device)
        batch = cls.pack(chunks_of_share(documents, context), device)
        batch.context = context
        batch.whole = cls.pack(_with_fillers(documents, context), device)
        return batch

    @property
    def is_filler(self) -> bool:
        """Whether the batch's only token is a filler."""
        return len(self.chunks) == 1 and isinstance(self.chunks[0].prompt, Filler)

    def from_whole(self, compute: Callable[["Batch"], Tensor]) -> Tensor:
        """This batch's rows of what `compute` makes of whole documents, such as each token's next id."""
        if self.context is None or self.whole is None:
            return compute(self)
        return compute(self.whole).index_select(0, self.context.rows)

    def placed_chunks(self) -> Iterator[tuple[slice, Chunk]]:
        """Each chunk, with its rows on the flat axis."""
        row = 0
        for chunk in self.chunks:
            yield slice(row, row + len(chunk.ids)), chunk
            row += len(chunk.ids)

    def dropped(self, x: Tensor) -> Tensor:
        """`x` after dropout."""
        keep_chance = 1 - self.dropout
        mask = torch.empty_like(x).bernoulli_(keep_chance, generator=self.dropout_generator)
        if keep_chance:
            mask.div_(keep_chance)
        return x * mask


def chunks_of_share(documents: Sequence[Chunk], context: Context) -> list[Chunk]:
    """A chunk for each of this cp rank's spans."""
    documents = _with_fillers(documents, context)
    chunks = []
    for index, spans in groupby(context.spans, attrgetter("document")):
        document = documents[index]
        ranges = [span.positions for span in spans]
        prompt = document.prompt.seen_from(ranges)
        for positions in ranges:
            ids = document.ids[positions.start : positions.stop]
            image_rows = prompt.image_rows if positions is ranges[0] else 0
            chunks.append(
                document._replace(prompt=prompt, ids=ids, start=positions.start, image_rows=image_rows)
            )
    return chunks


def _with_fillers(documents: Sequence[Chunk], context: Context) -> list[Chunk]:
    filler = filler_for(documents[0].prompt)
    return [*documents, *[filler] * (len(context.lengths) - len(documents))]


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """`values` on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _upload_joined(parts: Sequence[Any], dtype: type, device: torch.device) -> Tensor:
    return upload(np.concatenate(parts, dtype=dtype, casting="unsafe"), device)


def _pack_sequences(chunks: Sequence[Chunk], decode_rows: DecodeRows, device: torch.device) -> Sequences:
    chunk_sizes = [len(chunk.ids) for chunk in chunks]
    query_counts = np.concatenate([[0, *chunk_sizes], np.ones_like(decode_rows.positions)])
    chunk_stops = [chunk.stop for chunk in chunks]
    return Sequences(
        starts=upload(query_counts.cumsum(dtype=np.int32), device),
        lengths=_upload_joined([chunk_stops, decode_rows.positions + 1], np.int32, device),
        longest_query=int(query_counts.max()),
        reach=_pack_reach(chunks, decode_rows, device),
        decoding=len(decode_rows.positions),
    )


def _pack_reach(chunks: Sequence[Chunk], decode_rows: DecodeRows, device: torch.device) -> Tensor | None:
    if not any(chunk.prompt.reach and chunk.start < len(chunk.prompt.reach) for chunk in chunks):
        return None
    reaches = []
    for chunk in chunks:
        reaches.append([chunk.prompt.cut_at(position + 1) - 1 for position in range(chunk.start, chunk.stop)])
    return _upload_joined([*reaches, decode_rows.positions], np.int32, device)


def _pack_axes(chunks: Sequence[Chunk], decode_rows: DecodeRows, device: torch.device) -> Tensor | None:
    if not decode_rows.axis_offsets.any() and not any(chunk.prompt.axes for chunk in chunks):
        return None
    chunk_axes = []
    for chunk in chunks:
        chunk_axes.append([chunk.prompt.axes_at(position) for position in range(chunk.start, chunk.stop)])
    decode_axes = (decode_rows.positions + decode_rows.axis_offsets)[:, None].repeat(3, 1)
    return _upload_joined([*chunk_axes, decode_axes], np.int64, device)


def _pack_adapters(chunks: Sequence[Chunk], decode_rows: DecodeRows, device: torch.device) -> Tensor | int:
    adapter_slots = {chunk.prompt.adapter for chunk in chunks}
    adapter_slots.update(np.unique(decode_rows.adapters).tolist())
    if len(adapter_slots) <= 1:
        return min(adapter_slots, default=NO_ADAPTER)
    chunk_adapters = [np.full(len(chunk.ids), chunk.prompt.adapter) for chunk in chunks]
    return _upload_joined([*chunk_adapters, decode_rows.adapters], np.int64, device)[:, None]
