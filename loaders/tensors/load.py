"""The one loader: moves weights between whole named tensors and a rank's slices, by their placements."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import torch
from torch import Tensor, nn

from loaders.errors import CheckpointError
from loaders.quantized import LocalWeight, local_weight
from loaders.tensors.sources import Source
from parallel.communicator import Communicator
from parallel.layers import Product
from parallel.matrix import Matrix
from parallel.placement import Piece, Placement, Region, Sharded, as_index, placed_weights


def _form_in(piece: Piece, names: Mapping[str, object]) -> Region | None:
    return next((form for form in piece.forms if form.key in names), None)


def require_range(name: str, values: Tensor, dtype: torch.dtype) -> None:
    """Refuse finite values that would be infinite in float16, whose range alone is narrow."""
    if dtype != torch.float16 or values.dtype == dtype or not values.numel():
        return
    largest = torch.stack(values.aminmax()).abs().max()
    if largest.isfinite() and largest.to(dtype).isinf():
        raise CheckpointError(
            f"{name} has a value of {largest.item():.3g}, too large for float16; use bfloat16 or float32"
        )


def load_weights(
    model: nn.Module,
    source: Source,
    device: torch.device,
    keep: Callable[[LocalWeight], Matrix] | None = None,
) -> None:
    """Pull this rank's slices from a source that `Inventory.match` has checked.

    `keep` makes a matrix of a quantised weight. Without it such weights are dequantised.
    """
    # The largest first: the copies that it needs for a moment then come before most of the model.
    for module, name, placement in sorted(placed_weights(model), key=lambda found: -prod(found[2].shape)):
        forms = [_form_in(piece, source.tensors) or piece.forms[0] for piece in placement.pieces]
        if (
            keep
            and isinstance(module, Product)
            and not module.at.precise
            and (weight := local_weight(source, placement, forms, device))
        ):
            module.hold(keep(weight))
            continue
        local = torch.empty(placement.shape, dtype=module.weight_dtype, device=device)
        for piece, form in zip(placement.pieces, forms, strict=True):
            part = source.read(form.key, as_index(form.box))
            require_range(form.key, part, module.at.dtype)
            piece.view(local).copy_(form.orient(part))
        module.write(name, local)


def pieces_of(model: nn.Module) -> list[Piece]:
    return [piece for _, _, placement in placed_weights(model) for piece in placement.pieces]


def slices_of(pieces: Iterable[Piece], tensors: Mapping[str, Tensor]) -> dict[Region, Tensor]:
    """Views of what a rank's `pieces` take from whole tensors, which may be only some of the model's."""
    return {form: form.view(tensors[form.key]) for piece in pieces if (form := _form_in(piece, tensors))}


def found_slices(placement: Placement, slices: Mapping[Region, Tensor]) -> list[tuple[Piece, Tensor]]:
    pairs = (
        (piece, next((form for form in piece.forms if form in slices), None)) for piece in placement.pieces
    )
    return [(piece, slices[form]) for piece, form in pairs if form]


def push_slices(model: nn.Module, slices: Mapping[Region, Tensor]) -> None:
    """Write what `slices_of` gave into a loaded model."""
    for module, name, placement in placed_weights(model):
        if found := found_slices(placement, slices):
            local = module.read(name).clone()
            for piece, values in found:
                piece.view(local).copy_(values)
            module.write(name, local)


class Gatherer:
    """Joins the ranks' slices of a weight on rank 0. Every rank of the group makes the same calls.

    `change` gives what to add to a module's weight, if anything.
    """

    def __init__(
        self,
        model: nn.Module,
        group: Communicator,
        change: Callable[[nn.Module], Tensor | None] | None = None,
    ) -> None:
        self.group, self.change = group, change
        self.held: dict[str, list[tuple]] = {}
        for module, name, placement in placed_weights(model):
            for piece in placement.pieces:
                for form in piece.forms:
                    self.held.setdefault(form.key, []).append((module, name, piece, form))

    def gather(self, key: str) -> Tensor | None:
        """The whole tensor, on the CPU, as the checkpoint has it. None on other ranks."""
        held = self.held.get(key, [])
        weights = {(module, name): None for module, name, _, _ in held}
        values = {(module, name): self._read(module, name) for module, name in weights}
        slices = [(form, piece.view(values[module, name]).cpu()) for module, name, piece, form in held]
        whole = None
        for rank_slices in self.group.gather_objects(slices):
            for form, part in rank_slices:
                if whole is None:
                    whole = torch.empty(form.stored_shape, dtype=part.dtype)
                form.view(whole).copy_(part)
        return whole

    def _read(self, module: Sharded, name: str) -> Tensor:
        weight, added = module.read(name), self.change(module) if self.change and name == "weight" else None
        return weight if added is None else weight + added.to(weight.device)
