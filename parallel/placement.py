"""Where each local weight lies in the checkpoint.

Layers declare this as data, so that loading, export, updates, gradient sums and planning are each written
once. Two ranks that declare the same region hold copies of it; other regions never overlap.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from parallel.communicator import Communicator
from parallel.matrix import Matrix
from parallel.partition import shifted

# A part of a tensor, axis by axis. A single index drops its axis, as for one expert of a stack.
Box = tuple[range | int, ...]
Index = tuple[slice | int, ...]  # a box in the form that indexes a tensor


def as_index(box: Box) -> Index:
    return tuple(side if isinstance(side, int) else slice(side.start, side.stop) for side in box)


@dataclass(frozen=True)
class Region:
    """A box within the checkpoint's tensor `key`. If it is `transposed`, the model uses its transpose."""

    key: str
    stored_shape: tuple[int, ...]
    box: Box
    transposed: bool = False

    @classmethod
    def whole(cls, key: str, shape: Sequence[int], transposed: bool = False) -> Self:
        """All of a tensor, which has `shape` in the orientation in which the model uses it."""
        stored_shape = tuple(reversed(shape) if transposed else shape)
        box = tuple(range(size) for size in stored_shape)
        return cls(key, stored_shape, box, transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        """The region's shape as the model uses it."""
        sizes = tuple(len(side) for side in self.box if isinstance(side, range))
        return sizes[::-1] if self.transposed else sizes

    def narrow(self, axis: int, span: range) -> Self:
        """The part `span` of the region along `axis`. Both count in the region as the model uses it."""
        ranges = [(stored_axis, side) for stored_axis, side in enumerate(self.box) if isinstance(side, range)]
        if self.transposed:
            ranges.reverse()
        stored_axis, side = ranges[axis]
        box = list(self.box)
        box[stored_axis] = shifted(span, side.start)
        return replace(self, box=tuple(box))

    def orient(self, part: Tensor) -> Tensor:
        """Take a tensor from the stored orientation to the one that the model uses, or back."""
        return part.T if self.transposed else part

    def view(self, stored: Tensor) -> Tensor:
        """This region of the whole stored tensor, as the model uses it."""
        return self.orient(stored[as_index(self.box)])


@dataclass(frozen=True)
class Piece:
    """The part `target` of a local weight, which is all of it if `target` is empty.

    `forms` are the regions in which a checkpoint may hold the piece, with the usual one first.
    """

    forms: tuple[Region, ...]
    target: Box = ()

    def view(self, local: Tensor) -> Tensor:
        return local[as_index(self.target)]


@dataclass(frozen=True)
class Placement:
    """The pieces of the checkpoint that make one local weight."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    # Whether the tp ranks that hold copies use them on different heads or columns, so that their gradients
    # must be added. Otherwise each copy has the whole gradient.
    partial: bool = False
    trained: bool = True  # False for a stored buffer, which has no gradient
    reversible: bool = False  # whether its stacks of experts may also be stored as [experts, in, out]
    # For a tensor of integer indices, the bound that they lie below. The ranks hold such a tensor in float32.
    indices_below: int | None = None
    # Whether it is a stack of routed experts, whose copies are on `Mesh.expert_copies` and not `Mesh.copies`.
    of_experts: bool = False

    @classmethod
    def of(cls, *forms: Region, partial: bool = False, trained: bool = True) -> Self:
        """A weight of one piece, which a checkpoint may hold in any of `forms`."""
        return cls(forms[0].shape, (Piece(forms),), partial, trained)

    @classmethod
    def stacked(cls, regions: Sequence[Region], partial: bool = False) -> Self:
        """A weight whose rows are those of `regions`, one region below another."""
        pieces = []
        row_count = 0
        for region in regions:
            rows = range(row_count, row_count + region.shape[0])
            pieces.append(Piece(forms=(region,), target=(rows,)))
            row_count = rows.stop
        shape = (row_count, *regions[0].shape[1:])
        return cls(shape, tuple(pieces), partial)


@dataclass(frozen=True)
class Site:
    """Where a module is built: its tp group, and the checkpoint key of its weights. `/` extends the key."""

    tp: Communicator
    dtype: torch.dtype
    pack: Callable[[Tensor], Matrix]  # puts a weight in the form that the kernels want
    trainable: bool = False  # weights are then float32 parameters, cast to `dtype` as they are used
    key: str = ""
    transposed: bool = False  # see `stored_transposed`
    precise: bool = False  # see `in_float32`
    exact: bool = False  # whether no sum may cross ranks, so that the bits do not depend on tp

    @property
    def splits_exactly(self) -> bool:
        return self.exact and self.tp.size > 1

    def __truediv__(self, name: str | int) -> Self:
        parts = [part for part in (self.key, str(name)) if part]
        return replace(self, key=".".join(parts))

    def in_float32(self) -> Self:
        """This site, for weights that are held, used and saved in float32 whatever the model's dtype."""
        return replace(self, dtype=torch.float32, precise=True)

    def stored_transposed(self) -> Self:
        """This site, for a checkpoint that keeps its matrices as `[in, out]`."""
        return replace(self, transposed=True)

    def region(self, name: str, *shape: int) -> Region:
        """All of this site's tensor `name`, which has `shape` as the model uses it."""
        is_matrix = len(shape) == 2
        return Region.whole((self / name).key, shape, transposed=self.transposed and is_matrix)


class Sharded(nn.Module):
    """A module with weights of its own. They have no memory until they are first written."""

    def __init__(self, at: Site) -> None:
        super().__init__()
        self.at = at
        self.placements: dict[str, Placement] = {}

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.at.trainable else self.at.dtype

    def declare(self, name: str, placement: Placement | None) -> None:
        """Add the parameter `name`, which is None if there is no placement."""
        self.register_parameter(name, None)
        if placement is not None:
            self.placements[name] = placement
            self._set_parameter(name, torch.empty(placement.shape, dtype=self.weight_dtype, device="meta"))

    def used(self, name: str) -> Any:
        """The parameter in the dtype in which it is used. A float32 master weight is rounded to that."""
        weight = getattr(self, name)
        if self.at.trainable and weight is not None:
            return weight.to(self.at.dtype)
        return weight

    def read(self, name: str) -> Tensor:
        """The local weight, which the caller must not change."""
        return self.get_parameter(name).detach()

    def write(self, name: str, value: Tensor) -> None:
        """Set the local weight. The first write keeps `value` itself, and later writes copy into that."""
        weight = self.get_parameter(name)
        if weight.is_meta:
            self._set_parameter(name, value)
        else:
            weight.detach().copy_(value)

    def _set_parameter(self, name: str, value: Tensor) -> None:
        is_trained = self.at.trainable and self.placements[name].trained
        self.register_parameter(name, nn.Parameter(value, requires_grad=is_trained))


def placed_weights(model: nn.Module) -> Iterator[tuple[Sharded, str, Placement]]:
    """Each local weight of `model`, once: its module, its name there and its placement."""
    for module in model.modules():
        if isinstance(module, Sharded):
            for name, placement in module.placements.items():
                yield module, name, placement


def set_partial(model: nn.Module, partial: bool) -> None:
    """Say for every weight of `model` whether the tp ranks' gradients must be added, or are each whole."""
    for module, name, placement in placed_weights(model):
        module.placements[name] = replace(placement, partial=partial)


def set_untrained(model: nn.Module) -> None:
    """Make every weight of `model` a buffer, which gets no gradient and which no optimizer changes."""
    for module, name, placement in placed_weights(model):
        module.placements[name] = replace(placement, trained=False)
        module.get_parameter(name).requires_grad_(False)
