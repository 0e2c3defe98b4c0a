"""A stored layer whose scales form a grid."""

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.layer import FLOATS, QuantizedLayer
from loaders.quantized.weight import ceil_div


class BlockLayer(QuantizedLayer):
    """A layer whose scales form a grid over the weight."""

    def expect_scales(self, part: str, *dtypes: torch.dtype) -> None:
        stored = self.stored(part)
        single = stored is not None and torch.Size(stored.shape).numel() == 1
        # Only the scales tell the tensor's one from one for each row.
        self.block_rows = self.outputs if single and not self.scheme.columns else self.scheme.rows
        band = self.outputs // self.bands
        if self.bands > 1 and stored and stored.shape[:1] == (self.bands,):
            self.block_rows = band if band <= self.scheme.rows or not self.scheme.columns else self.block_rows
        afresh = (self.bands * ceil_div(band, self.block_rows),)
        if self.bands > 1 and band % self.block_rows and stored and stored.shape[:1] == afresh:
            # Blocks are read as running on from gate to up, but these scales fit ones that start afresh.
            raise CheckpointError(
                f"{self.name} stacks layers of {band} outputs, but its blocks have {self.block_rows}"
            )
        self.grid, self.scale_part = (ceil_div(self.outputs, self.block_rows), self.group_count), part
        self.expect_grid(part, *FLOATS, *dtypes)

    def expect_grid(self, part: str, *dtypes: torch.dtype) -> None:
        flat = [self.grid[:1]] if self.group_count == 1 else []
        spaced = (self.grid[0], 1, self.grid[1], 1)  # ModelOpt's, for blocks
        self.expect(part, dtypes, self.grid, spaced, *flat, *([()] if self.grid == (1, 1) else []))

    def grid_rows(self, part: str, rows: range) -> Tensor:
        grid = self.part(part).reshape(self.grid)
        grid = self.numbers(part, grid) if part == self.scale_part else grid
        return grid[torch.arange(rows.start, rows.stop) // self.block_rows]

    def scales(self, rows: range) -> Tensor:
        return self.grid_rows(self.scale_part, rows)
