"""The backward pass of packed attention, on contiguous tensors. Its own kernels have no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.attention import AttentionSpec, Sequences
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
from zoo.kernels.triton.common import launch, load_float, program
from zoo.kernels.triton.heads import add_mixture, all_pairs, load_heads, scaled, store_heads, zero_heads

_BOTH_GRADIENTS = 128  # the largest head for which a program's registers hold those of keys and of values


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_total: Tensor,
    spec: AttentionSpec,
    sequences: Sequences,
    grad_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    repeatable = torch.are_deterministic_algorithms_enabled()  # torch's kernel adds with atomics
    if grad_lse is None and not repeatable and varlen.fits(q, k, v, spec, sequences):
        return varlen.backward(grad, q, k, v, out, log_total, spec, sequences)
    group = spec.heads // spec.kv_heads
    size = max(q.shape[2], v.shape[2])
    shared = scoring(spec, sequences)
    sizes = {"GROUP": group, "SIZE": q.shape[2], "VALUE_SIZE": v.shape[2]}
    grad_q, grad_k, grad_v, baseline = (x.new_empty(x.shape) for x in (q, k, v, log_total))
    inputs = q, k, v, grad, log_total, baseline
    lengths, key_starts = key_layout(sequences)

    tile = tile_for("queries", q, size)
    tiles, grid = token_grid(len(q), sequences, group, tile.rows)
    arguments = *inputs, out, grad_lse, grad_q, lengths, key_starts, *grid, *shared
    launch(_for_queries, (tiles, spec.kv_heads), *arguments, **sizes, **tile.options())

    tile = tile_for("keys", q, size)
    by_keys = sequences
    query_starts = None
    if key_starts is not None:
        by_keys = Sequences(key_starts, sequences.lengths, sequences.longest_key)
        query_starts = sequences.starts.contiguous()
    tiles, grid = token_grid(len(k), by_keys, 1, tile.keys)
    for results in [(grad_k, grad_v)] if size <= _BOTH_GRADIENTS else [(grad_k, None), (None, grad_v)]:
        arguments = *inputs, *results, lengths, query_starts, *grid, *shared
        launch(_for_keys, (tiles, spec.kv_heads), *arguments, **sizes, **tile.options())
    return grad_q, grad_k, grad_v


@triton.jit
def _rows(row, start, queries, first_position, GROUP: tl.constexpr):
    """For the (query, head) pairs `row`: the position, token, head and flat index, and whether it exists."""
    query_index = tl.minimum(row // GROUP, queries - 1)
    head = tl.program_id(1) * GROUP + row % GROUP
    token = (start + query_index).to(tl.int64)
    index = token * (tl.num_programs(1) * GROUP) + head
    return first_position + query_index, token, head, index, row < queries * GROUP


@triton.jit
def _key_index(key, start):
    return (start + key).to(tl.int64) * tl.num_programs(1) + program(1)


@triton.jit(do_not_specialize=VARYING)
def _for_queries(
    q, k, v, grad, log_totals, baselines, out, grad_lse, grad_q, lengths, key_starts,
    starts, count, tiles_per_sequence, reach, behind, ahead, scale, cap, slopes,
    GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also leaves in `baselines` each row's mean gradient of its weights, less that of its log-sum-exp."""
    latest_first = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence, start, queries, first_row = find_tile(
        latest_first, starts, count, tiles_per_sequence, GROUP, ROWS
    )
    if first_row >= queries * GROUP:
        return
    key_start, length, first_position = find_keys(sequence, start, queries, lengths, key_starts)
    dtype: tl.constexpr = q.dtype.element_ty
    rows = first_row + tl.arange(0, ROWS)
    position, token, head, index, live = _rows(rows, start, queries, first_position, GROUP)
    query = load_heads(q + index * SIZE, live, dtype, SIZE)
    g = load_heads(grad + index * VALUE_SIZE, live, dtype, VALUE_SIZE)
    result = load_heads(out + index * VALUE_SIZE, live, tl.float32, VALUE_SIZE)
    baseline = tl.zeros((ROWS,), tl.float32)
    for part in tl.static_range(len(g)):
        baseline += tl.sum(g[part].to(tl.float32) * result[part], 1)
    if grad_lse is not None:
        baseline -= load_float(grad_lse + index, live)
    tl.store(baselines + index, baseline, live)
    log_total = tl.load(log_totals + index, live, other=float("inf")) * LOG2_E

    first, last = seen_keys(position, token, length, reach, behind, ahead)
    high = tl.max(last, 0) + 1
    all_see_from = tl.max(first, 0)
    all_see_to = tl.min(last, 0)
    total = zero_heads(ROWS, SIZE)
    for block in range(tl.min(first, 0), high, KEYS):
        key = block + tl.arange(0, KEYS)
        keys = load_heads(k + _key_index(key, key_start) * SIZE, key < high, dtype, SIZE)
        values = load_heads(v + _key_index(key, key_start) * VALUE_SIZE, key < high, dtype, VALUE_SIZE)
        products = all_pairs(query, keys)
        scores, slope = score(products, position[:, None], head[:, None], key[None, :], scale, cap, slopes)
        if (block < all_see_from) | (block + KEYS - 1 > all_see_to):
            scores = hide(scores, key[None, :], first[:, None], last[:, None])
        weights = tl.exp2(scores - log_total[:, None])
        total = add_mixture(total, weights * (all_pairs(g, values) - baseline[:, None]) * slope, keys)
    store_heads(grad_q + index * SIZE, live, scaled(total, scale), SIZE)


