"""The scales of an FP8 KV cache, from a checkpoint's tensors or from a JSON file. real = stored x scale."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.stored_file import read_object
from parallel.partition import Heads

# For each layer, the key scale and the value scale of each tp rank.
Scales = dict[int, list[tuple[float, float]]]

FILE_DTYPE = "float8_e4m3fn"
SCALE_NAME = re.compile(
    r"\.(?P<layer>\d+)\.(?:\w+\.)+?"
    r"(?:(?P<own>k|v|kv|q|prob)_scale|(?P<projection>[kvq])_proj\.output_scale|prob_output_scale)$"
)


def _checked(value: Any, name: str) -> float:
    # The bounds keep a scale and its inverse finite in float32.
    if type(value) not in (int, float) or not 1e-30 < value < 1e30:
        raise CheckpointError(f"the KV scale {name} is {value!r}, but must be a positive, finite number")
    return float(value)


def stored_scales(
    tensors: Mapping[str, Tensor], heads: Heads, tp: int, layers: Collection[int], known: Scales | None = None
) -> Scales:
    """The scales among named tensors. A lone one serves keys and values, unless the other is `known`."""
    found: dict[int, dict[str, list[float]]] = {}
    for name, tensor in tensors.items():
        match = SCALE_NAME.search(name)
        # Scales of queries and probabilities are for FP8 products, which a cache does not involve.
        if match and (kind := match["own"] or match["projection"]) in ("k", "v", "kv"):
            values = [_checked(value, name) for value in tensor.float().flatten().tolist()]
            if len(values) not in (1, heads.kv):
                raise CheckpointError(f"{name} has {len(values)} values, for {heads.kv} KV heads")
            if int(match["layer"]) not in layers:
                raise CheckpointError(f"{name} is for a layer that has no cache")
            by_rank = _by_rank(values * (heads.kv // len(values)), heads, tp)
            found.setdefault(int(match["layer"]), {}).update(dict.fromkeys(kind, by_rank))
    scales = {}
    for layer, given in found.items():
        lone = next(iter(given.values()))
        old_keys, old_values = zip(*known[layer], strict=True) if known and layer in known else (lone, lone)
        scales[layer] = list(zip(given.get("k", old_keys), given.get("v", old_values), strict=True))
    return scales


def _by_rank(by_head: list[float], heads: Heads, tp: int) -> list[float]:
    """A rank's scale is the largest among its KV heads, so that none of them is clipped."""
    return [max(by_head[head] for head in heads.shard(tp, rank)[1]) for rank in range(tp)]


def read_scale_file(path: Path, model_type: str, layers: Collection[int], heads: Heads, tp: int) -> Scales:
    """Read a file made for any tp. It has one scale for each of its ranks and layers."""
    document = read_object(path)
    cache = document.get("kv_cache")
    if not isinstance(cache, dict) or not isinstance(ranks := cache.get("scaling_factor"), dict):
        raise CheckpointError(f"{path} has no kv_cache.scaling_factor")
    for field, found, wanted in [
        ("version", document.get("version", 1), 1),
        ("kv_cache.dtype", cache.get("dtype"), FILE_DTYPE),
        ("model_type", document.get("model_type"), model_type),
    ]:
        if found != wanted:
            raise CheckpointError(f"{path} has {field} {found!r}, but {wanted!r} is needed")
    if not 1 <= len(ranks) <= heads.query or set(ranks) != {str(rank) for rank in range(len(ranks))}:
        raise CheckpointError(
            f"{path} must list tp ranks from 0 on, at most {heads.query}, not {sorted(ranks)}"
        )
    by_head = {layer: [0.0] * heads.kv for layer in layers}
    for rank, entries in ranks.items():
        if not isinstance(entries, dict) or set(entries) != set(map(str, layers)):
            raise CheckpointError(f"rank {rank} in {path} must list exactly the model's {len(layers)} layers")
        for layer, values in by_head.items():
            scale = _checked(entries[str(layer)], f"of rank {rank}, layer {layer} in {path}")
            for head in heads.shard(len(ranks), int(rank))[1]:
                values[head] = max(values[head], scale)
    return {layer: [(scale, scale) for scale in _by_rank(by_head[layer], heads, tp)] for layer in layers}


def scale_file_text(model_type: str, by_rank: Iterable[Mapping[int, float]]) -> str:
    ranks = {rank: dict(sorted(layers.items())) for rank, layers in enumerate(by_rank)}
    if not all(math.isfinite(scale) for layers in ranks.values() for scale in layers.values()):
        raise ValueError("the keys or values were not finite, so they give no scales")
    cache = {"dtype": FILE_DTYPE, "scaling_factor": ranks}
    return json.dumps({"version": 1, "model_type": model_type, "kv_cache": cache}, indent=1) + "\n"
