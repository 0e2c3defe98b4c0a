"""Prompts with images, and the checks that a processor's tensors pass before any rank sees them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.core.prompt import Prompt


@dataclass(eq=False)
class Image:
    """An image or a video. Its tower is called with `(pixels, *details)`."""

    pixels: Tensor
    places: list[int]  # the positions of its placeholders
    details: tuple[Any, ...] = ()


@dataclass(eq=False)
class ImagePrompt(Prompt):
    images: list[Image] = field(default_factory=list)


def salt(images: Sequence[Image], *more: Any) -> bytes:
    """A digest of `images`, and of whatever `more` a prompt's keys depend on besides the ids before them."""
    layouts = [(image.places, image.details) for image in images]
    digest = hashlib.sha256(repr([layouts, more]).encode())
    for image in images:
        digest.update(image.pixels.numpy().data)
    return digest.digest()


def tensor(inputs: Mapping[str, Any], key: str, *shape: int | str) -> Tensor:
    """`inputs[key]` in float32. A name in `shape` is any size, and leading axes of size 1 are optional."""
    wanted = f"[{', '.join(map(str, shape))}]"
    if key not in inputs:
        raise ValueError(f"the prompt lacks {key}, a tensor of {wanted}")
    value = inputs[key]
    try:
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(value, np.float32))
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{key} must be a tensor of {wanted}, not {value!r:.60}") from None
    padded_shape = [1] * len(shape) + list(value.shape)
    sizes = padded_shape[-len(shape) :]
    fits = all(isinstance(want, str) or want == size for want, size in zip(shape, sizes, strict=True))
    if not fits or value.numel() != torch.Size(sizes).numel():
        raise ValueError(f"{key} has shape {list(value.shape)}, but the model takes {wanted}")
    value = value.detach().to("cpu", torch.float32).reshape(sizes).contiguous()
    if not value.sum().isfinite():
        raise ValueError(f"{key} is not finite")
    return value


def pixels(inputs: Mapping[str, Any], key: str, *shape: int | str) -> Tensor:
    """Like `tensor`, but an absent key gives an empty tensor."""
    if key not in inputs:
        return torch.empty(0)
    return tensor(inputs, key, *shape)


def placeholders(
    ids: Sequence[int], token: int, counts: Sequence[int], kind: str = "image"
) -> list[list[int]]:
    """The positions of `token`, divided among images that take `counts` of them."""
    places = [place for place, token_id in enumerate(ids) if token_id == token]
    if len(places) != sum(counts):
        raise ValueError(
            f"the prompt has {len(places)} {kind} placeholders (token {token}), "
            f"but comes with {len(counts)} {kind}s, which take {sum(counts)}"
        )
    return [places[end - count : end] for end, count in zip(accumulate(counts), counts, strict=True)]


def runs(values: Sequence[Any]) -> Iterator[tuple[range, Any]]:
    """Each stretch of equal values, with that value."""
    start = 0
    for value, group in groupby(values):
        stop = start + len(list(group))
        yield range(start, stop), value
        start = stop


def reach_within(images: Sequence[Image]) -> list[int]:
    """`Prompt.reach`, where each run of the images' placeholders sees all of itself."""
    places = set().union(*(image.places for image in images))
    is_placeholder = [place in places for place in range(max(places) + 1)]
    reach: list[int] = []
    for span, is_image in runs(is_placeholder):
        reach += [span[-1]] * len(span) if is_image else span
    return reach
