"""How the choices of experts are sorted and cut into tiles. The host never learns how many each expert has.

Choices of the expert -1, which another rank holds, come last, as if they were those of one more expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from zoo.kernels.triton.common import indices, launch

_SORTED = WeakTensorKeyDictionary()
_BAND = tl.constexpr(8)  # tiles of rows that run together, so that they find each other's weights in L2


def input_rows(x: Tensor, experts: Tensor) -> tuple[Tensor, int, int]:
    """The inputs as rows, their stride, and how many successive choices share each."""
    rows = x.flatten(0, -2)
    return rows, rows.stride(0), experts.shape[1] if x.dim() == 2 else 1


def sort_choices(experts: Tensor, count: int) -> Tensor:
    # The order is remembered for a new view, since the caller's tensor may be filled with other choices.
    view = experts.view(experts.shape)
    _SORTED[view] = by_expert(experts, count)
    return view


def by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The choices in the order of their experts, and int32 `[count + 2]`: where each expert's begin."""
    known = _SORTED.get(experts)
    if known and len(known[1]) == count + 2:
        return known
    chosen = experts.contiguous().flatten()
    order = torch.empty_like(chosen)
    bounds = chosen.new_empty(count + 2, dtype=torch.int32)
    launch(_sort, (count + 1,), chosen, len(chosen), order, bounds, BLOCK=1024)
    return order, bounds


def most_tiles(experts: Tensor, count: int, rows: int) -> int:
    """No expert wastes as much as a whole tile, which bounds their number."""
    return (experts.numel() + min(count + 1, experts.numel()) * (rows - 1)) // rows


@triton.jit
def _choices(chosen, at, choices):
    absent = tl.num_programs(0) - 1
    expert = tl.load(chosen + at, at < choices, other=absent + 1).to(tl.int32)
    return tl.where(expert < 0, absent, expert)


@triton.jit(do_not_specialize=["choices"])
def _sort(chosen, choices, order, bounds, BLOCK: tl.constexpr):
    """A counting sort in one launch, where torch takes several. Each program places one expert's choices."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, choices, BLOCK):
        earlier += (_choices(chosen, start + tl.arange(0, BLOCK), choices) < expert).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(bounds + expert, place)
    for start in range(0, choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_chosen = (_choices(chosen, at, choices) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(is_chosen, 0) - 1, at, is_chosen == 1)
        place += tl.sum(is_chosen, 0)
    tl.store(bounds + expert + 1, place, expert == tl.num_programs(0) - 1)


@triton.jit
def tile_and_columns(outputs, SIDE: tl.constexpr):
    """This program's tile of rows, and its outputs."""
    across = tl.cdiv(outputs, SIDE)
    first = tl.program_id(0) // (_BAND * across) * _BAND
    height = tl.minimum(tl.num_programs(0) // across - first, _BAND)
    within = tl.program_id(0) - first * across
    return first + within % height, (within // height).to(tl.int64) * SIDE + indices(SIDE)


@triton.jit
def find_tile(index, bounds, count, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """The expert of tile `index`, which is more than `count` if it has none, and which of its tiles it is."""
    experts = tl.arange(0, EXPERTS)
    ends = tl.load(bounds + experts + 1, experts <= count, other=0)
    sizes = ends - tl.load(bounds + experts, experts <= count, other=0)
    tiles = tl.cdiv(sizes, ROWS)
    earlier = tl.cumsum(tiles, 0) <= index
    return tl.sum(earlier.to(tl.int32), 0).to(tl.int64), index - tl.sum(tl.where(earlier, tiles, 0), 0)


@triton.jit
def tile_choices(order, bounds, expert, tile, ROWS: tl.constexpr):
    """A tile's choices, and which of them are real."""
    row = tl.load(bounds + expert) + tile * ROWS + indices(ROWS)
    live = row < tl.load(bounds + expert + 1)
    return tl.load(order + row, live, other=0), live
