"""The one loader: moves weights between whole named tensors and a rank's slices, by their placements."""

from collections.abc import Callable, Container, Iterable, Mapping
from math import prod

import torch
from torch import Tensor, nn

from loaders.errors import CheckpointError
from loaders.quantized import LocalWeight, local_weight
from loaders.tensors.sources import Source
from parallel.layers import Product
from parallel.matrix import Matrix
from parallel.placement import Piece, Placement, Region, Sharded, as_index, placed_weights


def load_weights(
    model: nn.Module,
    source: Source,
    device: torch.device,
    keep: Callable[[LocalWeight], Matrix] | None = None,
) -> None:
    """Read this rank's slices from a source that `Inventory.match` has checked.

    `keep` makes a matrix of a quantised weight, which then stays packed. Without it, such weights are
    dequantised.
    """
    # The largest weight goes first, so its temporary copies are freed before most of the model is loaded.
    for module, name, placement in sorted(placed_weights(model), key=_value_count, reverse=True):
        forms = [_stored_form(piece, source.tensors) or piece.forms[0] for piece in placement.pieces]
        if keep and isinstance(module, Product) and not module.at.precise:
            quantized = local_weight(source, placement, forms, device)
            if quantized:
                module.hold(keep(quantized))
                continue
        local = torch.empty(placement.shape, dtype=module.weight_dtype, device=device)
        for piece, form in zip(placement.pieces, forms, strict=True):
            values = source.read(form.key, as_index(form.box))
            _require_no_overflow(form.key, values, module.at.dtype)
            piece.view(local).copy_(form.orient(values))
        module.write(name, local)


def _value_count(weight: tuple[Sharded, str, Placement]) -> int:
    _, _, placement = weight
    return prod(placement.shape)


def _stored_form(piece: Piece, keys: Container[str]) -> Region | None:
    """The first of the regions that may hold `piece` whose tensor is among `keys`."""
    return next((form for form in piece.forms if form.key in keys), None)


def _require_no_overflow(name: str, values: Tensor, dtype: torch.dtype) -> None:
    """Refuse finite values that would be infinite in `dtype`. Only float16 has so narrow a range."""
    if dtype != torch.float16 or values.dtype == dtype or not values.numel():
        return
    largest = torch.stack(values.aminmax()).abs().max()
    if largest.isfinite() and largest.to(dtype).isinf():
        raise CheckpointError(
            f"{name} has a value of {largest.item():.3g}, too large for float16; use bfloat16 or float32"
        )


def pieces_of(model: nn.Module) -> list[Piece]:
    return [piece for _, _, placement in placed_weights(model) for piece in placement.pieces]


def slices_of(pieces: Iterable[Piece], tensors: Mapping[str, Tensor]) -> dict[Region, Tensor]:
    """Views of what a rank's `pieces` take from whole tensors, which may be only some of the model's."""
    slices = {}
    for piece in pieces:
        if form := _stored_form(piece, tensors):
            slices[form] = form.view(tensors[form.key])
    return slices


def slices_for_weight(placement: Placement, slices: Mapping[Region, Tensor]) -> list[tuple[Piece, Tensor]]:
    """Each piece of one weight that `slices` has values for, with those values."""
    pairs = []
    for piece in placement.pieces:
        for form in piece.forms:
            if form in slices:
                pairs.append((piece, slices[form]))
                break
    return pairs


def push_slices(model: nn.Module, slices: Mapping[Region, Tensor]) -> None:
    """Write what `slices_of` gave into a loaded model."""
    for module, name, placement in placed_weights(model):
        updates = slices_for_weight(placement, slices)
        if not updates:
            continue
        local = module.read(name).clone()
        for piece, values in updates:
            piece.view(local).copy_(values)
        module.write(name, local)
