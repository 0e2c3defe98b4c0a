"""`zoo.load`."""

import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from loaders.kv_scales import Scales, read_scale_file, stored_scales
from loaders.names import listing, unwrapped
from loaders.sources import Source
from parallel.launch import Ranks, launched_size, start_ranks
from parallel.mesh import Layout
from zoo import runtime
from zoo.api.embedding import POOLINGS, Embedding
from zoo.api.generating import Generating
from zoo.api.handle import Loaded
from zoo.api.scoring import Scoring
from zoo.api.training import Training
from zoo.api.weights import Weights
from zoo.blueprint import Blueprint
from zoo.checkpoint import Checkpoint, Name
from zoo.runtime import Runtime, Shipment
from zoo.settings import Settings, as_devices, number, one_of, whole_number

# This many workers or fewer start before the config is checked, and import torch meanwhile.
_EARLY_WORKERS = 8


class Model(Generating, Scoring, Embedding, Weights, Training):
    """A loaded model, wherever its ranks run. `zoo.load` makes one."""


def load(
    arch: Name,
    tp: int = 1,
    pp: int = 1,
    *,
    task: str = "auto",
    dtype: str | torch.dtype = "auto",
    device: Any = "auto",
    trainable: bool = False,
    dp: int | None = None,
    group: Any = None,
    max_length: int | None = None,
    cache_bytes: int | None = None,
    chunk_tokens: int | None = None,
    prefix_cache: bool = True,
    pooling: str | None = None,
    new_head: int | None = None,
    kv_cache_dtype: str | None = None,
    kv_scales: Name | None = None,
    kernels: str = "auto",
    weights: Name | None = None,
    adapter: Name | None = None,
    config: Any = None,
    generation_config: Mapping[str, Any] | None = None,
    revision: str | None = None,
    seed: int = 0,
    timeout: float = 600.0,
    progress: bool | None = None,
    _workers: Ranks | None = None,
) -> Model:
    """Load a checkpoint folder, a registered name or a Hub id on tp x pp x dp ranks. See docs/interface.md."""
    layout = _layout(tp, pp, dp, group)
    one_of("kernels", kernels, ("auto", "torch"))
    one_of("pooling", pooling, (None, *POOLINGS))
    fp8_cache = one_of("kv_cache_dtype", kv_cache_dtype, (None, "auto", "fp8")) == "fp8"
    if kv_scales is not None and not fp8_cache:
        raise ValueError("kv_scales are for an FP8 cache; pass kv_cache_dtype='fp8' too")
    checkpoint = Checkpoint(arch, weights=weights, config=config, revision=revision, adapter=adapter)

    with ExitStack() as undo:

        def start() -> Ranks:
            seconds = number("timeout", timeout, zero=False)
            ranks = start_ranks(layout.size, group=group, timeout=seconds, preload=["zoo.runtime"])
            undo.callback(ranks.close)
            return ranks

        ranks = _workers or (start() if layout.size <= _EARLY_WORKERS else None)
        blueprint = checkpoint.blueprint(layout, task, dtype, new_head)
        longest = blueprint.family.max_length
        settings = Settings(
            as_devices(device, layout.size),
            longest
            if max_length is None
            else whole_number("max_length", max_length, 1, blueprint.family.length_limit),
            kernels,
            bool(trainable),
            None if cache_bytes is None else whole_number("cache_bytes", cache_bytes),
            None if chunk_tokens is None else whole_number("chunk_tokens", chunk_tokens),
            bool(prefix_cache),
            fp8_cache,
        )
        source = checkpoint.source(blueprint, whole_number("seed", seed, 0), new_head is not None)
        scales = _kv_scales(checkpoint, blueprint, kv_scales, fp8_cache)
        generation = checkpoint.generation_fields() | dict(generation_config or {})
        ranks = ranks or start()
        key = ranks.call(runtime.start, Shipment(blueprint, settings, source))
        names = _saved_names(checkpoint, blueprint, source)
        model = Model(
            Loaded(
                ranks,
                not _workers,
                key,
                checkpoint,
                blueprint,
                settings,
                names,
                scales,
                generation,
                pooling,
                progress,
            )
        )
        model._call(Runtime.set_kv_scales, scales)
        undo.pop_all()
    return model


def _layout(tp: int, pp: int, dp: int | None, group: Any) -> Layout:
    tp, pp = whole_number("tp", tp), whole_number("pp", pp)
    if dp is not None:
        return Layout(tp, pp, whole_number("dp", dp, 1, 2**16))
    size = launched_size(group) or tp * pp
    if size % (tp * pp):
        raise ValueError(f"the {size} ranks that were launched are not a multiple of tp={tp} x pp={pp}")
    return Layout(tp, pp, size // (tp * pp))


def _kv_scales(checkpoint: Checkpoint, blueprint: Blueprint, file: Name | None, used: bool) -> Scales:
    heads, tp, layers = blueprint.family.heads, blueprint.layout.tp, blueprint.specs
    if file is not None:
        model_type = checkpoint.fields.get("model_type", checkpoint.kind.model_type)
        return read_scale_file(Path(os.path.expanduser(file)), model_type, layers, heads, tp)
    scales = stored_scales(checkpoint.stored.tensors, checkpoint.stored.read, heads, tp)
    if used and (missing := [str(layer) for layer in layers if layer not in scales]):
        warnings.warn(
            f"the FP8 cache has no scales for layers {listing(missing)}, so they fall back to 1.0; "
            "`zoo calibrate` makes a file for kv_scales=",
            stacklevel=3,
        )
    return scales


def _saved_names(checkpoint: Checkpoint, blueprint: Blueprint, source: Source) -> dict[str, str]:
    stored = {blueprint.inventory.key(name): unwrapped(name) for name in checkpoint.stored.tensors}
    return {key: stored.get(key, key) for key in source.tensors}
