"""Qwen's images and videos, which come as rows of patches with a grid each, and their tokens' positions."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from zoo.blocks.vision.inputs import Image, pixels, placeholders, tensor
from zoo.blocks.vision.parts import grid_axes
from zoo.blocks.vision.qwen import patch_shape
from zoo.core.config import Config

Grid = tuple[int, int, int]  # frames, rows and columns


def gridded_images(
    config: Config,
    ids: list[int],
    inputs: Mapping[str, Any],
    token: int,
    kind: str,
    frames_apart: bool = False,
) -> list[Image]:
    """The prompt's images or videos, as `kind` says. Their details are their grids, counted in tokens.

    With `frames_apart`, text may stand between a video's frames, and each is an image of its own.
    """
    pixels_key = "pixel_values" if kind == "image" else "pixel_values_videos"
    patches = pixels(inputs, pixels_key, "patches", prod(patch_shape(config)))
    merge = config.size("spatial_merge_size")
    grid_key = f"{kind}_grid_thw"
    grids = []
    if pixels_key in inputs or grid_key in inputs:
        grids = _token_grids(tensor(inputs, grid_key, f"{kind}s", 3).tolist(), grid_key, merge)
    described = sum(map(prod, grids)) * merge**2
    if described != len(patches):
        raise ValueError(f"{grid_key} describes {described} patches, but {pixels_key} has {len(patches)}")
    if frames_apart:
        grids = _single_frames(grids)
    token_counts = [prod(grid) for grid in grids]
    places_by_image = placeholders(ids, token, token_counts, kind)
    for places in places_by_image:
        if places[-1] - places[0] >= len(places):
            raise ValueError(f"the {len(places)} {kind} placeholders from {places[0]} on must be in one run")
    if not grids:
        return []
    patches_by_image = patches.split([count * merge**2 for count in token_counts])
    parts = zip(patches_by_image, places_by_image, grids, strict=True)
    return [Image(image_patches.clone(), places, grid) for image_patches, places, grid in parts]


def _token_grids(patch_grids: list[list[float]], key: str, merge: int) -> list[Grid]:
    """A processor's grids, which count patches, checked and counted in tokens."""
    grids = []
    for frames, rows, columns in patch_grids:
        if min(frames, rows, columns) < 1 or frames % 1 or rows % merge or columns % merge:
            raise ValueError(
                f"{key} is {patch_grids!r:.80}, but must count frames, and multiples of {merge} patches"
            )
        grids.append((int(frames), int(rows) // merge, int(columns) // merge))
    return grids


def _single_frames(grids: list[Grid]) -> list[Grid]:
    single_frames = []
    for frames, rows, columns in grids:
        single_frames += [(1, rows, columns)] * frames
    return single_frames


def token_axes(images: Sequence[Image], paces: Sequence[float | Tensor]) -> list[list[int]]:
    """`Prompt.axes`, as far as the token after the last image. `paces` are the times between frames.

    Text advances on all three axes at once, from just past the furthest position before it.
    """
    axes: list[list[int]] = []
    next_position = 0
    for image, pace in sorted(zip(images, paces, strict=True), key=lambda pair: pair[0].places[0]):
        start = next_position + image.places[0] - len(axes)
        axes += [[position] * 3 for position in range(next_position, start)]
        image_axes = grid_axes(*image.details)
        image_axes[:, 0] = (image_axes[:, 0] * torch.as_tensor(pace, dtype=torch.float32)).long()
        axes += (image_axes + start).tolist()
        next_position = start + int(image_axes.max()) + 1
    return [*axes, [next_position] * 3]
