"""Digests of a few values of each tensor, which tell two checkpoints apart without reading either whole."""

import hashlib
from collections.abc import Iterable

import torch

from loaders.tensors.sources import Source
from parallel.placement import Index

# Saves store digests of these samples, so what goes into a sample can change only with a new field's name.
SHARD_DIGESTS_FIELD = "zoo_shard_digests_v1"  # in the metadata of an index, a digest for each file
_VALUES_AT_EACH_END = 256
_DIGITS = 16


def spread(names: Iterable[str], count: int) -> list[str]:
    """Up to `count` of the names. An order by hash takes all kinds of tensors; a stride could miss a kind."""
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())[:count]


def sample_digest(source: Source, name: str) -> str:
    """A digest of the start of a tensor's first row, and of the end of its last."""
    digest = hashlib.sha256()
    for index in _ends(source.tensors[name].shape):
        values = source.read(name, index).flatten()
        packed = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values.detach())
        digest.update(packed.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:_DIGITS]


def shard_digest(shard: Source) -> str:
    """A digest of the samples of all the tensors in one file."""
    digest = hashlib.sha256()
    for name in sorted(shard.tensors):
        digest.update(f"{name} {sample_digest(shard, name)}".encode())
    return digest.hexdigest()[:_DIGITS]


def _ends(shape: tuple[int, ...]) -> list[Index]:
    if 0 in shape:
        return []
    if not shape:
        return [()]
    *leading_sizes, width = shape
    count = min(width, _VALUES_AT_EACH_END)
    first_row = [slice(0, 1) for _ in leading_sizes]
    last_row = [slice(size - 1, size) for size in leading_sizes]
    return [(*first_row, slice(0, count)), (*last_row, slice(width - count, width))]
