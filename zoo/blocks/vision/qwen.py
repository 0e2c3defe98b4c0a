"""Qwen's tower, which takes images and videos of any size."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from zoo.blocks import AttentionKeys, Layer, Residual, Scope
from zoo.blocks.vision.parts import PatchProjection, Projector, grid_axes, patch_batch, tower_attention
from zoo.blocks.vision.rotary import PatchRotary
from zoo.core.config import Config

Builder = Callable[[Scope], nn.Module]


def qwen_layers(at: Scope, config: Config, width: int, norm: Builder, mlp: Builder) -> nn.ModuleList:
    heads = config.size("num_heads")
    rotary = PatchRotary(config, width // heads)
    keys = AttentionKeys("qkv", "proj")

    def layer(at: Scope) -> Layer:
        attention = tower_attention(at / "attn", width, heads, keys=keys, bias=True, rotary=rotary)
        return Layer(
            attention=Residual(at, attention, before=norm(at / "norm1")),
            mlp=Residual(at, mlp(at / "mlp"), before=norm(at / "norm2")),
        )

    return nn.ModuleList(layer(at / "blocks" / index) for index in range(config.size("depth")))


def patch_axes(tokens: Tensor, merge: int) -> Tensor:
    """The frame, row and column of each patch, from those of the tokens that they merge into."""
    return (tokens[:, None] * torch.tensor([1, merge, merge]) + grid_axes(1, merge, merge)).flatten(0, 1)


class QwenTower(nn.Module):
    """Patches come in squares that merge into one token each. They attend within their frame.

    With a `window`, only the layers `unwindowed` do, and the others attend within squares of that many tokens
    a side.
    """

    def __init__(
        self,
        at: Scope,
        config: Config,
        widths: Sequence[int],
        norm: Builder,
        mlp: Builder,
        window: int | None = None,
        unwindowed: Collection[int] = (),
    ) -> None:
        """`widths` are the tower's own and the language model's."""
        super().__init__()
        width, outputs = widths
        self.merge = config.size("spatial_merge_size")
        self.window = window
        self.unwindowed = unwindowed
        self.patches = PatchProjection(at / "patch_embed.proj", width, patch_shape(config))
        self.layers = qwen_layers(at, config, width, norm, mlp)
        self.norm = norm(at / "merger.ln_q")
        merged = width * self.merge**2
        self.merger = Projector(at / "merger.mlp", ("0", "2"), (merged, merged, outputs), "gelu")

    def forward(self, patches: Tensor, frames: int, rows: int, columns: int) -> Tensor:
        """The grid is counted in tokens."""
        merge = self.merge
        device = patches.device
        side = self.window or max(rows, columns)
        tokens = grid_axes(frames, rows, columns)
        time, row, column = tokens.unbind(1)
        window_ids = (time * rows + row // side) * columns + column // side
        windows, order = window_ids.sort(stable=True)  # so that each window's tokens lie together
        whole = patch_batch([rows * columns * merge**2] * frames, device)
        whole.axes = patch_axes(tokens[order], merge).to(device)
        _, window_tokens = windows.unique_consecutive(return_counts=True)
        lengths = window_tokens * merge**2
        windowed = replace(whole, sequences=patch_batch(lengths.tolist(), device).sequences)

        x = self.patches(patches).unflatten(0, (-1, merge**2))[order].flatten(0, 1)
        for index, layer in enumerate(self.layers):
            x = layer(x, whole if index in self.unwindowed else windowed)
        return self.merger(self.norm(x))[order.argsort()]


def patch_shape(config: Config) -> tuple[int, int, int, int]:
    side = config.size("patch_size")
    return config.size("in_channels"), config.size("temporal_patch_size"), side, side
