"""A stored layer whose scales form a grid over the weight, with one scale for each block."""

from math import prod

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.layer import FLOATS, QuantizedLayer
from loaders.quantized.weight import ceil_div


class BlockLayer(QuantizedLayer):
    """A block may be the whole tensor, a row, a group within a row, or a tile of several rows."""

    def expect_scales(self, part: str, *dtypes: torch.dtype) -> None:
        """Work out the grid from the scales in `part`, which are floats or have one of `dtypes`."""
        self.scale_part = part
        self.block_rows = self._rows_per_block(part)
        self.grid_shape = (ceil_div(self.outputs, self.block_rows), self.group_count)
        self.expect_grid(part, *FLOATS, *dtypes)

    def expect_grid(self, part: str, *dtypes: torch.dtype) -> None:
        """Refuse a part that does not have one value for each block, in any of the shapes that tools use."""
        grid_rows, grid_columns = self.grid_shape
        shapes: list[tuple[int, ...]] = [
            self.grid_shape,
            (grid_rows, 1, grid_columns, 1),
        ]  # that is ModelOpt's
        if grid_columns == 1:
            shapes.append((grid_rows,))
        if self.grid_shape == (1, 1):
            shapes.append(())
        self.expect(part, dtypes, *shapes)

    def read_grid(self, part: str, rows: range) -> Tensor:
        """The values of a part's grid for each of the weight's `rows`, as `[rows, groups]`."""
        grid = self.read_part(part).reshape(self.grid_shape)
        if part == self.scale_part:
            grid = self.decode_scales(part, grid)
        return grid[torch.arange(rows.start, rows.stop) // self.block_rows]

    def scales(self, rows: range) -> Tensor:
        return self.read_grid(self.scale_part, rows)

    def _rows_per_block(self, part: str) -> int:
        """A config does not always tell one scale for the tensor from one for each row, but the scales do."""
        scales = self.stored(part)
        if scales is None:
            return self.scheme.rows
        spans_all_columns = not self.scheme.columns
        if spans_all_columns and prod(scales.shape) == 1:
            return self.outputs
        if self.fused_layers <= 1:
            return self.scheme.rows

        layer_rows = self.outputs // self.fused_layers
        has_scales_for_each_layer = scales.shape[:1] == (self.fused_layers,)
        if has_scales_for_each_layer and (spans_all_columns or layer_rows <= self.scheme.rows):
            return layer_rows
        # Blocks are read as running on from gate to up. Scales for blocks that start afresh would be misread.
        grid_rows_if_afresh = self.fused_layers * ceil_div(layer_rows, self.scheme.rows)
        if layer_rows % self.scheme.rows and scales.shape[:1] == (grid_rows_if_afresh,):
            raise CheckpointError(
                f"{self.name} stacks layers of {layer_rows} outputs, but its blocks have {self.scheme.rows}"
            )
        return self.scheme.rows
