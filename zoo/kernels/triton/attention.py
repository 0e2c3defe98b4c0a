"""Flash attention over packed sequences or over the paged cache.

When there are too few tiles to fill the GPU, the keys are split among several programs.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.attention import NO_KEYS, AttentionSpec, LayerCache, Sequences
from zoo.kernels.attention import PAGE as PAGE_TOKENS
from zoo.kernels.triton import varlen
from zoo.kernels.triton.attention_tiles import (
    LOG2_E,
    VARYING,
    find_keys,
    find_tile,
    hide,
    key_layout,
    score,
    scoring,
    seen_keys,
    tile_for,
    token_grid,
)
from zoo.kernels.triton.cache import PAGE, readable, slot_offset
from zoo.kernels.triton.common import FULL_GRID, aligned, alignment, indices, indirect_stages, launch, program
from zoo.kernels.triton.heads import add_mixture, all_pairs, load_heads, scaled, store_heads, zero_heads

_NO_KEYS = tl.constexpr(NO_KEYS)
_MOST_SPLITS = tl.constexpr(64)
_KEYS_PER_SPLIT = 128  # at the least, in the longest sequence that the tables could hold


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, sequences: Sequences, exact: bool = False
) -> tuple[Tensor, Tensor]:
    if not exact and varlen.fits(q, k, v, spec, sequences):
        return varlen.forward(q, k, v, spec, sequences)
    out, lse = _results(q, v.shape[-1])
    source = k, v, None, *k.stride()[:2], *v.stride()[:2], None, 0, *key_layout(sequences)
    _run(q, source, out, lse, spec, sequences, alignment(q, k, v), exact)
    return out, lse


def paged_attention(
    q: Tensor,
    cache: LayerCache,
    tables: Tensor,
    spec: AttentionSpec,
    sequences: Sequences,
    exact: bool = False,
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, cache.values.shape[-1] // PAGE_TOKENS)
    capacity = min(tables.shape[1] * PAGE_TOKENS, spec.window or 2**31)
    most_splits = min(triton.cdiv(capacity, _KEYS_PER_SPLIT), _MOST_SPLITS.value)
    for tokens, first, part in _prefill_and_decode(sequences, len(q)):
        lengths = part.lengths.contiguous()
        source = *readable(cache), 0, 0, 0, 0, tables[first:], tables.stride(0), lengths, None
        _run(q[tokens], source, out[tokens], lse[tokens], spec, part, alignment(q), exact, most_splits)
    return out, lse


def _results(q: Tensor, value_size: int) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], value_size), q.new_empty(q.shape[:2], dtype=torch.float32)


def _prefill_and_decode(whole: Sequences, tokens: int) -> Iterator[tuple[slice, int, Sequences]]:
    """The tokens, first sequence and sequences of each launch. Decoding would waste a prefill's tiles."""
    count = len(whole.lengths) - whole.decoding
    cut = tokens - whole.decoding
    parts = (slice(0, cut), 0, count, whole.longest_query), (slice(cut, None), count, len(whole.lengths), 1)
    for rows, first, stop, longest in parts:
        if first < stop:
            reach = None if whole.reach is None else whole.reach[rows]
            yield (
                rows,
                first,
                Sequences(whole.starts[first : stop + 1], whole.lengths[first:], longest, reach),
            )


