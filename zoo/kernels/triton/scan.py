"""The chunked form of a recurrence, with the maths and names of the torch passes.

A program takes some columns of one head through a sequence's chunks. Products with a 16-bit model's values
round both sides to its type, while the state and the triangular inverse stay in float32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.core.batch import Sequences
from zoo.core.state import SlotRows
from zoo.kernels.triton.common import (
    below_if,
    dot,
    dot_size,
    indices,
    launch,
    load_float,
    program,
    slot_arguments,
)

_CHUNK = 32
_COLUMNS = 32


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decays: Tensor,
    gains: Tensor,
    delta: bool,
    sequences: Sequences,
    slots: SlotRows | None = None,
    keep: bool = False,
) -> tuple[Tensor, Tensor]:
    grid, options = _plan(k, v, delta, sequences)
    # A sequence's states begin at `start // _CHUNK + its number`, which needs no length from the device.
    count = len(v) // _CHUNK + len(sequences.lengths) if keep else 0
    out = v.new_empty(v.shape)
    states = v.new_empty(count, v.shape[1], k.shape[2], v.shape[2])
    inputs = (x.contiguous() for x in (q, k, v, log_decays, gains))
    launch(_scan, grid, *inputs, out, states if keep else None, *slot_arguments(sequences, slots), **options)
    return out, states


def scan_backward(
    grad: Tensor,
    states: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decays: Tensor,
    gains: Tensor,
    delta: bool,
    sequences: Sequences,
) -> tuple[Tensor, ...]:
    grid, options = _plan(k, v, delta, sequences)
    tokens, groups, size = k.shape
    heads = v.shape[1]
    blocks = grid[2]
    # Each head and each block of columns has a term of these.
    grad_q, grad_k = (gains.new_empty(tokens, groups, heads // groups * blocks, size) for _ in range(2))
    grad_decays, grad_gains = (gains.new_empty(tokens, heads, blocks) for _ in range(2))
    grads = grad_q, grad_k, v.new_empty(v.shape), grad_decays, grad_gains
    inputs = (x.contiguous() for x in (q, k, v, log_decays, gains, grad))
    launch(_scan_backward, grid, *inputs, states, *grads, sequences.starts, **options)
    return (
        grad_q.sum(2).to(q.dtype),
        grad_k.sum(2).to(k.dtype),
        grads[2],
        grad_decays.sum(2),
        grad_gains.sum(2),
    )


def _plan(k: Tensor, v: Tensor, delta: bool, sequences: Sequences) -> tuple[tuple[int, ...], dict[str, Any]]:
    _, groups, size = k.shape
    _, heads, width = v.shape
    columns = dot_size(width, _COLUMNS // 2 if v.dtype == torch.float32 else _COLUMNS)
    options = {"DELTA": delta, "SCALE": size**-0.5 if delta else 1.0, "GROUPS": groups, "HEADS": heads}
    options |= {"SIZE": size, "WIDTH": width, "KEYS": dot_size(size), "COLUMNS": columns, "CHUNK": _CHUNK}
    options |= {"num_stages": 1, "num_warps": 8 if size > 64 else 4}
    return (len(sequences.lengths), heads, triton.cdiv(width, columns)), options


@triton.jit
def _times(a, b, like):
    return dot(a.to(like.dtype), b.to(like.dtype))


@triton.jit
def _inverse(system, CHUNK: tl.constexpr):
    """Of the identity plus the part below the diagonal, from diagonal blocks that double in size."""
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -system, 0.0))
    level = 1
    while (1 << level) < CHUNK:
        between = tl.where((i > j) & ((i ^ j) >> level == 1), system, 0.0)
        inverse -= dot(dot(inverse, between), inverse)
        level += 1
    return inverse


@triton.jit
def _read_chunk(
    q, k, v, log_decays, gains, state, token, real, DELTA: tl.constexpr, GROUPS: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """Rows past the sequence's end neither decay nor write."""
    head = program(1)
    key = indices(KEYS)[None, :]
    column = program(2) * COLUMNS + indices(COLUMNS)[None, :]
    keys = (token[:, None] * GROUPS + head // (HEADS // GROUPS)) * SIZE + key
    q = tl.load(q + keys, real[:, None] & (key < SIZE), other=0.0)
    k = tl.load(k + keys, real[:, None] & (key < SIZE), other=0.0)
    token_head = token * HEADS + head
    errors = load_float(v + token_head[:, None] * WIDTH + column, real[:, None] & (column < WIDTH))
    steps = load_float(log_decays + token_head, real)
    gains = load_float(gains + token_head, real)[:, None]
    sums = tl.cumsum(steps, 0)
    whole = tl.sum(steps, 0)
    since = tl.exp(sums)[:, None]
    until = tl.exp(tl.minimum(whole - sums, 0.0))[:, None]
    decays = tl.exp(tl.minimum(sums[:, None] - sums[None, :], 0.0))
    decays = tl.where(token[:, None] >= token[None, :], decays, 0.0)
    likeness, solver = decays, decays  # which Mamba-2 does not use
    if DELTA:
        likeness = dot(k, tl.trans(k))
        solver = decays * _inverse(gains * likeness, CHUNK)
        errors -= since * _times(k, state, k)
        written = dot(solver, gains * errors)
    else:
        written = gains * errors
    scores = dot(q, tl.trans(k)) * decays
    return q, k, since, until, tl.exp(whole), scores, written, (gains, decays, likeness, solver, errors)


@triton.jit
def _scan(
    q, k, v, log_decays, gains, out, states, starts, lengths, slots, slot_stride, slot_rows,
    DELTA: tl.constexpr, SCALE: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    sequence = program(0)
    head = program(1)
    key = indices(KEYS)[:, None]
    column = program(2) * COLUMNS + indices(COLUMNS)[None, :]
    cells = (head * SIZE + key) * WIDTH + column
    cell_mask = (key < SIZE) & (column < WIDTH)
    start = tl.load(starts + sequence)
    stop = tl.load(starts + sequence + 1)
    state = tl.zeros((KEYS, COLUMNS), tl.float32)
    if slots is not None:
        slot = slots + tl.load(slot_rows + sequence) * slot_stride + cells
        slot_mask = cell_mask & below_if(key, SIZE, tl.load(lengths + sequence) > 0)
        state = load_float(slot, slot_mask)
    for first in range(start, stop, CHUNK):
        if states is not None:
            tl.store(states + (first // CHUNK + sequence) * (HEADS * SIZE * WIDTH) + cells, state, cell_mask)
        token = first + indices(CHUNK)
        own_q, own_k, since, until, whole, scores, written, _ = _read_chunk(
            q, k, v, log_decays, gains, state, token, token < stop,
            DELTA, GROUPS, HEADS, SIZE, WIDTH, KEYS, COLUMNS, CHUNK,
        )  # fmt: skip
        result = SCALE * (since * _times(own_q, state, own_q) + _times(scores, written, own_q))
        places = (token[:, None] * HEADS + head) * WIDTH + column
        tl.store(out + places, result, (token[:, None] < stop) & (column < WIDTH))
        state = whole * state + _times(tl.trans(own_k), until * written, own_k)
    if slots is not None:
        tl.store(slot, state, slot_mask)


@triton.jit
def _scan_backward(
    q, k, v, log_decays, gains, grad, states, grads_q, grads_k, grads_v, grads_decays, grads_gains, starts,
    DELTA: tl.constexpr, SCALE: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    sequence = program(0)
    head = program(1)
    key = indices(KEYS)
    column = program(2) * COLUMNS + indices(COLUMNS)[None, :]
    cells = (head * SIZE + key[:, None]) * WIDTH + column
    cell_mask = (key[:, None] < SIZE) & (column < WIDTH)
    below = indices(CHUNK)[:, None] > indices(CHUNK)[None, :]
    start = tl.load(starts + sequence)
    stop = tl.load(starts + sequence + 1)
    chunks = tl.cdiv(stop - start, CHUNK)
    grad_state = tl.zeros((KEYS, COLUMNS), tl.float32)
    for done in range(chunks):
        first = start + (chunks - 1 - done) * CHUNK
        state = load_float(states + (first // CHUNK + sequence) * (HEADS * SIZE * WIDTH) + cells, cell_mask)
        token = first + indices(CHUNK)
        real = token < stop
        own_q, own_k, since, until, whole, scores, written, rest = _read_chunk(
            q, k, v, log_decays, gains, state, token, real,
            DELTA, GROUPS, HEADS, SIZE, WIDTH, KEYS, COLUMNS, CHUNK,
        )  # fmt: skip
        gain, decays, likeness, solver, errors = rest
        places = (token[:, None] * HEADS + head) * WIDTH + column
        wanted = real[:, None] & (column < WIDTH)
        grad_out = SCALE * load_float(grad + places, wanted)
        grad_wanted = _times(tl.trans(scores), grad_out, own_q) + until * _times(own_k, grad_state, own_q)
        grad_scores = _times(grad_out, tl.trans(written), own_q)
        grad_q = _times(since * grad_out, tl.trans(state), own_q)
        grad_k = _times(until * written, tl.trans(grad_state), own_q)
        pairs = grad_scores * scores
        leaving = tl.sum(grad_k * own_k, 1)
        grad_sums = tl.sum(grad_q * own_q, 1) - leaving
        grad_whole = tl.sum(leaving, 0) + whole * tl.sum(state * grad_state)
        grad_state = whole * grad_state + _times(tl.trans(own_q), since * grad_out, own_q)
        if DELTA:
            grad_wanted = dot(tl.trans(solver), grad_wanted)
        grad_gains = tl.sum(grad_wanted * errors, 1)
        if DELTA:
            grad_recalled = -since * gain * grad_wanted
            grad_state += _times(tl.trans(own_k), grad_recalled, own_q)
            through_state = _times(grad_recalled, tl.trans(state), own_q)
            grad_sums += tl.sum(through_state * own_k, 1)
            grad_system = tl.where(below, -_times(grad_wanted, tl.trans(written), own_q) * decays, 0.0)
            grad_gains += tl.sum(grad_system * likeness, 1)
            grad_likeness = grad_system * gain
            pairs += grad_likeness * likeness
            grad_k += through_state + _times(grad_likeness + tl.trans(grad_likeness), own_k, own_q)
        pairs = tl.where(below, pairs, 0.0)
        grad_sums += tl.sum(pairs, 1) - tl.sum(pairs, 0)
        grad_q += _times(grad_scores * decays, own_k, own_q)
        grad_k += _times(tl.trans(grad_scores * decays), own_q, own_q)

        terms = (token * HEADS + head) * tl.num_programs(2) + program(2)
        tl.store(
            grads_q + terms[:, None] * SIZE + key[None, :], grad_q, real[:, None] & (key[None, :] < SIZE)
        )
        tl.store(
            grads_k + terms[:, None] * SIZE + key[None, :], grad_k, real[:, None] & (key[None, :] < SIZE)
        )
        tl.store(grads_v + places, gain * grad_wanted, wanted)
        tl.store(grads_decays + terms, tl.cumsum(grad_sums, 0, reverse=True) + grad_whole, real)
        tl.store(grads_gains + terms, grad_gains, real)
