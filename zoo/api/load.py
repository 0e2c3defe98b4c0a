"""`zoo.load`."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch

from loaders.quantized import is_quantized
from parallel.launch import Ranks, launched_size, start_ranks
from parallel.mesh import Layout
from zoo.checkpoint.checkpoint import Checkpoint, Name
from zoo.checkpoint.drafts import draft_kind, draft_model
from zoo.checkpoint.quantization import multiplies_integers
from zoo.checkpoint.saving.files import require_files_to_save
from zoo.client.adapters import Adapters
from zoo.client.generation.generator import Generating
from zoo.client.handle import Loaded
from zoo.client.saver import Saving
from zoo.client.scoring.calibration import Calibrating
from zoo.client.scoring.embedder import EmbeddingCalls
from zoo.client.scoring.scorer import Scoring
from zoo.client.training.samples import TrainingData
from zoo.client.training.trainer import Training
from zoo.client.weights import Weights
from zoo.core.checks import number, one_of, whole_number
from zoo.core.defaults import calls_with_usual_defaults, with_usual_defaults
from zoo.core.rank_options import RankOptions, as_devices, is_fp8
from zoo.definition.exactness import require_stable_positions
from zoo.engine.pooling import POOLINGS
from zoo.planning.recommend import require_fit
from zoo.rank import models
from zoo.rank.models import ModelToLoad
from zoo.server.served_model import Serving

# This many workers or fewer start before the config is checked, and import torch meanwhile.
_EARLY_WORKERS = 8


@calls_with_usual_defaults
class Model(
    Serving,
    Generating,
    Scoring,
    EmbeddingCalls,
    Adapters,
    Weights,
    Saving,
    Calibrating,
    Training,
    TrainingData,
):
    """A loaded model, wherever its ranks run. `zoo.load` makes one."""


@with_usual_defaults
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
    memory: int | None = None,
    chunk_tokens: int | None = None,
    max_sequences: int | None = None,
    max_requests: int = 65536,
    prefix_cache: bool = True,
    pooling: str | None = None,
    new_head: int | None = None,
    kv_cache_dtype: str | None = None,
    kv_scales: Name | None = None,
    vision: bool = True,
    kernels: str = "auto",
    expert_parallel: bool = False,
    exact: bool = False,
    quantize: str | None = None,
    activations: str | None = None,
    draft: Name | None = None,
    weights: Name | None = None,
    adapter: Name | Literal[False] | None = None,
    lora: Mapping[str, Any] | Name | None = None,
    config: Any = None,
    generation_config: Mapping[str, Any] | None = None,
    revision: str | None = None,
    subfolder: Name | None = None,
    gguf_file: Name | None = None,
    seed: int = 0,
    timeout: float = 600.0,
    progress: bool | None = None,
    _workers: Ranks | None = None,
) -> Model:
    """Load a checkpoint folder, registered name or Hub id on tp x pp x dp ranks. See docs/interface.md."""
    layout, seed = _layout(tp, pp, dp, group), whole_number("seed", seed, 0)
    one_of("kernels", kernels, ("auto", "torch"))
    one_of("pooling", pooling, (None, *POOLINGS))
    fp8_cache = is_fp8(kv_cache_dtype)
    if kv_scales is not None and not fp8_cache:
        raise ValueError("kv_scales are for an FP8 cache; pass kv_cache_dtype='fp8' too")
    if exact and (fp8_cache or kernels == "torch"):
        raise ValueError(f"exact=True cannot go with {'an FP8 cache' if fp8_cache else 'kernels=torch'}")
    checkpoint = Checkpoint(
        arch,
        weights=weights,
        config=config,
        generation_config=generation_config,
        revision=revision,
        subfolder=subfolder,
        adapter=adapter,
        lora=lora,
        gguf_file=gguf_file,
        vision=vision,
    )

    with ExitStack() as undo:

        def start() -> Ranks:
            seconds = number("timeout", timeout, zero=False)
            ranks = start_ranks(layout.size, group=group, timeout=seconds, preload=["zoo.rank.models"])
            undo.callback(ranks.close)
            return ranks

        ranks = _workers or (start() if layout.size <= _EARLY_WORKERS else None)
        blueprint = checkpoint.blueprint(
            layout,
            task,
            dtype,
            new_head,
            seed,
            quantize,
            bool(trainable),
            expert_parallel=bool(expert_parallel),
            exact=bool(exact),
        )
        longest = blueprint.family.max_length
        options = RankOptions(
            as_devices(device, layout.size),
            longest
            if max_length is None
            else whole_number("max_length", max_length, 1, blueprint.family.length_limit),
            blueprint.family.width,
            layout.pp,
            kernels,
            bool(trainable),
            None if cache_bytes is None else whole_number("cache_bytes", cache_bytes),
            None if chunk_tokens is None else whole_number("chunk_tokens", chunk_tokens),
            bool(prefix_cache),
            fp8_cache,
            max_sequences=None if max_sequences is None else whole_number("max_sequences", max_sequences),
            max_requests=whole_number("max_requests", max_requests),
            draft=draft_kind(draft),
            activations=activations,
        )
        multiplies_integers(blueprint, activations, options.on_gpu, kernels)
        if exact:
            require_stable_positions(blueprint.rotaries, options.max_length)
        drafting = draft_model(draft, checkpoint, blueprint)
        memory = None if memory is None else whole_number("memory", memory)
        require_fit(blueprint, options, memory, drafting.blueprint if drafting else None)
        generation_changes = checkpoint.generation_changes
        if trainable:  # refused now, since later the trained weights could not be saved
            require_files_to_save(checkpoint, blueprint, generation_changes)
        _ = checkpoint.root  # read now, since the folder may be gone by the time of a save
        source, carried = checkpoint.tensors(blueprint, seed)
        loaded = partial(
            Loaded,
            checkpoint=checkpoint,
            blueprint=blueprint,
            options=options,
            tokenizer=checkpoint.tokenizer(),
            keys=list(source.tensors),
            coded={key for key in source.tensors if is_quantized(source, key)},
            compressed=carried.compressed.summary if carried.compressed else None,
            kv_scales=checkpoint.kv_scales(blueprint, kv_scales),
            scale_tensors=checkpoint.scale_tensors(),
            generation=checkpoint.generation_fields() | generation_changes,
            generation_changes=generation_changes,
            as_base=checkpoint.as_base() if blueprint.lora else None,
            pooling=pooling,
            progress=progress,
        )
        ranks = ranks or start()
        key = ranks.call(
            models.start, ModelToLoad(blueprint, options, source, carried, checkpoint.snapshot, drafting)
        )
        model = Model(loaded(ranks, not _workers, key))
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
