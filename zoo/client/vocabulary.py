"""What of zoo a message between hosts may name. Anything else is code, and must be signed.

A rank cannot tell who wrote a message. So add no function that runs, writes or deletes what an argument
names, and no package with a dataclass whose methods do.
"""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from torch import optim

from loaders.files.companions import TextFiles
from loaders.files.folder import InMemoryFiles
from loaders.tensors.sources import InMemory
from parallel.transport.vocabulary import Conversion, NotData, vocabulary
from zoo.core.prompt import Prompt
from zoo.engine import pooling, readers
from zoo.rank import (
    adapters,
    captures,
    changes,
    generation,
    idle,
    models,
    saving,
    scoring,
    tracing,
    training,
    weights,
)
from zoo.rank.runtime import Runtime
from zoo.text.grammars.token_table import TokenTable

# The functions that rank 0 may have the ranks run, when they follow it.
CALLS = (
    adapters.add,
    adapters.remove,
    captures.capture_steps,
    changes.with_receipt,
    generation.add_token_table,
    generation.is_compiled,
    generation.release_cache,
    generation.run_engine,
    generation.scheduler_limits,
    idle.do_nothing,
    models.invoke,
    Runtime.set_kv_scales,
    saving.background_outcome,
    saving.write,  # only rank 0 makes files, and it takes no calls. See `ScratchFiles`
    scoring.key_and_value_peaks,
    scoring.kv_peaks,
    scoring.read_prompts,
    tracing.start_trace,
    tracing.stop_trace,
    training.clear_gradients,
    training.forward_backward,
    training.gradient,
    training.optimizer_step,
    training.start_optimizer,
    weights.get_weight,
    weights.update_weights,
)
_READERS = (
    pooling.read_pooled,
    readers.read_continuations,
    readers.read_logprobs,
    readers.read_outputs,
    readers.read_scores,
)
_PACKAGES_OF_RECORDS = (
    "loaders.errors",
    "loaders.formats.peft.lora",
    "loaders.saving.blocks",
    "loaders.tensors.sources",
    "parallel.layer_cut",
    "parallel.mesh",
    "parallel.partition",
    "parallel.placement",
    "zoo.blocks.vision.inputs",
    "zoo.checkpoint.prompt_files",
    "zoo.client.adapters",
    "zoo.client.hosts",
    "zoo.core",
    "zoo.engine",
    "zoo.planning",
    "zoo.rank",
    "zoo.training",
)


def allow_zoo() -> None:
    vocabulary.allow_functions(CALLS)
    vocabulary.allow_functions(_READERS, bindable=True)
    vocabulary.allow_functions(_subclasses_in(optim, optim.Optimizer))
    schedulers = _subclasses_in(optim.lr_scheduler, optim.lr_scheduler.LRScheduler)
    vocabulary.allow_functions(schedulers, bindable=True)

    vocabulary.allow_packages(*_PACKAGES_OF_RECORDS)
    vocabulary.allow_subclasses(Prompt)  # a user's family may have its own
    vocabulary.allow_class(InMemory, Conversion(lambda source: (dict(source.values),), InMemory))
    vocabulary.allow_class(TokenTable, Conversion(lambda table: table.__reduce__()[1], TokenTable))
    vocabulary.allow_class(InMemoryFiles, Conversion(_parts_of_files, _files_from))
    vocabulary.allow_class(TextFiles, Conversion(_parts_of_text_files, _text_files_from))


def _subclasses_in(module: ModuleType, base: type) -> list[type]:
    return [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base)]


def _parts_of_files(files: InMemoryFiles) -> tuple[Any, ...]:
    return files.path, dict(files.contents)


def _parts_of_text_files(files: TextFiles) -> tuple[Any, ...]:
    return *_parts_of_files(files), files.absent


def _files_from(path: Path, contents: dict[str, bytes]) -> InMemoryFiles:
    _require_inner_names(contents)
    return InMemoryFiles(path, dict(contents))


def _text_files_from(path: Path, contents: dict[str, bytes], absent: frozenset[str]) -> TextFiles:
    _require_inner_names(contents)
    return TextFiles(path, dict(contents), absent)


def _require_inner_names(names: Iterable[str]) -> None:
    """The files may be written to a temporary folder, which no name must lead out of."""
    for name in names:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise NotData(f"the file name {name!r} leads out of its folder")
