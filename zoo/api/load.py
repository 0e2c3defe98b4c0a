"""`zoo.load`."""

from contextlib import ExitStack
from functools import cache

import torch

from parallel.launch import Ranks, launched_size, start_ranks
from zoo.api.model import Model
from zoo.api.preparation import (
    check_options,
    choose_layout,
    make_blueprint,
    make_rank_options,
    open_checkpoint,
)
from zoo.api.stages import with_stages
from zoo.checkpoint.drafts import draft_blueprint, draft_model
from zoo.checkpoint.saving.files import SavedFiles
from zoo.checkpoint.saving.stored_weights import StoredWeights
from zoo.client.client import Client
from zoo.client.hosts.callers import Callers
from zoo.client.hosts.opening import Opening, SharedOpening
from zoo.client.kv_scales import KvScales
from zoo.client.prompt_formats import PromptFormats
from zoo.core.defaults import usual_defaults
from zoo.core.load_options import LoadOptions, takes_load_options
from zoo.rank import models
from zoo.rank.models import ModelToLoad

# Up to this many workers start before the config is checked, so that they import torch meanwhile.
_EARLY_WORKERS = 8


@takes_load_options
def load(options: LoadOptions) -> Model:
    """Load a folder, registered name or Hub id on tp x cp x pp x dp ranks; see docs/interface.md."""
    layout = choose_layout(options, launched_size(options.group))
    check_options(options)
    is_launched = layout.size > 1 and launched_size(options.group) is not None and options._workers is None
    with usual_defaults(), ExitStack() as on_failure:

        @cache
        def get_ranks() -> Ranks:
            return options._workers or on_failure.enter_context(_start_ranks(options, layout.size))

        # Launched ranks join before they open anything, so that each hears of the others' failures.
        opening = SharedOpening(Callers(get_ranks(), layout)) if is_launched else Opening()
        with opening.together():
            checkpoint = open_checkpoint(options)
            opening.begin(checkpoint)
            if layout.size <= _EARLY_WORKERS:
                get_ranks()

            # Everything that can be refused is refused before any rank allocates memory.
            blueprint = make_blueprint(options, checkpoint, layout)
            rank_options = make_rank_options(options, blueprint)
            # A launched rank's host may have no GPU while another has, so those ranks check for themselves.
            if rank_options.any_on_gpu and not is_launched and not torch.cuda.is_available():
                raise ValueError(f"device={options.device!r} was asked for, but torch finds no CUDA GPU")
            planned_draft = draft_blueprint(options.draft, checkpoint, blueprint)
            # All small files are read now, since the folder may be gone by the time of a call or a save.
            formats = PromptFormats(checkpoint, rank_options.max_length)

        blueprint = with_stages(blueprint, options, rank_options, planned_draft, get_ranks, is_launched)

        with opening.together():
            opening.open_shards(blueprint, rank_options, planned_draft)
            saved_files = SavedFiles(
                checkpoint, blueprint, rank_options, formats.tokenizer, formats.generation
            )
            if rank_options.trainable:
                saved_files.require_complete()  # or the trained weights could not be saved later
            source, save_only = checkpoint.tensors(blueprint, int(options.seed))
            draft = (
                draft_model(options.draft, checkpoint, blueprint) if opening.may_sample(blueprint) else None
            )
            stored_weights = StoredWeights(checkpoint, blueprint, source, save_only)
            kv_scales = KvScales(checkpoint, blueprint, options.kv_scales)
            save_only = opening.finish(blueprint, save_only)

        ranks = get_ranks()
        seed = int(options.seed) if checkpoint.folder is None or blueprint.task.fresh else None
        to_load = ModelToLoad(blueprint, rank_options, source, save_only, checkpoint.snapshot, draft, seed)
        key = ranks.call(models.start, to_load)
        client = Client(
            ranks,
            key,
            owns_ranks=options._workers is None,
            max_requests=rank_options.max_requests,
            shows_progress=options.progress,
        )
        model = Model(
            client,
            checkpoint,
            blueprint,
            rank_options,
            formats=formats,
            stored_weights=stored_weights,
            kv_scales=kv_scales,
            saved_files=saved_files,
            pooling=options.pooling,
            draft=planned_draft,
        )
        on_failure.pop_all()
    return model


def _start_ranks(options: LoadOptions, count: int) -> Ranks:
    timeout = float(options.timeout)
    return start_ranks(count, group=options.group, timeout=timeout, preload=[models.__name__])
