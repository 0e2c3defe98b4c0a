"""Gemma 4's tower, which takes a grid of patches of any shape and pools it in squares."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parallel.partition import Heads
from parallel.placement import Piece, Placement, Sharded
from zoo.blocks import (
    AttentionOutput,
    ColumnLinear,
    ComposedAttention,
    Layer,
    Linear,
    Residual,
    RMSNorm,
    Rotary,
    RowLinear,
    Scope,
    Weight,
    attention_spec,
)
from zoo.blocks.vision.inputs import Image, pixels, placeholders, tensor
from zoo.blocks.vision.parts import grid_axes, patch_batch, split_or_whole
from zoo.blocks.vision.rotary import HalvedRotary
from zoo.core.batch import Batch
from zoo.core.config import Config
from zoo.kernels.activations import activation_name


def padded_images(
    config: Config, ids: list[int], inputs: Mapping[str, Any], token: int, kind: str
) -> list[Image]:
    """The prompt's images, or its videos' frames, unpadded and from -1 to 1. Details are their grids."""
    pixels_key = "pixel_values" if kind == "image" else "pixel_values_videos"
    positions_key = f"{kind}_position_ids"
    padded = pixels(inputs, pixels_key, f"{kind}s", "patches", 3 * config.size("patch_size") ** 2)
    positions = tensor(inputs, positions_key, *padded.shape[:2], 2) if len(padded) else ()
    grids = [_grid(config, image_positions, positions_key) for image_positions in positions]
    pool = config.size("pooling_kernel_size")
    places_by_image = placeholders(ids, token, [rows * columns // pool**2 for rows, columns in grids], kind)
    images = []
    for patches, places, (rows, columns) in zip(padded, places_by_image, grids, strict=True):
        centered = 2 * (patches[: rows * columns] - 0.5)
        images.append(Image(centered, places, (rows, columns)))
    return images


def _grid(config: Config, positions: Tensor, name: str) -> tuple[int, int]:
    pool = config.size("pooling_kernel_size")
    longest_side = config.size("position_embedding_size")
    columns = rows = 0
    if len(positions):
        columns, rows = (int(last) + 1 for last in positions.amax(0))
    count = rows * columns
    if not (
        all(0 < side <= longest_side and side % pool == 0 for side in (rows, columns))
        and count <= len(positions)
        and torch.equal(positions[:count], grid_axes(rows, columns).flip(1).float())
        and (positions[count:] == -1).all()
    ):
        raise ValueError(
            f"{name} must give each patch's column and row, row by row, and then -1 for padding, "
            f"in a grid whose sides are multiples of {pool}, up to {longest_side}"
        )
    return rows, columns


class GemmaTower(nn.Module):
    """From an image's patches to rows of `outputs` columns. `at` holds the tower and its projection."""

    def __init__(self, at: Scope, config: Config, outputs: int) -> None:
        super().__init__()
        config.refuse("attention_bias")
        tower = at / "vision_tower"
        width = config.size("hidden_size")
        self.pool = config.size("pooling_kernel_size")
        embedder = tower / "patch_embedder"
        self.patches = Linear(embedder / "input_proj", 3 * config.size("patch_size") ** 2, width)
        self.positions = Weight(
            embedder, "position_embedding_table", 2, config.size("position_embedding_size"), width
        )
        rotary = HalvedRotary(config, config.size("head_dim"))
        depth = config.size("num_hidden_layers")
        self.layers = nn.ModuleList(
            _layer(tower / "encoder.layers" / i, config, rotary) for i in range(depth)
        )
        self.standard = None
        if config.flag("standardize"):
            names = ("std_bias", "std_scale")
            self.standard = nn.ModuleList(Weight(tower, name, width, trained=False) for name in names)
        self.norm = RMSNorm(at, width, config.number("rms_norm_eps"), weight=False)
        self.projection = Linear(at / "embed_vision.embedding_projection", width, outputs)

    def forward(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        batch = patch_batch([len(patches)], patches.device)
        pool = self.pool
        batch.axes = grid_axes(rows, columns).flip(1).to(patches.device)
        positions = self.positions(0)[:columns] + self.positions(1)[:rows, None]
        x = self.patches(patches) + positions.flatten(0, 1).to(patches.dtype)
        for layer in self.layers:
            x = layer(x, batch)
        # In float32, for the scaled states can pass the range of float16.
        squares = x.float().view(rows // pool, pool, columns // pool, pool, -1)
        pooled = squares.mean((1, 3)).flatten(0, 1) * x.shape[1] ** 0.5
        if self.standard is not None:
            bias, scale = (part().float() for part in self.standard)
            pooled = (pooled - bias) * scale
        return self.projection(self.norm(pooled).to(x.dtype))


def _layer(at: Scope, config: Config, rotary: Rotary) -> Layer:
    width = config.size("hidden_size")
    eps = config.number("rms_norm_eps")
    heads = Heads(*map(config.size, ("num_attention_heads", "num_key_value_heads", "head_dim")))

    def attention(at: Scope) -> nn.Module:
        mixer = at.attend(at, attention_spec(at, heads, scale=1.0, causal=False))
        output = _clipped(at / "o_proj", config, AttentionOutput(at / "o_proj.linear", width, heads))
        return ComposedAttention(at, _Projections(at, config, heads, rotary), mixer, output)

    def residual(block: nn.Module, *norms: str) -> Residual:
        before, after = (RMSNorm(at / f"{name}_layernorm", width, eps) for name in norms)
        return Residual(at, block, before=before, after=after)

    return Layer(
        attention=residual(split_or_whole(at / "self_attn", heads, attention), "input", "post_attention"),
        mlp=residual(_MLP(at / "mlp", config), "pre_feedforward", "post_feedforward"),
    )


class _Projections(nn.Module):
    """q, k and v are not stacked, since each may clip its input to other bounds."""

    def __init__(self, at: Scope, config: Config, heads: Heads, rotary: Rotary) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.rotary = rotary
        width = config.size("hidden_size")
        eps = config.number("rms_norm_eps")

        def part(name: str, count: int, local_heads: range) -> nn.Module:
            site = at / f"{name}_proj"
            linear = ColumnLinear(
                site / "linear", width, count * heads.size, columns=heads.columns(local_heads)
            )
            norm = RMSNorm(at / f"{name}_norm", heads.size, eps, per_head=True, weight=name != "v")
            return nn.Sequential(_clipped(site, config, linear), nn.Unflatten(1, (-1, heads.size)), norm)

        query, kv = heads.shard(at.tp.size, at.tp.rank)
        self.q = part("q", heads.query, query)
        self.k = part("k", heads.kv, kv)
        self.v = part("v", heads.kv, kv)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        q, k = self.rotary(self.q(x), self.k(x), batch, self.kernels)
        return q, k, self.v(x)


class _MLP(nn.Module):
    def __init__(self, at: Scope, config: Config) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.activation = activation_name(config.text("hidden_activation"))
        width = config.size("hidden_size")
        inner = config.size("intermediate_size")
        self.gate = _clipped(at / "gate_proj", config, ColumnLinear(at / "gate_proj.linear", width, inner))
        self.up = _clipped(at / "up_proj", config, ColumnLinear(at / "up_proj.linear", width, inner))
        self.down = _clipped(at / "down_proj", config, RowLinear(at / "down_proj.linear", inner, width))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.kernels.activate(self.gate(x), self.activation) * self.up(x))


def _clipped(at: Scope, config: Config, linear: nn.Module) -> nn.Module:
    if not config.flag("use_clipped_linears"):
        return linear
    return nn.Sequential(_Clamp(at, "input"), linear, _Clamp(at, "output"))


class _Clamp(Sharded):
    """Clamps its input to the stored bounds `name_min` and `name_max`."""

    bounds: Tensor

    def __init__(self, at: Scope, name: str) -> None:
        super().__init__(at)
        pieces = (Piece((at.region(f"{name}_{end}"),), (i,)) for i, end in enumerate(("min", "max")))
        self.declare("bounds", Placement((2,), tuple(pieces), trained=False))

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(*self.bounds.to(x.dtype))
