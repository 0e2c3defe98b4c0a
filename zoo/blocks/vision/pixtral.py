"""Pixtral's tower, which takes images of any size, with the projector that Mistral 3 puts after it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from zoo.blocks import GatedMLP, Layer, Linear, Residual, RMSNorm, Scope
from zoo.blocks.vision.inputs import Image, pixels, placeholders, tensor
from zoo.blocks.vision.parts import PatchProjection, cut_patches, grid_axes, patch_batch, tower_attention
from zoo.blocks.vision.rotary import StaggeredRotary
from zoo.core.config import Config

_EPS = 1e-5


def sized_images(
    config: Config, ids: list[int], inputs: Mapping[str, Any], token: int, merge: int
) -> list[Image]:
    """The images without the padding that gave them one size. Their details are their grids of patches."""
    padded = pixels(inputs, "pixel_values", "images", config.size("num_channels"), "height", "width")
    sizes = tensor(inputs, "image_sizes", len(padded), 2).tolist() if len(padded) else []
    patch = config.size("patch_size")
    token_side = patch * merge  # in pixels
    padded_size = list(padded.shape[2:])
    for size in sizes:
        sides = zip(size, padded_size, strict=True)
        if any(side % token_side or not 0 < side <= padded_side for side, padded_side in sides):
            raise ValueError(
                f"image_sizes is {sizes!r:.80}, "
                f"but must hold multiples of {token_side} pixels, up to {padded_size}"
            )
    grids = [(int(height) // patch, int(width) // patch) for height, width in sizes]
    places_by_image = placeholders(ids, token, [rows * columns // merge**2 for rows, columns in grids])
    images = []
    for image, places, (rows, columns) in zip(padded, places_by_image, grids, strict=True):
        cropped = image[:, : rows * patch, : columns * patch].contiguous().clone()
        images.append(Image(cropped, places, (rows, columns)))
    return images


class PixtralTower(nn.Module):
    """Gives the states after `taken` layers. It holds the later ones too, so that they can be saved."""

    def __init__(self, at: Scope, config: Config, taken: int) -> None:
        super().__init__()
        if (kind := config.text("model_type")) != "pixtral":
            raise ValueError(f"the vision tower {kind!r} is not supported; this model takes pixtral")
        width = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        self.patch = config.size("patch_size")
        self.taken = taken
        kernel = (config.size("num_channels"), self.patch, self.patch)
        self.patches = PatchProjection(at / "patch_conv", width, kernel)
        self.first_norm = RMSNorm(at / "ln_pre", width, _EPS)
        rotary = StaggeredRotary(config, config.size("head_dim", width // heads))

        def layer(at: Scope) -> Layer:
            attention = tower_attention(at / "attention", width, heads, rotary=rotary)
            mlp = GatedMLP(
                at / "feed_forward", width, config.size("intermediate_size"), config.text("hidden_act")
            )
            return Layer(
                attention=Residual(at, attention, before=RMSNorm(at / "attention_norm", width, _EPS)),
                mlp=Residual(at, mlp, before=RMSNorm(at / "ffn_norm", width, _EPS)),
            )

        depth = config.size("num_hidden_layers")
        self.layers = nn.ModuleList(layer(at / "transformer.layers" / index) for index in range(depth))

    def forward(self, image: Tensor, rows: int, columns: int) -> Tensor:
        x = self.first_norm(self.patches(cut_patches(image, self.patch)))
        batch = patch_batch([len(x)], x.device)
        batch.axes = grid_axes(rows, columns).to(x.device)
        for layer in self.layers[: self.taken]:
            x = layer(x, batch)
        return x


class MergedPatches(nn.Module):
    """`tower`'s states, normed, joined in squares of `merge` patches a side, and given to `projector`."""

    def __init__(
        self, at: Scope, tower: nn.Module, projector: nn.Module, *, width: int, merge: int, eps: float
    ) -> None:
        super().__init__()
        self.tower = tower
        self.projector = projector
        self.merge = merge
        self.norm = RMSNorm(at / "norm", width, eps)
        self.joining = Linear(at / "patch_merger.merging_layer", width * merge**2, width)

    def forward(self, image: Tensor, rows: int, columns: int) -> Tensor:
        grid = self.norm(self.tower(image, rows, columns)).T.unflatten(1, (rows, columns))
        return self.projector(self.joining(cut_patches(grid, self.merge).contiguous()))
