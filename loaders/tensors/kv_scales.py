"""The scales of an FP8 KV cache, from a checkpoint's tensors or from a JSON file.

A key or a value is its stored number times its scale.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.json_files import read_object
from parallel.partition import Heads

# For each layer, the key scale and the value scale of each tp rank.
Scales = dict[int, list[tuple[float, float]]]

FILE_DTYPE = "float8_e4m3fn"
SCALE_NAME = re.compile(
    r"\.(?P<layer>\d+)\.(?:\w+\.)+?"
    r"(?:(?P<kind>k|v|kv|q|prob)_scale|(?P<projection>[kvq])_proj\.output_scale|prob_output_scale)$"
)


def stored_scales(
    tensors: Mapping[str, Tensor], heads: Heads, tp: int, layers: Collection[int], known: Scales | None = None
) -> Scales:
    """The scales among named tensors.

    A layer may give only its key scale or only its value scale. The other one then comes from `known`, or
    else is the same.
    """
    scales = {}
    for layer, by_kind in _scales_by_layer(tensors, heads, tp, layers).items():
        if known and layer in known:
            key_scales = by_kind.get("k", [key_scale for key_scale, _ in known[layer]])
            value_scales = by_kind.get("v", [value_scale for _, value_scale in known[layer]])
        else:
            key_scales = by_kind.get("k") or by_kind["v"]
            value_scales = by_kind.get("v") or by_kind["k"]
        scales[layer] = list(zip(key_scales, value_scales, strict=True))
    return scales


def _scales_by_layer(
    tensors: Mapping[str, Tensor], heads: Heads, tp: int, layers: Collection[int]
) -> dict[int, dict[str, list[float]]]:
    """For each layer that has any, every rank's scale under "k", under "v", or under both."""
    by_layer: dict[int, dict[str, list[float]]] = {}
    for name, tensor in tensors.items():
        match = SCALE_NAME.search(name)
        if not match:
            continue
        kinds = match["kind"] or match["projection"]
        if kinds not in ("k", "v", "kv"):
            continue  # scales of queries and probabilities are for FP8 products, which the cache does not use
        values = [_checked_scale(value, name) for value in tensor.float().flatten().tolist()]
        if len(values) not in (1, heads.kv):
            raise CheckpointError(f"{name} has {len(values)} values, for {heads.kv} KV heads")
        layer = int(match["layer"])
        if layer not in layers:
            raise CheckpointError(f"{name} is for a layer that has no cache")
        by_head = values * heads.kv if len(values) == 1 else values
        by_kind = by_layer.setdefault(layer, {})
        for kind in kinds:
            by_kind[kind] = _rank_scales(by_head, heads, tp)
    return by_layer


def read_scale_file(path: Path, model_type: str, layers: Collection[int], heads: Heads, tp: int) -> Scales:
    """Read a file that was made for any tp. It has one scale for each of its ranks and layers."""
    file_ranks = _read_ranks(path, model_type, heads)
    head_scales = {layer: [0.0] * heads.kv for layer in layers}
    for rank, layer_scales in file_ranks.items():
        if not isinstance(layer_scales, dict) or set(layer_scales) != set(map(str, layers)):
            raise CheckpointError(f"rank {rank} in {path} must list exactly the model's {len(layers)} layers")
        _, kv_heads = heads.shard(len(file_ranks), int(rank))
        for layer, by_head in head_scales.items():
            scale = _checked_scale(layer_scales[str(layer)], f"of rank {rank}, layer {layer} in {path}")
            for head in kv_heads:
                by_head[head] = max(by_head[head], scale)
    scales = {}
    for layer, by_head in head_scales.items():
        scales[layer] = [(scale, scale) for scale in _rank_scales(by_head, heads, tp)]
    return scales


def _read_ranks(path: Path, model_type: str, heads: Heads) -> dict[str, Any]:
    """The file's entry for each tp rank, once the file is known to be for this model."""
    document = read_object(path)
    cache = document.get("kv_cache")
    if not isinstance(cache, dict) or not isinstance(cache.get("scaling_factor"), dict):
        raise CheckpointError(f"{path} has no kv_cache.scaling_factor")
    for field, value, needed in [
        ("version", document.get("version", 1), 1),
        ("kv_cache.dtype", cache.get("dtype"), FILE_DTYPE),
        ("model_type", document.get("model_type"), model_type),
    ]:
        if value != needed:
            raise CheckpointError(f"{path} has {field} {value!r}, but {needed!r} is needed")
    ranks = cache["scaling_factor"]
    if not 1 <= len(ranks) <= heads.query or set(ranks) != {str(rank) for rank in range(len(ranks))}:
        raise CheckpointError(
            f"{path} must list tp ranks from 0 on, at most {heads.query}, not {sorted(ranks)}"
        )
    return ranks


def scale_file_text(model_type: str, by_rank: Iterable[Mapping[int, float]]) -> str:
    """The file that `read_scale_file` reads. `by_rank` has each tp rank's scale for each layer."""
    ranks = {}
    for rank, layer_scales in enumerate(by_rank):
        if not all(map(math.isfinite, layer_scales.values())):
            raise ValueError("the keys or values were not finite, so they give no scales")
        ranks[rank] = dict(sorted(layer_scales.items()))
    cache = {"dtype": FILE_DTYPE, "scaling_factor": ranks}
    return json.dumps({"version": 1, "model_type": model_type, "kv_cache": cache}, indent=1) + "\n"


def _rank_scales(by_head: list[float], heads: Heads, tp: int) -> list[float]:
    """A rank's scale is the largest among its KV heads, so that none of them is clipped."""
    scales = []
    for rank in range(tp):
        _, kv_heads = heads.shard(tp, rank)
        scales.append(max(by_head[head] for head in kv_heads))
    return scales


def _checked_scale(value: Any, name: str) -> float:
    # The bounds keep a scale and its inverse finite in float32.
    if type(value) not in (int, float) or not 1e-30 < value < 1e30:
        raise CheckpointError(f"the KV scale {name} is {value!r}, but must be a positive, finite number")
    return float(value)
