"""The chunked form of a recurrence: products within a chunk, and a state from one chunk to the next.

With the state S before a chunk, and the decays D between its tokens and `since` its start:

    written = gains * v                                              # Mamba-2
    written = (D * inverse(I + lower(gains * k k'))) @ (gains * (v - since * k S))    # the delta rule
    result  = since * q S + (D * q k') @ written
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from zoo.core.batch import Sequences
from zoo.core.state import SlotRows

_CHUNK = 64
_NEGLIGIBLE = -40.0  # the logarithm of a decay that is lost in any sum; lower ones lead to slow denormals


class _Chunk:
    """Tensors are float32 `[groups, heads in a group, tokens, width]`, with one head for q and k."""

    def __init__(self, inputs: Sequence[Tensor], rows: slice, delta: bool, state: Tensor) -> None:
        groups = inputs[0].shape[1]
        self.q, self.k, self.v, log_decays, self.gains = (_by_head(x[rows], groups) for x in inputs)
        # Float32 would round the small differences between large sums.
        sums = log_decays.double().cumsum(2)
        self.since = _exp(sums)
        self.until = _exp(sums[:, :, -1:] - sums)
        self.decays = _exp(sums - sums.mT).tril_()
        self.scores = (self.q @ self.k.mT) * self.decays
        if delta:
            self.likeness = self.k @ self.k.mT
            identity = torch.eye(sums.shape[2], dtype=torch.float32, device=sums.device)
            # The decays factor out of the inverse, which therefore holds no tiny values.
            self.solver = self.decays * torch.linalg.solve_triangular(
                self.gains * self.likeness, identity, upper=False, unitriangular=True
            )
            self.errors = torch.addcmul(self.v, self.since, self.k @ state, value=-1)
            self.written = self.solver @ (self.gains * self.errors)
        else:
            self.errors = self.v
            self.written = self.gains * self.v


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
    """The result, and with `keep` the states that `scan_backward` needs."""
    inputs = (q, k, v, log_decays, gains)
    out = v.new_empty(v.shape)
    spans = _chunks(sequences)
    _, groups, size = k.shape
    _, heads, width = v.shape
    shape = (groups, heads // groups, size, width)
    scale = size**-0.5 if delta else 1.0
    states = gains.new_empty(sum(map(len, spans)) if keep else 0, *shape)
    places = iter(states)
    for number, chunks in enumerate(spans):
        if slots is None:
            state = gains.new_zeros(shape)
        else:
            state = slots.values[int(slots.seats[number])].view(shape)
        for rows in chunks:
            if keep:
                next(places).copy_(state)
            chunk = _Chunk(inputs, rows, delta, state)
            result = (chunk.scores @ chunk.written).addcmul_(chunk.since, chunk.q @ state)
            out[rows] = _by_token(result.mul_(scale))
            state.mul_(chunk.since[:, :, -1:]).add_(chunk.k.mT @ (chunk.until * chunk.written))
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
    """The gradients of q, k, v, the decays' logarithms and the gains."""
    inputs = (q, k, v, log_decays, gains)
    places = reversed(states.unbind())
    grads = tuple(x.new_empty(x.shape) for x in inputs)
    scale = k.shape[2] ** -0.5 if delta else 1.0
    for chunks in reversed(_chunks(sequences)):
        grad_state = states.new_zeros(states.shape[1:])
        for rows in reversed(chunks):
            state = next(places)
            chunk = _Chunk(inputs, rows, delta, state)
            grad_out = _by_head(grad[rows], k.shape[1]) * scale
            chunk_grads = _chunk_backward(chunk, delta, state, grad_out, grad_state)
            for whole, part in zip(grads, chunk_grads, strict=True):
                whole[rows] = _by_token(part).view_as(whole[rows])
    return grads


def _chunk_backward(
    chunk: _Chunk, delta: bool, state: Tensor, grad_out: Tensor, grad_state: Tensor
) -> tuple[Tensor, ...]:
    """Also moves `grad_state` from the chunk's end to its start."""
    q = chunk.q
    k = chunk.k
    whole_decay = chunk.since[:, :, -1:]
    grad_written = (chunk.scores.mT @ grad_out).addcmul_(chunk.until, k @ grad_state)
    grad_scores = grad_out @ chunk.written.mT
    grad_read = chunk.since * grad_out
    grad_q = grad_read @ state.mT
    grad_k = (chunk.until * chunk.written) @ grad_state.mT

    # A decay from token j to token i gains from i's sum of logarithms, and loses from j's.
    pairs = grad_scores * chunk.scores
    leaving = _dots(grad_k, k)
    grad_sums = _dots(grad_q, q) - leaving
    grad_sums[:, :, -1:] += leaving.sum(2, True) + whole_decay * (state * grad_state).sum((2, 3), True)
    grad_state.mul_(whole_decay).add_(q.mT @ grad_read)

    grad_wanted = chunk.solver.mT @ grad_written if delta else grad_written
    grad_v = chunk.gains * grad_wanted
    grad_gains = _dots(grad_wanted, chunk.errors)
    grad_products = grad_scores.mul_(chunk.decays).sum(1, True)
    grad_k_within = grad_products.mT @ q
    if delta:
        grad_recalled = -chunk.since * grad_v
        grad_state += k.mT @ grad_recalled
        through_state = grad_recalled @ state.mT
        grad_k += through_state
        grad_sums += _dots(through_state, k)
        grad_system = (grad_wanted @ chunk.written.mT).mul_(chunk.decays).tril_(-1).neg_()
        along = grad_system * chunk.likeness
        grad_gains += along.sum(3, True)
        pairs.addcmul_(along, chunk.gains)
        grad_likeness = grad_system.mul_(chunk.gains).sum(1, True)
        grad_k_within += (grad_likeness + grad_likeness.mT) @ k
    pairs.tril_(-1)
    grad_sums += pairs.sum(3, True) - pairs.sum(2, True).mT
    grad_q = grad_q.sum(1, True) + grad_products @ k
    grad_k = grad_k.sum(1, True) + grad_k_within
    return grad_q, grad_k, grad_v, grad_sums.flip(2).cumsum(2).flip(2), grad_gains


def _chunks(sequences: Sequences) -> list[list[slice]]:
    """The rows of each sequence's chunks."""
    chunks = []
    for start, stop in pairwise(sequences.starts.tolist()):
        chunks.append([slice(first, min(first + _CHUNK, stop)) for first in range(start, stop, _CHUNK)])
    return chunks


def _by_head(x: Tensor, groups: int) -> Tensor:
    by_token = x.reshape(len(x), groups, x.shape[1] // groups, -1)
    return by_token.permute(1, 2, 0, 3).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _by_token(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)


def _exp(x: Tensor) -> Tensor:
    return x.float().clamp_(_NEGLIGIBLE, 0).exp_()


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(3, True)
