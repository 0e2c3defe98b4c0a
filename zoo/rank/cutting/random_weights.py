"""Fills a network with values that take as long to multiply by as a checkpoint's, and are quick to make."""

from collections.abc import Callable, Container
from math import ceil, prod

import torch
from torch import Tensor, nn

from loaders.quantized.layer import Scheme
from loaders.quantized.rank_slices import banded, used_sides
from loaders.quantized.weight import LocalWeight, Nested, Quantized, join_bands
from parallel.layers import Product
from parallel.placement import Placement, Region, placed_weights
from zoo.checkpoint.quantization import multiplies_integers
from zoo.kernels.quantized import quantized_matrix
from zoo.planning.parts import scheme_finder
from zoo.rank.runtime import Runtime

# Only this many values are drawn, and then repeated. It is a prime, so that a matrix's rows differ.
_DRAWN_VALUES = 65521
_SCALE = 2.0**-8  # of a quantised group, which every format can hold
_MOST_CODE_BITS = 6  # larger codes of FP8 would be huge, or NaN


def fill_randomly(network: nn.Module, runtime: Runtime, skipped_keys: Container[str]) -> None:
    """Give values to each weight that has none, in the form that `runtime` would load it in."""
    blueprint = runtime.blueprint
    options = runtime.options
    device = runtime.mesh.device
    scheme_of = scheme_finder(blueprint)
    integers = multiplies_integers(blueprint, options.activations, options.any_on_gpu, options.kernels)
    for module, name, placement in list(placed_weights(network)):
        if key_of(placement) in skipped_keys:
            continue
        if isinstance(module, Product) and name == "weight":
            if module.packed:
                continue
            quantized = None if module.at.precise else _quantized_weight(placement, scheme_of, device)
            if quantized:
                module.hold(quantized_matrix(quantized, runtime.stage.kernels, blueprint.dtype, integers))
                continue
        module.write(name, _plain_weight(placement, module.weight_dtype, device))


def key_of(placement: Placement) -> str:
    """The key of the first stored tensor that a weight is made from, if it is made from any."""
    return placement.pieces[0].forms[0].key if placement.pieces else ""


def random_values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, std: float = 1) -> Tensor:
    drawn = torch.randn(_DRAWN_VALUES, generator=_generator(), device="cpu") * std
    return _repeated(drawn.to(device, dtype), shape)


def _plain_weight(placement: Placement, dtype: torch.dtype, device: torch.device) -> Tensor:
    shape = placement.shape
    if placement.indices_below:
        return _random_integers(shape, placement.indices_below, dtype).to(device)
    if len(shape) < 2:
        return torch.ones(shape, dtype=dtype, device=device)
    return random_values(shape, dtype, device, std=max(shape[-1], 1) ** -0.5)


def _quantized_weight(
    placement: Placement, scheme_of: Callable[[str], Scheme | None], device: torch.device
) -> LocalWeight | None:
    """None if the loader would keep this weight dense."""
    parts = []
    for piece in placement.pieces:
        region = piece.forms[0]
        scheme = scheme_of(region.key)
        if scheme is None:
            return None
        parts.append(_random_codes(region, scheme))
    bands = banded(placement, parts)
    if not bands or any(part.code != band[0].code for band in bands for part in band):
        return None
    return LocalWeight(placement.shape, join_bands(bands), device)


def _random_codes(region: Region, scheme: Scheme) -> Quantized:
    rows, columns = used_sides(region)
    code = scheme.code
    groups = scheme.usual_groups(region.stored_shape[-2 if region.transposed else -1], columns)
    group_shape = (len(rows), int(groups.max()) + 1)
    codes = _random_integers((len(rows), len(columns)), 2 ** min(scheme.bits, _MOST_CODE_BITS), torch.uint8)
    zeros = torch.full(group_shape, code.zero or 0, dtype=torch.uint8)

    nested = None
    if code.nested:
        levels = 2 if code.has_mins else 1
        outer_of_column = (
            torch.arange(columns.start, columns.stop) // code.nested - columns.start // code.nested
        )
        outer = torch.zeros(group_shape[1], dtype=torch.int64).scatter_(0, groups, outer_of_column)
        outer_scales = torch.full((levels, len(rows), int(outer[-1]) + 1), _SCALE, dtype=code.scale_dtype)
        nested = Nested(outer, outer_scales, torch.ones(levels, *group_shape, dtype=torch.int8))
    return Quantized(code, codes, groups, torch.full(group_shape, _SCALE), zeros, nested)


def _random_integers(shape: tuple[int, ...], bound: int, dtype: torch.dtype) -> Tensor:
    count = min(prod(shape), _DRAWN_VALUES) or 1
    drawn = torch.randint(bound, (count,), generator=_generator(), device="cpu")
    return _repeated(drawn.to(dtype), shape)


def _repeated(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    count = prod(shape)
    return values.repeat(ceil(count / len(values)))[:count].view(shape)


def _generator() -> torch.Generator:
    """torch's global generator is left to the program."""
    return torch.Generator().manual_seed(0)
