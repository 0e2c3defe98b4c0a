"""Where each local weight lies in the checkpoint.

Layers declare this as data, so that loading, export, updates, gradient sums and planning are each written
once. Two ranks that declare the same region hold copies of it; other regions never overlap.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Any, Self

import torch
from torch import Tensor, nn

from parallel.communicator import Communicator
from parallel.matrix import Matrix
from parallel.mesh import Layout, Mesh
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

    # Training divides a weight's rows among the ranks that hold copies of it.

    def copies(self, mesh: Mesh) -> Communicator:
        return mesh.expert_copies if self.of_experts else mesh.copies

    def copy_ranks(self, layout: Layout, rank: int) -> list[int]:
        """The members of `copies`, if this is a weight of `rank`."""
        return layout.expert_copy_ranks(rank) if self.of_experts else layout.copy_ranks(rank)

    def copy_count(self, layout: Layout) -> int:
        return layout.expert_copy_count if self.of_experts else layout.replica_count

    @property
    def is_stack(self) -> bool:
        """Whether the first axis counts experts or groups, of which there may be fewer than of ranks."""
        if self.of_experts:
            return True
        target = self.pieces[0].target if self.pieces else ()
        return len(target) > 1 and isinstance(target[0], int)

    @property
    def folded_shape(self) -> tuple[int, ...]:
        """The shape whose rows are divided. The members of a stack lie one below another in it."""
        if not self.is_stack:
            return self.shape
        members, rows, *rest = self.shape
        return (members * rows, *rest)

    def shard_height(self, copy_count: int) -> int:
        """How many rows each copy's rank keeps, for as long as there are rows left."""
        return ceil(self.folded_shape[0] / copy_count)

    def shard_rows(self, copy_count: int, index: int) -> range:
        height = self.shard_height(copy_count)
        return range(self.folded_shape[0])[index * height : (index + 1) * height]

    def shard_values(self, layout: Layout) -> int:
        """How many values a rank keeps in training. Those that have fewer rows are padded to this size."""
        return self.shard_height(self.copy_count(layout)) * prod(self.folded_shape[1:])

    def piece_rows(self, piece: Piece) -> range:
        """The rows of the folded weight in which `piece` lies."""
        if self.is_stack:
            member, rows = piece.target[:2]
            assert isinstance(member, int) and isinstance(rows, range)
            return shifted(rows, member * self.shape[1])
        rows = piece.target[0] if piece.target else range(self.shape[0])
        return rows if isinstance(rows, range) else range(rows, rows + 1)

    def piece_within(self, piece: Piece, rows: range) -> Piece | None:
        """What `rows` of the folded weight have of `piece`, with its target counted from their start."""
        piece_rows = self.piece_rows(piece)
        overlap = range(max(rows.start, piece_rows.start), min(rows.stop, piece_rows.stop))
        if not overlap:
            return None
        target_rows = shifted(overlap, -rows.start)
        if not piece.forms[0].shape:  # a scalar is one entry of its weight
            return Piece(piece.forms, (target_rows.start,))
        forms = piece.forms
        if overlap != piece_rows:
            forms = tuple(form.narrow(0, shifted(overlap, -piece_rows.start)) for form in forms)
        return Piece(forms, (target_rows, *piece.target[2 if self.is_stack else 1 :]))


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

    def unfolded(self, name: str) -> Any:
        """The parameter in the shape that was declared. Training may hold a stack folded."""
        weight = getattr(self, name)
        placement = self.placements.get(name)
        if weight is None or placement is None or weight.dim() == len(placement.shape):
            return weight
        return weight.view(placement.shape)

    def used(self, name: str) -> Any:
        """The parameter in the dtype in which it is used. A float32 master weight is rounded to that."""
        weight = self.unfolded(name)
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
