"""Named tensors that can be read a slice at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from parallel.placement import Index


@dataclass(frozen=True)
class Stored:
    """What is known of a tensor without reading it."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def is_plain(self) -> bool:
        """Whether the tensor holds weights as they are, and not their quantised codes."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1


class Source(ABC):
    """Named tensors. A source is pickled to reach the workers, so it holds no open file until it is read."""

    tensors: dict[str, Stored]

    @abstractmethod
    def read(self, name: str, index: Index = ()) -> Tensor:
        """Part of a tensor. It may be mapped from a file, so copy what is to be kept."""

    def release(self) -> None:  # noqa: B027
        """Let go of any memory that earlier reads have mapped. The source can still be read afterwards."""


Place = tuple[Source, str]  # where a tensor is: its source, and its name there


def full_index(index: Index, axes: int) -> Index:
    """`index`, with a whole slice for each of a tensor's last axes that it leaves out."""
    return index + (slice(None),) * (axes - len(index))


def index_spans(index: Index, shape: tuple[int, ...]) -> list[range]:
    """The positions that `index` takes along each axis. An integer gives a range of one."""
    spans = []
    for side, size in zip(full_index(index, len(shape)), shape, strict=True):
        taken = range(size)[side]
        spans.append(range(taken, taken + 1) if isinstance(taken, int) else taken)
    return spans


def drop_integer_axes(values: Tensor, index: Index) -> Tensor:
    """Given the values within `index_spans(index, ...)`, drop the axes that `index` has an integer for."""
    return values[tuple(0 if isinstance(side, int) else slice(None) for side in index)]


class InMemory(Source):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values
        self.tensors = {name: Stored.like(tensor) for name, tensor in values.items()}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.values[name][index]