@triton.jit(do_not_specialize=[*VARYING, "query_starts"])
def _for_keys(
    q, k, v, grad, log_totals, baselines, grad_k, grad_v, lengths, query_starts,
    starts, count, tiles_per_sequence, reach, behind, ahead, scale, cap, slopes,
    GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Scores are `[keys, rows]` here, so that they enter the next products from registers.

    `starts` are those of the keys, and of the queries too unless there are `query_starts`.
    """
    sequence, key_start, length, block = find_tile(
        tl.program_id(0), starts, count, tiles_per_sequence, 1, KEYS
    )
    if block >= length:
        return
    start = key_start
    queries = length
    first_position = length * 0
    if query_starts is not None:
        start = tl.load(query_starts + sequence)
        queries = tl.load(query_starts + sequence + 1) - start
        first_position = tl.load(lengths + sequence) - queries
    dtype: tl.constexpr = q.dtype.element_ty
    key = block + tl.arange(0, KEYS)
    at = _key_index(key, key_start)
    real = key < length
    keys = load_heads(k + at * SIZE, real, dtype, SIZE)
    values = load_heads(v + at * VALUE_SIZE, real, dtype, VALUE_SIZE)

    # The queries that may see these keys. With `reach`, that is any earlier one too.
    low = tl.maximum(block - first_position - ahead, 0)
    high = tl.minimum(block - first_position + KEYS + behind, queries)
    if reach is not None:
        low *= 0

    total_k = zero_heads(KEYS, SIZE)
    total_v = zero_heads(KEYS, VALUE_SIZE)
    for row in range(low * GROUP, high * GROUP, ROWS):
        rows = row + tl.arange(0, ROWS)
        position, token, head, index, live = _rows(rows, start, queries, first_position, GROUP)
        query = load_heads(q + index * SIZE, live, dtype, SIZE)
        g = load_heads(grad + index * VALUE_SIZE, live, dtype, VALUE_SIZE)
        log_total = tl.load(log_totals + index, live, other=float("inf")) * LOG2_E
        products = all_pairs(keys, query)
        scores, slope = score(products, position[None, :], head[None, :], key[:, None], scale, cap, slopes)
        earliest = first_position + row // GROUP
        latest = first_position + (row + ROWS - 1) // GROUP
        if (block < latest - behind) | (block + KEYS > tl.minimum(earliest + ahead + 1, length)):
            first, last = seen_keys(position, token, length, reach, behind, ahead)
            scores = hide(scores, key[:, None], first[None, :], last[None, :])
        weights = tl.exp2(scores - log_total[None, :])
        if grad_v is not None:
            total_v = add_mixture(total_v, weights, g)
        if grad_k is not None:
            baseline = load_float(baselines + index, live)
            total_k = add_mixture(
                total_k, weights * (all_pairs(values, g) - baseline[None, :]) * slope, query
            )
    if grad_k is not None:
        store_heads(grad_k + at * SIZE, real, scaled(total_k, scale), SIZE)
    if grad_v is not None:
        store_heads(grad_v + at * VALUE_SIZE, real, total_v, VALUE_SIZE)