def _run(
    q: Tensor,
    source: tuple[Any, ...],
    out: Tensor,
    lse: Tensor,
    spec: AttentionSpec,
    sequences: Sequences,
    align: int,
    exact: bool,
    most_splits: int | None = None,
) -> None:
    """`most_splits` is given for the cache alone."""
    group = spec.heads // spec.kv_heads
    size = q.shape[2]
    value_size = out.shape[2]
    short, long = (
        tile_for(name, q, max(size, value_size)) for name in ("decode", "exact" if exact else "forward")
    )
    tile = short if sequences.longest_query * group < long.rows and not exact else long
    stages = tile.stages if most_splits is None else indirect_stages(tile.stages)
    tiles, grid = token_grid(len(q), sequences, group, tile.rows)
    wanted = FULL_GRID * (2 if tile is short else 1)  # a multiprocessor runs several short tiles at once
    splits = 1 if exact else max(min(wanted // max(tiles * spec.kv_heads, 1), most_splits or 1), 1)
    parts = out
    log_totals = lse
    if splits > 1:
        parts = lse.new_empty(*lse.shape, splits, value_size)
        log_totals = lse.new_empty(*lse.shape, splits)
    arguments = q, *q.stride()[:2], *source, parts, log_totals, *grid, *scoring(spec, sequences)
    sizes = {"GROUP": group, "SIZE": size, "VALUE_SIZE": value_size, "ALIGN": align, "EXACT": exact}
    launch(
        _attend, (tiles, spec.kv_heads, splits), *arguments, **sizes, **tile._replace(stages=stages).options()
    )
    if splits > 1:
        sizes = {"SIZE": value_size, "WIDE": triton.next_power_of_2(value_size)}
        launch(_merge, (lse.numel(),), parts, log_totals, out, lse, splits, **sizes)


@triton.jit(do_not_specialize=[*VARYING, "tables", "table_stride", "log_totals"])
def _attend(
    q, q_token, q_head, k, v, scales, k_token, k_head, v_token, v_head, tables, table_stride, lengths,
    key_starts, out, log_totals, starts, count, tiles_per_sequence, reach, behind, ahead, scale, cap, slopes,
    GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ALIGN: tl.constexpr,
    EXACT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    kv_head = program(1)
    split = tl.program_id(2)
    kv_heads = tl.num_programs(1)
    splits = tl.num_programs(2)
    latest_first = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries have the most work
    sequence, start, queries, first_row = find_tile(
        latest_first, starts, count, tiles_per_sequence, GROUP, ROWS
    )
    if first_row >= queries * GROUP:
        return
    key_start, length, first_position = find_keys(sequence, start, queries, lengths, key_starts)

    row = first_row + tl.arange(0, ROWS)
    live = row < queries * GROUP
    query_index = tl.minimum(row // GROUP, queries - 1)
    token = (start + query_index).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    position = first_position + query_index
    dtype: tl.constexpr = q.dtype.element_ty
    query = load_heads(q + token * aligned(q_token, ALIGN) + head * aligned(q_head, ALIGN), live, dtype, SIZE)

    first, last = seen_keys(position, token, length, reach, behind, ahead)
    low = tl.min(first, 0)
    high = tl.max(last, 0) + 1
    all_see_from = tl.max(first, 0)
    all_see_to = tl.min(last, 0)
    share = tl.cdiv(tl.maximum(high - low, 0), splits * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)
    if scales is not None:
        scale *= tl.load(scales)

    top = tl.full((ROWS,), _NO_KEYS, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = zero_heads(ROWS, VALUE_SIZE)
    for block in range(low // KEYS * KEYS if EXACT else low, high, KEYS):
        key = block + tl.arange(0, KEYS)
        key_mask = key < high
        if EXACT:  # blocks lie at the same positions for all queries, so the first may start in a freed page
            key_mask &= key >= low
        if tables is not None:
            page = tl.load(tables + sequence.to(tl.int64) * table_stride + key // PAGE, key_mask, other=0)
            k_at = slot_offset(page, key, kv_head, kv_heads, SIZE)
            v_at = slot_offset(page, key, kv_head, kv_heads, VALUE_SIZE)
        else:
            key_row = (key_start + key).to(tl.int64)
            k_at = key_row * aligned(k_token, ALIGN) + kv_head * aligned(k_head, ALIGN)
            v_at = key_row * aligned(v_token, ALIGN) + kv_head * aligned(v_head, ALIGN)
        keys = load_heads(k + k_at, key_mask, dtype, SIZE)
        values = load_heads(v + v_at, key_mask, dtype, VALUE_SIZE)
        products = all_pairs(query, keys)
        scores, _ = score(products, position[:, None], head[:, None], key[None, :], scale, cap, slopes)
        if (block < all_see_from) | (block + KEYS - 1 > all_see_to):
            scores = hide(scores, key[None, :], first[:, None], last[:, None])
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixed = add_mixture(scaled(mixed, decay[:, None]), weights, values)
        top = new_top

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    factor = 1 / total
    if scales is not None:
        factor *= tl.load(scales + 1)
    at = (token * kv_heads * GROUP + head) * splits + split
    store_heads(out + at * VALUE_SIZE, live, scaled(mixed, factor[:, None]), VALUE_SIZE)
    tl.store(log_totals + at, tl.where(empty, _NO_KEYS, (top + tl.log2(total)) / LOG2_E), live)


@triton.jit(do_not_specialize=["lse", "splits"])
def _merge(parts, log_totals, out, lse, splits, SIZE: tl.constexpr, WIDE: tl.constexpr):
    STEP: tl.constexpr = 8
    row = program(0)
    every = indices(_MOST_SPLITS)
    column = indices(WIDE)
    totals = tl.load(log_totals + row * splits + every, every < splits, other=float("-inf"))
    top = tl.max(totals, 0)
    total = tl.sum(tl.exp(totals - top), 0)
    merged = tl.zeros((STEP, WIDE), tl.float32)
    for first in range(0, splits, STEP):
        split = first + indices(STEP)
        at = row * splits + split
        real = split < splits
        weights = tl.exp(tl.load(log_totals + at, real, other=float("-inf")) - top)
        part = tl.load(parts + at[:, None] * SIZE + column, real[:, None] & (column < SIZE), other=0.0)
        merged += weights[:, None] * part
    tl.store(out + row * SIZE + column, tl.sum(merged, 0) / total, column < SIZE)
    tl.store(lse + row, top + tl.log(total))
