"""Finds a checkpoint's quantised layers."""

import warnings
from collections import defaultdict
from typing import Any

from loaders.errors import CheckpointError
from loaders.names import Inventory, unwrapped
from loaders.quantized.format import Format
from loaders.quantized.layer import QuantizedLayer
from loaders.quantized.patterns import spellings
from loaders.quantized.registry import (
    _TELLING_KEYS,
    format_of,
)
from loaders.quantized.stack import QuantizedStack
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.sources import Joined, Source
from parallel.placement import Region

_TELLING_KEYS |= {"w_bit": "awq", "bits": "gptq", "quantization": "modelopt", "quant_algo": "modelopt"}


def unpacked(source: Source, quantization_config: Any, inventory: Inventory) -> Joined:
    """`source` with one tensor, `weight`, in place of each quantised layer's parts."""
    form = format_of(quantization_config)
    regions = {region.key: region for forms in inventory.needs for region in forms}
    places: dict[str, tuple[Source, str]] = {name: (source, name) for name in source.tensors}
    marked = {
        name.removesuffix(f".{mark}"): name
        for name in source.tensors
        for mark in form.marks
        if name.endswith(f".{mark}") and not _is_own_weight(source, name)
    }
    for layer, mark in marked.items():
        for part in (*form.marks, *form.parts):
            places.pop(f"{layer}.{part}", None)
        if not SCALE_NAME.search(f"{layer}.output_scale"):
            places.pop(f"{layer}.output_scale", None)
        if _is_stray_bias(source, f"{layer}.bias", inventory):
            del places[f"{layer}.bias"]
        region = regions.get(inventory.key(f"{layer}.weight") or "")
        if region is None:  # never read: `Inventory.match` either passes over it or names it
            places[f"{layer}.weight"] = (source, mark)
        elif len(region.stored_shape) != 2:
            raise CheckpointError(f"the checkpoint has {mark}, but only matrices can be quantised")
        elif found := _stored_layer(form, source, layer, region):
            places[f"{layer}.weight"] = (found, "weight")
        else:
            raise CheckpointError(f"the checkpoint has {mark}, but its config leaves {layer} unquantised")
    _join_stacks(places, form, source, inventory)
    if form.activations:
        warnings.warn(
            f"the checkpoint asks for quantised activations ({form.activations}); "
            "zoo uses its quantised weights, and keeps activations in the model's dtype",
            stacklevel=4,
        )
    return Joined(places)


def _is_own_weight(source: Source, name: str) -> bool:
    """Models have weights called `scale` too. A quantised layer's lies beside codes."""
    codes = source.tensors.get(name.removesuffix("scale") + "weight")
    return name.endswith(".scale") and (codes is None or codes.is_plain)


def _join_stacks(
    places: dict[str, tuple[Source, str]], form: Format, source: Source, inventory: Inventory
) -> None:
    """Put one tensor in place of the parts of each quantised stack of experts."""
    if not form.stack_parts:
        return
    regions = defaultdict(list)
    for region in (region for forms in inventory.needs for region in forms if len(region.box) == 3):
        regions[region.key].append(region)
    mark = next(iter(form.stack_parts.values()))
    marked = (name.removesuffix(mark) for name in places if name.endswith(mark))
    keys = {name: key for name in marked if (key := inventory.key(name)) and key in regions}
    stacks = ((name, stored.shape) for name, stored in source.tensors.items() if len(stored.shape) == 3)
    transposed = inventory.transposed_stacks({inventory.key(name) or name: shape for name, shape in stacks})
    for name, key in keys.items():
        for suffix in form.stack_parts.values():
            places.pop(name + suffix, None)
        if name in places:
            raise CheckpointError(f"the checkpoint has both {name} and {name}{mark}, which are one weight")
        scheme = form.scheme(name) or form.usual
        places[name] = (
            QuantizedStack(source, name, form.stack_parts, scheme, regions[key], key in transposed),
            "weight",
        )


def _stored_layer(form: Format, source: Source, layer: str, region: Region) -> QuantizedLayer | None:
    """A layer under the first scheme that fits its tensors, of those that the config gives its names."""
    schemes = (form.scheme_under([name]) for name in spellings(unwrapped(layer)))
    faults = []
    for scheme in filter(None, schemes):
        try:
            return scheme.kind(source, layer, scheme, region)
        except CheckpointError as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    return None


def _is_stray_bias(source: Source, name: str, inventory: Inventory) -> bool:
    """AutoGPTQ gives a bias of zeros to layers that have none."""
    return name in source.tensors and inventory.key(name) is None and not source.read(name).any()
