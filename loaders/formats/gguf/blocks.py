"""The GGUF tensor types that stay packed in memory, and how their blocks of bytes hold codes and scales.

Each type's parser takes the bytes as `[rows, blocks, bytes]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from loaders.quantized.fp4 import MXFP4
from loaders.quantized.layer import Scheme
from loaders.quantized.weight import Code, Nested, Quantized, ceil_div

_K_BLOCK = 256  # values in a block of a K type, which consists of several groups


class _Parsed(NamedTuple):
    """The first axis of `scales` and `factors` has a second entry if the type has minimums."""

    codes: Tensor  # [rows, blocks, values]
    scales: Tensor  # [1 or 2, rows, blocks]
    factors: Tensor | None = None  # [1 or 2, rows, blocks, groups]; a K type multiplies the scale by these


class BlockType(NamedTuple):
    scheme: Scheme
    values: int  # in a block
    nbytes: int  # of a block
    parse: Callable[[Tensor], _Parsed]

    def quantized(self, rows: Tensor, columns: range) -> Quantized:
        """Some `columns` of a weight, from the bytes of whole `rows`."""
        code = self.scheme.code
        group_size = self.scheme.columns or 1
        first_block = columns.start // self.values
        block_stop = ceil_div(columns.stop, self.values)
        parsed = self.parse(rows.unflatten(1, (-1, self.nbytes))[:, first_block:block_stop])
        # From here on, columns count from the start of the first block.
        start = columns.start - first_block * self.values
        stop = columns.stop - first_block * self.values
        used_groups, groups = (torch.arange(start, stop) // group_size).unique(return_inverse=True)
        if parsed.factors is None:
            nested = None
            scales = parsed.scales[0].float()
        else:
            block_of_group = used_groups * group_size // self.values
            nested = Nested(block_of_group, parsed.scales, parsed.factors.flatten(2)[..., used_groups])
            scales = nested.flat()[0]
        zeros = torch.full(scales.shape, code.zero or 0, dtype=torch.uint8)
        codes = parsed.codes.flatten(1)[:, start:stop]
        return Quantized(code, codes, groups, scales, zeros, nested)


def _float16s(blocks: Tensor, start: int, count: int = 1) -> Tensor:
    """The `count` numbers at byte `start` of each block, as `[count, rows, blocks]`."""
    octets = blocks[..., start : start + 2 * count].clone(memory_format=torch.contiguous_format)
    return octets.view(torch.float16).movedim(-1, 0)


def _unpack(octets: Tensor, run_bytes: int, bits: int) -> Tensor:
    """Unpack bit fields. In each run of bytes, all the lowest fields come first, and then the next ones."""
    runs = octets.unflatten(-1, (-1, run_bytes))
    mask = 2**bits - 1
    fields = [(runs >> shift) & mask for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(2)


def _parse_q4_0(blocks: Tensor) -> _Parsed:
    return _Parsed(_unpack(blocks[..., 2:], run_bytes=16, bits=4), _float16s(blocks, 0))


def _parse_q5_0(blocks: Tensor) -> _Parsed:
    high = _unpack(blocks[..., 2:6], run_bytes=1, bits=1)
    low = _unpack(blocks[..., 6:], run_bytes=16, bits=4)
    return _Parsed(low | (high << 4), _float16s(blocks, 0))


def _parse_q8_0(blocks: Tensor) -> _Parsed:
    codes = blocks[..., 2:] ^ 128  # from signed bytes to codes whose zero point is 128
    return _Parsed(codes, _float16s(blocks, 0))


def _parse_mxfp4(blocks: Tensor) -> _Parsed:
    scales = blocks[None, ..., 0].contiguous().view(torch.float8_e8m0fnu)
    return _Parsed(_unpack(blocks[..., 1:], run_bytes=16, bits=4), scales.float())


def _six_bit_factors(blocks: Tensor) -> Tensor:
    """The eight factors of the scale and the eight of the minimum, which lie in bytes 4 to 15.

    The first four of each are the low six bits of a byte. The other four have their low four bits in the last
    bytes, and their high two bits above the first four.
    """
    first_bytes = torch.stack(blocks[..., 4:12].chunk(2, -1))
    last_bytes = blocks[..., 12:16]
    low = torch.stack([last_bytes & 15, last_bytes >> 4])
    high = first_bytes >> 6
    return torch.cat([first_bytes & 63, low | (high << 4)], -1).view(torch.int8)


def _parse_q4_k(blocks: Tensor) -> _Parsed:
    codes = _unpack(blocks[..., 16:], run_bytes=32, bits=4)
    return _Parsed(codes, _float16s(blocks, 0, count=2), _six_bit_factors(blocks))


def _parse_q5_k(blocks: Tensor) -> _Parsed:
    high = _unpack(blocks[..., 16:48], run_bytes=32, bits=1)
    low = _unpack(blocks[..., 48:], run_bytes=32, bits=4)
    return _Parsed(low | (high << 4), _float16s(blocks, 0, count=2), _six_bit_factors(blocks))


def _parse_q6_k(blocks: Tensor) -> _Parsed:
    low = _unpack(blocks[..., :128], run_bytes=64, bits=4)
    high = _unpack(blocks[..., 128:192], run_bytes=32, bits=2)
    factors = blocks[None, ..., 192:208].view(torch.int8)
    return _Parsed(low | (high << 4), _float16s(blocks, 208), factors)


def _scheme(width: int, group_size: int, nested: int | None = None, has_mins: bool = False) -> Scheme:
    return Scheme.of(Code.integer(width, torch.float16, nested, has_mins), group_size)


PACKED = {
    "Q4_0": BlockType(_scheme(4, 32), 32, 18, _parse_q4_0),
    "Q5_0": BlockType(_scheme(5, 32), 32, 22, _parse_q5_0),
    "Q8_0": BlockType(_scheme(8, 32), 32, 34, _parse_q8_0),
    "MXFP4": BlockType(Scheme.of(MXFP4, 32), 32, 17, _parse_mxfp4),
    "Q4_K": BlockType(_scheme(4, 32, nested=_K_BLOCK, has_mins=True), _K_BLOCK, 144, _parse_q4_k),
    "Q5_K": BlockType(_scheme(5, 32, nested=_K_BLOCK, has_mins=True), _K_BLOCK, 176, _parse_q5_k),
    "Q6_K": BlockType(_scheme(6, 16, nested=_K_BLOCK), _K_BLOCK, 210, _parse_q6_k),
}
