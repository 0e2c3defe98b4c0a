"""What attention's forward and backward kernels share: their tiles, their grid, and their scores.

A tile's rows are the (query, head) pairs that share one KV head, so keys are read once for the whole group.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.attention import AttentionSpec, Sequences
from zoo.kernels.triton.common import soft_cap
from zoo.kernels.triton.hardware import on_hopper

LOG2_E = tl.constexpr(1.4426950408889634)
# These change from call to call, in value or in alignment, and each change would compile the kernel again.
VARYING = ["starts", "count", "tiles_per_sequence", "lengths", "key_starts", "reach", "behind", "ahead"]
_UNLIMITED = 2**30


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    def options(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "KEYS": self.keys, "num_warps": self.warps, "num_stages": self.stages}


# For each pass, by the largest head size: the tile on Hopper, and elsewhere. wgmma takes 64 rows for each
# four warps. The sizes are those that fit in registers.
_TILES = {
    "decode": {
        128: (Tile(16, 64, 4, 3), Tile(16, 64, 4, 2)),
        256: (Tile(16, 32, 4, 3), Tile(16, 32, 4, 2)),
        1024: (Tile(16, 16, 8, 3), Tile(16, 16, 8, 1)),
    },
    "forward": {
        128: (Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)),
        256: (Tile(128, 16, 8, 3), Tile(32, 32, 8, 2)),
        1024: (Tile(32, 32, 8, 2), Tile(16, 16, 8, 1)),
    },
    "exact": {
        128: (Tile(64, 64, 4, 3), Tile(64, 64, 4, 2)),
        256: (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
        1024: (Tile(16, 16, 8, 3), Tile(16, 16, 8, 1)),
    },
    "queries": {
        128: (Tile(128, 64, 8, 3), Tile(64, 32, 4, 2)),
        256: (Tile(128, 32, 8, 2), Tile(32, 32, 8, 1)),
        1024: (Tile(16, 16, 8, 2), Tile(16, 16, 8, 1)),
    },
    "keys": {
        128: (Tile(32, 128, 8, 3), Tile(32, 64, 4, 2)),
        256: (Tile(32, 128, 8, 2), Tile(32, 32, 8, 1)),
        1024: (Tile(16, 16, 8, 2), Tile(16, 16, 8, 1)),
    },
}
LARGEST_HEAD = 1024


def tile_for(name: str, q: Tensor, size: int) -> Tile:
    if size > LARGEST_HEAD:
        raise ValueError(f"attention on a GPU takes heads of up to {LARGEST_HEAD} values, not {size}")
    if q.dtype == torch.float32:
        return _float32_tile(name, size)
    hopper, other = next(tiles for largest, tiles in _TILES[name].items() if size <= largest)
    return hopper if on_hopper(q) else other


def _float32_tile(name: str, size: int) -> Tile:
    """Its products run without tensor cores, so only the side that they sum over must be 16.

    Wide heads fit in 99 KB of shared memory only if the other side, which a program holds, is shorter.
    """
    warps = 8 if size > 128 else 4
    resident = 4 if size > 256 else 16
    if name == "keys":
        return Tile(rows=16, keys=resident, warps=warps, stages=1)
    return Tile(rows=resident, keys=16, warps=warps, stages=1)


def token_grid(tokens: int, sequences: Sequences, per_token: int, side: int) -> tuple[int, tuple[Any, ...]]:
    """The number of tiles of `side` rows to launch, and the arguments of `find_tile`.

    The host knows only the longest sequence. If they are all about that long, each gets that many tiles. If
    not, tiles are allotted by tokens, and each sequence may leave one idle.
    """
    count = len(sequences.starts) - 1
    tiles_per_sequence = triton.cdiv(sequences.longest_query * per_token, side)
    by_tokens = tokens * per_token // side + count
    is_even = count * tiles_per_sequence <= by_tokens
    return min(count * tiles_per_sequence, by_tokens), (
        sequences.starts.contiguous(),
        count,
        tiles_per_sequence if is_even else 0,
    )


@triton.jit
def find_tile(index, starts, count, tiles_per_sequence, PER_TOKEN: tl.constexpr, SIDE: tl.constexpr):
    """The sequence of tile `index`, its first token and number of tokens, and the tile's first row in it.

    Tokens count from the first sequence's. If `tiles_per_sequence` is 0, sequence s has the tiles from
    `start * PER_TOKEN // SIDE + s` on.
    """
    origin = tl.load(starts)
    if tiles_per_sequence > 0:
        sequence = index // tiles_per_sequence
        tile = index % tiles_per_sequence
    else:
        sequence = index * 0
        tile = index
        beyond = count
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            candidate = index - (tl.load(starts + middle) - origin) * PER_TOKEN // SIDE - middle
            if candidate >= 0:
                sequence = middle
                tile = candidate
            else:
                beyond = middle
    start = tl.load(starts + sequence)
    return sequence, start - origin, tl.load(starts + sequence + 1) - start, tile * SIDE


def key_layout(sequences: Sequences) -> tuple[Tensor | None, Tensor | None]:
    """The `lengths` and `key_starts` of `find_keys`, for attention with no cache."""
    if sequences.key_starts is None:
        return None, None
    return sequences.lengths.contiguous(), sequences.key_starts.contiguous()


@triton.jit
def find_keys(sequence, start, queries, lengths, key_starts):
    """The row of a sequence's first key, the number of its keys, and the position of its first query."""
    key_start = start
    length = queries
    if lengths is not None:
        length = tl.load(lengths + sequence)
    first_position = length - queries
    if key_starts is not None:
        key_start = tl.load(key_starts + sequence)
        length = tl.load(key_starts + sequence + 1) - key_start
    return key_start, length, first_position


def scoring(spec: AttentionSpec, sequences: Sequences) -> tuple[Any, ...]:
    """The arguments with which every attention kernel ends. A query sees `behind` and `ahead` of itself."""
    reach = sequences.reach.contiguous() if spec.causal and sequences.reach is not None else None
    behind = min(spec.window or _UNLIMITED, _UNLIMITED) - 1
    cap = float(spec.soft_cap) if spec.soft_cap else None
    slopes = _slopes(spec.slopes, sequences.starts.device) if spec.slopes else None
    return reach, behind, 0 if spec.causal else behind, float(spec.scale), cap, slopes


@cache
def _slopes(slopes: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept for good, because captured graphs read it."""
    return torch.tensor(slopes, dtype=torch.float32, device=device)


@triton.jit
def seen_keys(position, token, length, reach, behind, ahead):
    """The first and the last key that each query sees."""
    last = position + ahead
    if reach is not None:
        last = tl.load(reach + token)
    return tl.maximum(position - behind, 0), tl.minimum(last, length - 1)


@triton.jit
def score(products, position, head, key, scale, cap, slopes):
    """Scores as powers of two, and the derivative of their cap."""
    if cap is None:
        scores = products * (scale * LOG2_E)
        slope = 1.0
    else:
        scores, slope = soft_cap(products * scale, cap)
        scores *= LOG2_E
    if slopes is not None:
        scores += tl.load(slopes + head) * LOG2_E * (key - position).to(tl.float32)
    return scores, slope


@triton.jit
def hide(scores, key, first, last):
    return tl.where((key >= first) & (key <= last), scores, float("-inf"))
