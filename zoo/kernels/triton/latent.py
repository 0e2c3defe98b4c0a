"""`kernels.latent` for GPUs. A program takes some heads of one token, since all heads read the same rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels import attention
from zoo.kernels.latent import LatentKernels, Latents, best_entries, merged
from zoo.kernels.triton.common import FULL_GRID, SMALLEST_DOT, dot, dot_size, indices, launch, program

_PAGE = tl.constexpr(attention.PAGE)
_NO_KEYS = tl.constexpr(attention.NO_KEYS)
_MOST_SPLITS = 32
_KEYS_PER_SPLIT = 128  # at the least, in the longest sequence that the tables could hold
_SCORES_AT_ONCE = 2**25
_SCORED_KEYS = 64


class TritonLatentKernels(LatentKernels):
    def __init__(self, exact: bool = False) -> None:
        self.exact = exact

    def write(self, x: Tensor, rows: Tensor, places: Tensor, ratio: int = 1) -> None:
        sizes = {"RATIO": ratio, "WIDTH": rows.shape[1], "BLOCK": triton.next_power_of_2(rows.shape[1])}
        launch(_write_rows, (len(x),), x, x.stride(0), rows, places.contiguous(), **sizes)

    def attend(
        self, q: Tensor, latents: Latents, scale: float, value_size: int, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, width = q.shape
        count = 0 if chosen is None else chosen.shape[1]
        tiles = triton.cdiv(heads, SMALLEST_DOT)
        most = triton.cdiv(count or min(_capacity(latents), latents.window or 2**31), _KEYS_PER_SPLIT)
        splits = max(min(2 * FULL_GRID // max(tokens * tiles, 1), most, 1 if self.exact else _MOST_SPLITS), 1)
        out = q.new_empty((splits, tokens, heads, value_size), dtype=torch.float32 if splits > 1 else q.dtype)
        lse = q.new_empty((splits, tokens, heads), dtype=torch.float32)
        narrow = q.dtype != torch.float32 and width <= 640  # two stages of keys then fit in shared memory
        launch(
            _attend_rows,
            (tokens, tiles, splits),
            *_arguments(q, latents),
            *(None if chosen is None else chosen.contiguous(), count, latents.window, float(scale), out, lse),
            RATIO=latents.ratio,
            WIDTH=width,
            VALUES=value_size,
            WIDE=dot_size(value_size),
            REST=dot_size(width - value_size) if width > value_size else 0,
            ROWS=SMALLEST_DOT,
            KEYS=32 if narrow else SMALLEST_DOT,
            num_warps=8 if width > 128 else 4,
            num_stages=2 if narrow else 1,
        )
        out, lse = merged(out, lse) if splits > 1 else (out[0], lse[0])
        return out.to(q.dtype), lse

    def select(self, q: Tensor, weights: Tensor, latents: Latents, budget: int) -> Tensor:
        tokens, heads, width = q.shape
        capacity = max(_capacity(latents), 1)
        chosen = q.new_full((tokens, budget), -1, dtype=torch.int32)
        arguments = (*_arguments(q, latents), weights.contiguous())
        keys = SMALLEST_DOT if q.dtype == torch.float32 else _SCORED_KEYS
        sizes = {"WIDTH": width, "WIDE": dot_size(width), "ROWS": dot_size(heads, keys), "KEYS": keys}
        step = max(_SCORES_AT_ONCE // capacity, 1)
        for first in range(0, tokens, step):
            scores = q.new_empty((min(step, tokens - first), capacity), dtype=torch.float32)
            blocks = triton.cdiv(capacity, keys)
            rest = (scores, first, capacity, blocks)
            launch(_score_rows, (len(scores) * blocks,), *arguments, *rest, RATIO=latents.ratio, **sizes)
            chosen[first : first + step, : min(budget, capacity)] = best_entries(scores, budget, self.exact)
        return chosen


def _capacity(latents: Latents) -> int:
    """The most entries that a sequence can have, as far as the host knows."""
    tables = latents.tables
    longest = latents.longest or latents.sequences.longest_query
    tokens = longest if tables is None else tables.shape[1] * attention.PAGE
    return tokens // latents.ratio


def _arguments(q: Tensor, latents: Latents) -> tuple[Any, ...]:
    """Those with which both kernels over queries begin."""
    starts = latents.sequences.starts.contiguous()
    tables = latents.tables
    tokens = torch.arange(len(q), dtype=torch.int32, device=q.device)
    owners = torch.searchsorted(starts, tokens, right=True) - 1
    where = (
        owners,
        starts,
        latents.sequences.lengths.contiguous(),
        latents.first_places.contiguous(),
        tables,
        0 if tables is None else tables.stride(0),
    )
    return q, *q.stride()[:2], q.shape[1], latents.rows, *where


@triton.jit
def _page_row(page, offset, RATIO: tl.constexpr):
    return page.to(tl.int64) * ((_PAGE + RATIO - 1) // RATIO) + offset // RATIO


@triton.jit
def _entry_count(token, sequence, starts, lengths, RATIO: tl.constexpr):
    later = tl.load(starts + sequence + 1) - 1 - token
    return tl.maximum(tl.load(lengths + sequence) - later, 0) // RATIO


@triton.jit
def _row_numbers(entry, seen, sequence, first_places, tables, table_stride, RATIO: tl.constexpr):
    last = (entry.to(tl.int64) + 1) * RATIO - 1
    if tables is not None:
        page = tl.load(tables + sequence * table_stride + last // _PAGE, seen, other=0)
        number = _page_row(page, last % _PAGE, RATIO)
    else:
        number = (tl.load(first_places + sequence) + last) // RATIO
    return number


@triton.jit
def _write_rows(x, x_stride, rows, places, RATIO: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = program(0)
    column = indices(BLOCK)
    place = tl.load(places + token)
    if place < 0:
        return
    values = tl.load(x + token * x_stride + column, column < WIDTH)
    tl.store(rows + _page_row(place // _PAGE, place % _PAGE, RATIO) * WIDTH + column, values, column < WIDTH)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_rows(
    q, q_token, q_head, heads, rows, owners, starts, lengths, first_places, tables, table_stride,
    chosen, choices, window, scale, out, lse,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, VALUES: tl.constexpr, WIDE: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    token = program(0)
    head = program(1) * ROWS + indices(ROWS)
    split = program(2)
    sequence = tl.load(owners + token)
    end = _entry_count(token, sequence, starts, lengths, RATIO)
    first = end * 0
    if window is not None:
        first = tl.maximum(end - window, 0)
    low = first
    high = end
    if chosen is not None:
        low = end * 0
        high = end * 0 + choices
    share = tl.cdiv(high - low, tl.num_programs(2) * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    # The columns past the values are a product of their own, which spares padding 576 to 1024.
    column = indices(WIDE)[None, :]
    live = (head < heads)[:, None]
    q_rows = q + token * q_token + head[:, None] * q_head
    query = tl.load(q_rows + column, live & (column < VALUES), other=0.0)
    if REST > 0:
        rest = VALUES + indices(REST)[None, :]
        query_rest = tl.load(q_rows + rest, live & (rest < WIDTH), other=0.0)
    top = tl.full((ROWS,), _NO_KEYS, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, WIDE), tl.float32)
    for block in range(low, high, KEYS):
        entry = block + indices(KEYS)
        seen = entry < high
        if chosen is not None:
            entry = tl.load(chosen + token * choices + entry, seen, other=-1).to(tl.int64)
            seen = (entry >= first) & (entry < end)
        numbers = _row_numbers(entry, seen, sequence, first_places, tables, table_stride, RATIO)
        at = rows + numbers[:, None] * WIDTH
        values = tl.load(at + column, seen[:, None] & (column < VALUES), other=0.0)
        scores = dot(query, tl.trans(values))
        if REST > 0:
            scores += dot(query_rest, tl.trans(tl.load(at + rest, seen[:, None] & (rest < WIDTH), other=0.0)))
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay = tl.exp(top - new_top)
        weights = tl.exp(scores - new_top[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + dot(weights.to(values.dtype), values)
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    row = (split * tl.num_programs(0) + token) * heads + head
    tl.store(out + row[:, None] * VALUES + column, mixed / total[:, None], live & (column < VALUES))
    tl.store(lse + row, top + tl.log(total), head < heads)


@triton.jit(do_not_specialize=["table_stride", "first_token", "capacity", "blocks"])
def _score_rows(
    q, q_token, q_head, heads, rows, owners, starts, lengths, first_places, tables, table_stride,
    weights, scores, first_token, capacity, blocks,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    score_row = program(0) // blocks
    first = program(0) % blocks * KEYS
    token = first_token + score_row
    entry = first + indices(KEYS)
    column = indices(WIDE)[None, :]
    sequence = tl.load(owners + token)
    end = _entry_count(token, sequence, starts, lengths, RATIO)
    seen = entry < end
    total = tl.zeros((KEYS,), tl.float32)
    if first < end:
        numbers = _row_numbers(entry, seen, sequence, first_places, tables, table_stride, RATIO)
        at = rows + numbers[:, None] * WIDTH
        keys = tl.load(at + column, seen[:, None] & (column < WIDTH), other=0.0)
        for start in range(0, heads, ROWS):
            head = start + indices(ROWS)[:, None]
            query = tl.load(
                q + token * q_token + head * q_head + column, (head < heads) & (column < WIDTH), other=0.0
            )
            weight = tl.load(weights + token * heads + head, head < heads, other=0.0)
            total += tl.sum(tl.maximum(dot(query, tl.trans(keys)), 0.0) * weight, 0)
    tl.store(scores + score_row * capacity + entry, tl.where(seen, total, float("-inf")), entry < capacity)
