"""Checks the load options that may be lists: a value for each rank, or a count for each range of layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from parallel.layer_cut import ranges_of
from parallel.mesh import Layout
from zoo.core.checks import one_of, whole_number
from zoo.core.load_options import MEASURED
from zoo.core.sizes import parse_size


def rank_devices(device: Any, layout: Layout) -> tuple[str, ...]:
    """A device for each rank. The ranks find out for themselves which GPU a bare "cuda" is."""
    if isinstance(device, str) and device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    names = _for_each_rank("device", "devices", device, layout)
    try:
        devices = [torch.device(name) for name in names]
    except (RuntimeError, TypeError):
        message = f"device must be 'auto', 'cpu', 'cuda' or a list of devices, not {device!r}"
        raise ValueError(message) from None
    for parsed in devices:
        one_of("a device's type", parsed.type, ("cpu", "cuda"))
    return tuple(map(str, devices))


def rank_sizes(name: str, value: Any, layout: Layout) -> tuple[int | None, ...]:
    """Each rank's bytes, or None where the size is left to zoo."""
    sizes = _for_each_rank(name, "sizes", value, layout)
    return tuple(None if size is None else parse_size(name, size) for size in sizes)


def is_measured(layers: Any) -> bool:
    return isinstance(layers, str) and layers == MEASURED


def is_listed(layers: Any) -> bool:
    return layers is not None and not is_measured(layers)


def with_listed_layers(layout: Layout, layers: Any, depth: int) -> Layout:
    """`layout` with the cut that `layers=` lists, or as it is if that option lists none."""
    if not is_listed(layers):
        return layout
    listed = _as_list(layers)
    if listed is None:
        raise ValueError(
            f"layers must be a list of each stage's number of layers, or {MEASURED!r}, not {layers!r:.80}"
        )
    counts = [whole_number(f"layers[{index}]", count, 0) for index, count in enumerate(listed)]

    expected = layout.pp if layout.pipeline == "1f1b" else 2 * layout.pp
    if len(counts) not in (expected, layout.range_count):
        holder = f"pp={layout.pp}"
        if layout.pipeline != "1f1b":
            holder += f" under pipeline={layout.pipeline!r}, where each stage holds two ranges,"
        raise ValueError(f"layers={counts} has a length of {len(counts)}, but {holder} needs {expected}")
    if sum(counts) != depth:
        raise ValueError(f"layers={counts} adds up to {sum(counts)}, but the model has {depth} layers")
    # A model with fewer layers than ranges leaves some empty, as its automatic cut does.
    middle_stages = [sum(counts[stage :: layout.pp]) for stage in range(1, layout.pp - 1)]
    if 0 in (counts[1:-1] if depth >= len(counts) else middle_stages):
        raise ValueError(
            f"layers={counts} has 0 at index {counts.index(0, 1)}; only the first and the last may be 0, "
            "since they hold the embedding and the head"
        )
    # A lone stage runs its two ranges one after the other, which makes them one.
    return layout.with_layers(ranges_of(counts if layout.pp > 1 else [depth]))


def _for_each_rank(name: str, noun: str, value: Any, layout: Layout) -> list[Any]:
    values = _as_list(value)
    if values is None:
        return [value] * layout.size
    if len(values) != layout.size:
        context = f" x cp={layout.cp}" if layout.cp > 1 else ""
        raise ValueError(
            f"{name} lists {len(values)} {noun}, but the layout has {layout.size} ranks "
            f"(tp={layout.tp}{context} x pp={layout.pp} x dp={layout.dp})"
        )
    return values


def _as_list(value: Any) -> list[Any] | None:
    """The entries of a list, a tuple or an array, or None for any other value."""
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return list(value)
    return None
