"""How the choices of experts are cut into tiles. The host never learns how many each expert has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import indices


def input_rows(x: Tensor, experts: Tensor) -> tuple[Tensor, int, int]:
    """The inputs as rows, their stride, and how many choices in turn share each."""
    rows = x.flatten(0, -2)
    return rows, rows.stride(0), experts.shape[1] if x.dim() == 2 else 1


def by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The choices in the order of their experts, and where each expert's begin."""
    chosen, order = experts.flatten().sort(stable=True)
    return order, torch.searchsorted(chosen, torch.arange(count + 1, device=experts.device), out_int32=True)


def most_tiles(experts: Tensor, count: int, rows: int) -> int:
    """No expert wastes as much as a whole tile, which bounds their number."""
    return experts.numel() // rows + min(count, experts.numel())


@triton.jit
def find_tile(bounds, count, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, which is `count` or more if it has none, and which of its tiles to take."""
    each = tl.arange(0, EXPERTS)
    sizes = tl.load(bounds + each + 1, each < count, other=0) - tl.load(bounds + each, each < count, other=0)
    tiles = tl.cdiv(sizes, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32), 0).to(tl.int64)
    return expert, tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)


@triton.jit
def tile_choices(order, bounds, expert, tile, ROWS: tl.constexpr):
    """A tile's choices, and which of them are real. Both are `[ROWS, 1]`."""
    row = tl.load(bounds + expert) + tile * ROWS + indices(ROWS)
    live = row < tl.load(bounds + expert + 1)
    return tl.load(order + row, live, other=0)[:, None], live[:, None]
