"""Mllama's tower, which takes an image as a fixed number of tiles, some of them blank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.blocks import MLP, Layer, LayerNorm, Residual, Scope, Weight
from zoo.blocks.vision.clip import patches_per_side
from zoo.blocks.vision.inputs import Image, pixels, placeholders, tensor
from zoo.blocks.vision.parts import (
    PatchProjection,
    TanhGated,
    cut_patches,
    patch_batch,
    tower_attention,
)
from zoo.core.batch import Batch
from zoo.core.config import Config
from zoo.kernels.attention import AttentionSpec

_OUTER_EPS = 1e-5  # the norms around the encoders do not follow the config


def rows_per_tile(config: Config) -> int:
    return patches_per_side(config) ** 2 + 1


def aspect_count(config: Config) -> int:
    return len(config.get("supported_aspect_ratios")) + 1


def tiled_images(config: Config, ids: list[int], inputs: Mapping[str, Any], token: int) -> list[Image]:
    """The prompt's images, each with one placeholder."""
    tiles = config.size("max_num_tiles")
    side = config.size("image_size")
    images = pixels(inputs, "pixel_values", "images", tiles, config.size("num_channels"), side, side)
    places = placeholders(ids, token, [1] * len(images))
    if not places:
        return []
    aspects = tensor(inputs, "aspect_ratio_ids", len(images)).tolist()
    if any(aspect not in range(aspect_count(config)) for aspect in aspects):
        raise ValueError(f"aspect_ratio_ids is {aspects}, but they must be below {aspect_count(config)}")
    filled = tensor(inputs, "aspect_ratio_mask", len(images), tiles).bool().tolist()
    if not all(map(any, filled)):
        raise ValueError(f"aspect_ratio_mask is {filled}, which leaves an image with no tile")
    parts = zip(images, places, aspects, filled, strict=True)
    return [
        Image(image.clone(), image_places, (int(aspect), mask)) for image, image_places, aspect, mask in parts
    ]


class TileTower(nn.Module):
    """Gives `[tiles * rows_per_tile, vision_output_dim]`: the last states, then some of the earlier ones."""

    def __init__(self, at: Scope, config: Config) -> None:
        super().__init__()
        at = replace(at, attend=_PaddedAttention)
        width = config.size("hidden_size")
        tiles = config.size("max_num_tiles")
        rows = rows_per_tile(config)
        depth = config.size("num_hidden_layers")
        aspects = aspect_count(config)
        self.patch = config.size("patch_size")
        self.taken = _taken_layers(config)
        kernel = (config.size("num_channels"), self.patch, self.patch)
        self.patches = PatchProjection(at / "patch_embedding", width, kernel)
        self.class_token = Weight(at, "class_embedding", width)
        self.before = _ByAspect(at / "pre_tile_positional_embedding", "embedding", aspects, tiles, 1, width)
        self.after = _ByAspect(at / "post_tile_positional_embedding", "embedding", aspects, tiles, 1, width)
        placed = at / "gated_positional_embedding"
        self.positions = Weight(placed, "embedding", rows, width)
        self.tile_positions = _ByAspect(placed, "tile_embedding", aspects, tiles, rows, width)
        self.first_norm = LayerNorm(at / "layernorm_pre", width, _OUTER_EPS)
        self.middle_norm = LayerNorm(at / "layernorm_post", width, _OUTER_EPS)
        self.layers = nn.ModuleList(_layer(at / "transformer.layers" / i, config) for i in range(depth))
        self.global_layers = nn.ModuleList(
            _layer(at / "global_transformer.layers" / index, config, gated=True)
            for index in range(config.size("num_global_layers"))
        )

    def forward(self, tiles: Tensor, aspect: int, filled: Sequence[bool]) -> Tensor:
        x = self.patches(cut_patches(tiles, self.patch)) + self.before(aspect)
        x = torch.cat([self.class_token().expand(len(x), 1, -1), x], 1)
        x = x + (1 - self.tile_positions.gate().tanh()) * self.positions() + self.tile_positions(aspect)
        rows = x.shape[1]
        # The padding is not inert: real patches attend to it.
        x = F.pad(self.first_norm(x.flatten(0, 1)).view(x.shape), (0, 0, 0, -rows % 8))
        shape = x.shape
        x = x.flatten(0, 1)
        batch = patch_batch([len(x)], x.device)
        is_real = (torch.tensor(filled)[:, None] & (torch.arange(shape[1]) < rows)).flatten()
        batch.memo[_PaddedAttention] = [mask.nonzero()[:, 0].to(x.device) for mask in (is_real, ~is_real)]
        states = {}
        for index, layer in enumerate(self.layers):
            x = layer(x, batch)
            if index in self.taken:
                states[index] = x
        x = (self.middle_norm(x).view(shape) + self.after(aspect)).flatten(0, 1)
        for layer in self.global_layers:
            x = layer(x, batch)
        earlier = torch.stack([states[index] for index in self.taken], -1).flatten(1)
        return torch.cat([x, earlier], 1).unflatten(0, shape[:2])[:, :rows].flatten(0, 1)


def _taken_layers(config: Config) -> list[int]:
    taken = config.get("intermediate_layers_indices")
    depth = config.size("num_hidden_layers")
    if not taken or any(type(index) is not int or not -depth <= index < depth for index in taken):
        raise ValueError(
            f"the config's intermediate_layers_indices is {taken!r}, but there are {depth} layers"
        )
    stated = config.size("vision_output_dim")
    width = config.size("hidden_size") * (len(taken) + 1)
    if stated != width:
        raise ValueError(f"the config's vision_output_dim is {stated}, but the tower gives {width}")
    return [index % depth for index in taken]


class _ByAspect(nn.Module):
    """A gated tensor of `shape` for each arrangement of tiles."""

    def __init__(self, at: Scope, key: str, aspects: int, *shape: int) -> None:
        super().__init__()
        self.shape = torch.Size(shape)
        self.gate = Weight(at, "gate", 1)
        self.table = Weight(at / key, "weight", aspects, self.shape.numel())

    def forward(self, aspect: int) -> Tensor:
        return self.table(aspect).view(self.shape) * self.gate().tanh()


class _PaddedAttention(nn.Module):
    """Real patches attend to all rows. Blank tiles and padding attend to the real patches only."""

    def __init__(self, at: Scope, spec: AttentionSpec) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        real, padding = batch.memo[_PaddedAttention]
        out = torch.empty_like(q)
        for queries, keys in ((real, slice(None)), (padding, real)):
            query, key, value = (x.transpose(0, 1)[None] for x in (q[queries], k[keys], v[keys]))
            out[queries] = F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)
        return out


def _layer(at: Scope, config: Config, gated: bool = False) -> Layer:
    width = config.size("hidden_size")
    inner = config.size("intermediate_size")
    eps = config.number("norm_eps")
    attention: nn.Module = tower_attention(at / "self_attn", width, config.size("attention_heads"))
    mlp: nn.Module = MLP(at / "mlp", width, inner, config.text("hidden_act"), up="fc1", down="fc2")
    if gated:
        attention = TanhGated(at, "gate_attn", attention)
        mlp = TanhGated(at, "gate_ffn", mlp)
    return Layer(
        attention=Residual(at, attention, before=LayerNorm(at / "input_layernorm", width, eps)),
        mlp=Residual(at, mlp, before=LayerNorm(at / "post_attention_layernorm", width, eps)),
    )
