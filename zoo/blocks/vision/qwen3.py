"""The tower of Qwen3-VL and Qwen3.5: Qwen's without windows, and with a table of positions."""

from collections.abc import Sequence
from functools import partial
from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.blocks import MLP, LayerNorm, Scope, Weight
from zoo.blocks.vision.parts import PatchProjection, Projector, grid_axes, patch_batch
from zoo.blocks.vision.qwen import patch_axes, patch_shape, qwen_layers
from zoo.core.config import Config

_LINEARS = ("linear_fc1", "linear_fc2")


class Qwen3Tower(nn.Module):
    """Gives each token's row of `outputs` columns, and beside it one from each of the layers `tapped`."""

    def __init__(self, at: Scope, config: Config, outputs: int, tapped: Sequence[int] = ()) -> None:
        super().__init__()
        width = config.size("hidden_size")
        inner = config.size("intermediate_size")
        self.merge = config.size("spatial_merge_size")
        self.tapped = list(tapped)
        self.patches = PatchProjection(at / "patch_embed.proj", width, patch_shape(config), bias=True)
        self.positions = Weight(at, "pos_embed.weight", config.size("num_position_embeddings"), width)
        norm = partial(LayerNorm, width=width, eps=1e-6)
        activation = config.text("hidden_act")
        mlp = partial(MLP, width=width, inner=inner, activation=activation, up=_LINEARS[0], down=_LINEARS[1])
        self.layers = qwen_layers(at, config, width, norm, mlp)
        merged = width * self.merge**2

        def merger(at: Scope, normed: int) -> nn.Module:
            projector = Projector(at, _LINEARS, (merged, merged, outputs), "gelu")
            return nn.Sequential(LayerNorm(at / "norm", normed, 1e-6), projector)

        self.merger = merger(at / "merger", width)
        self.taps = nn.ModuleList(
            merger(at / "deepstack_merger_list" / i, merged) for i in range(len(tapped))
        )

    def forward(self, patches: Tensor, frames: int, rows: int, columns: int) -> Tensor:
        """The grid is counted in tokens."""
        merge = self.merge
        tokens = grid_axes(frames, rows, columns)
        batch = patch_batch([rows * columns * merge**2] * frames, patches.device)
        axes = patch_axes(tokens, merge).to(patches.device)
        batch.axes = axes
        stretched = self._stretched(rows * merge, columns * merge)
        x = self.patches(patches) + stretched[axes[:, 1], axes[:, 2]].to(patches.dtype)
        features = []
        for index, layer in enumerate(self.layers):
            x = layer(x, batch)
            if index in self.tapped:
                merger = self.taps[self.tapped.index(index)]
                features.append(merger(x.view(len(tokens), -1)))
        return torch.cat([self.merger(x), *features], 1)

    def _stretched(self, *grid: int) -> Tensor:
        """The square table of positions as float32 `[rows, columns, width]`."""
        table = self.positions()
        side = isqrt(len(table))
        square = table[: side**2].float().view(1, side, side, -1).movedim(3, 1)
        return F.interpolate(square, grid, mode="bilinear", align_corners=True)[0].movedim(0, 2)


def tapped_layers(config: Config) -> list[int]:
    named = config.get("deepstack_visual_indexes", [])
    depth = config.size("depth")
    if not isinstance(named, list | tuple) or list(named) != [i for i in range(depth) if i in named]:
        raise ValueError(
            f"the config's deepstack_visual_indexes is {named!r:.80}, "
            f"but must name some of the tower's {depth} layers in order"
        )
    return list(named)
