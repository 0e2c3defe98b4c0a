"""The CLIP and SigLIP towers, which take square images of one size."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.blocks import MLP, AttentionKeys, Layer, LayerNorm, Linear, Residual, Scope, Weight
from zoo.blocks.vision.inputs import Image, pixels, placeholders
from zoo.blocks.vision.parts import PatchProjection, cut_patches, patch_batch, tower_attention
from zoo.core.config import Config

CLIP = "clip_vision_model"
SIGLIP = "siglip_vision_model"
KINDS = (CLIP, SIGLIP)
KEY = "vision_tower.vision_model"


def patches_per_side(config: Config) -> int:
    image = config.size("image_size")
    patch = config.size("patch_size")
    if patch > image:
        raise ValueError(f"the tower's patch_size of {patch} is more than its image_size of {image}")
    return image // patch


def square_images(
    config: Config, ids: list[int], inputs: Mapping[str, Any], token: int, tokens_each: int
) -> list[Image]:
    side = config.size("image_size")
    images = pixels(inputs, "pixel_values", "images", config.size("num_channels"), side, side)
    places = placeholders(ids, token, [tokens_each] * len(images))
    return [Image(image.clone(), image_places) for image, image_places in zip(images, places, strict=True)]


class ClipTower(nn.Module):
    """Gives the states after each of `taken` layers side by side, or by default the last ones, normed.

    Weights that the result does not depend on are held too, so that they can be read, updated and saved.
    """

    def __init__(self, at: Scope, config: Config, taken: Sequence[int] = ()) -> None:
        super().__init__()
        if (kind := config.text("model_type")) not in KINDS:
            raise ValueError(f"the vision tower {kind!r} is not supported; these are: {', '.join(KINDS)}")
        at = at / KEY
        width = config.size("hidden_size")
        eps = config.number("layer_norm_eps")
        is_clip = kind == CLIP
        self.patch = config.size("patch_size")
        self.taken = taken
        kernel = (config.size("num_channels"), self.patch, self.patch)
        self.patches = PatchProjection(at / "embeddings.patch_embedding", width, kernel, bias=not is_clip)
        self.class_token = Weight(at, "embeddings.class_embedding", width) if is_clip else None
        count = patches_per_side(config) ** 2 + (1 if is_clip else 0)  # CLIP has a class token
        self.positions = Weight(at, "embeddings.position_embedding.weight", count, width)
        self.first_norm = LayerNorm(at / "pre_layrnorm", width, eps) if is_clip else nn.Identity()
        depth = config.size("num_hidden_layers")
        self.layers = nn.ModuleList(_layer(at / "encoder.layers" / index, config) for index in range(depth))
        self.last_norm = LayerNorm(at / "post_layernorm", width, eps)
        if not is_clip and config.is_on("vision_use_head"):
            self.pooler = _pooler_weights(at / "head", width, config.size("intermediate_size"))

    def forward(self, image: Tensor) -> Tensor:
        x = self.patches(cut_patches(image, self.patch))
        if self.class_token is not None:
            x = torch.cat([self.class_token()[None], x])
        x = self.first_norm(x + self.positions())
        batch = patch_batch([len(x)], x.device)
        states = {0: x}
        for index in range(max(self.taken, default=len(self.layers))):
            x = self.layers[index](x, batch)
            if index + 1 in self.taken:
                states[index + 1] = x
        if not self.taken:
            return self.last_norm(x)
        return torch.cat([states[index] for index in self.taken], 1)


def _layer(at: Scope, config: Config) -> Layer:
    width = config.size("hidden_size")
    eps = config.number("layer_norm_eps")
    heads = config.size("num_attention_heads")
    inner = config.size("intermediate_size")
    attention = tower_attention(at / "self_attn", width, heads, keys=AttentionKeys(out="out_proj"), bias=True)
    mlp = MLP(at / "mlp", width, inner, config.text("hidden_act"), up="fc1", down="fc2")
    return Layer(
        attention=Residual(at, attention, before=LayerNorm(at / "layer_norm1", width, eps)),
        mlp=Residual(at, mlp, before=LayerNorm(at / "layer_norm2", width, eps)),
    )


def _pooler_weights(at: Scope, width: int, inner: int) -> nn.ModuleList:
    """SigLIP's head for whole images, which no language model reads."""
    shapes = {"attention.in_proj_": (3 * width, width), "layernorm.": (width,)}
    sides = {"attention.out_proj": (width, width), "mlp.fc1": (width, inner), "mlp.fc2": (inner, width)}
    # These are layers and not plain weights, because a LoRA may name them.
    linears = [Linear(at / key, *shape, bias=True) for key, shape in sides.items()]
    weights = [Weight(at, f"{stem}weight", *shape) for stem, shape in shapes.items()]
    biases = [Weight(at, f"{stem}bias", shape[0]) for stem, shape in shapes.items()]
    return nn.ModuleList([Weight(at, "probe", 1, 1, width), *weights, *biases, *linears])
