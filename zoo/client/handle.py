"""What every kind of call on a model needs: its ranks, its checkpoint and its prompts."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self

from torch import Tensor

from loaders.formats.peft.trained_base import TrainedBase
from loaders.names import unwrapped
from loaders.quantized.writing import Compression
from loaders.tensors.kv_scales import Scales
from parallel.launch import Ranks
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.prompt_files import PromptFiles
from zoo.client.client import Client
from zoo.client.kv_scales import measured_scales
from zoo.client.progress import progress_bar
from zoo.client.prompt_formats import Prompting, Promptings
from zoo.core.adapters import NO_ADAPTER, OWN_ADAPTER
from zoo.core.prompt import Prompt
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.engine.scoring import Reader, runs
from zoo.rank import models
from zoo.rank.runtime import Runtime
from zoo.rank.scoring import read_prompts
from zoo.text.prompts import PromptReader, Prompts, listed
from zoo.text.tokenizer import Tokenizer

AdapterName = str | bool | None  # False is the base model, and None the model with its own `lora=`
_PASSES_IN_A_CALL = 8  # for each stage and replica: few enough to show progress and bound what is in flight


@dataclass
class Loaded:
    """What `zoo.load` has made."""

    ranks: Ranks
    owns_ranks: bool
    key: int
    checkpoint: Checkpoint
    blueprint: Blueprint
    options: RankOptions
    tokenizer: Tokenizer | None
    keys: list[str]  # of the tensors that were read
    coded: set[str]  # those among them that came with their codes
    compressed: Compression | None  # for `quantize=`
    kv_scales: Scales  # those that were given, not those that were measured at load
    scale_tensors: dict[str, Tensor]  # those among them that are saved with the weights
    generation: dict[str, Any]
    generation_changes: dict[str, Any]  # those of `generation_config=`, which hold for live adapters too
    as_base: TrainedBase | None  # for `lora=`
    pooling: str | None
    progress: bool | None
    updated_keys: set[str] = field(default_factory=set)  # those that `update_weights` has replaced

    @cached_property
    def stored_names(self) -> dict[str, str]:
        """For each key that was read as it is stored, its name on disk."""
        inventory, stored = self.blueprint.inventory, self.checkpoint.stored.tensors
        plain = (
            name
            for name, tensor in stored.items()
            if tensor.is_plain or inventory.key(name) in inventory.index_bounds
        )
        keys = {name: inventory.key(name) for name in plain}
        return {
            key: unwrapped(name)
            for name, key in keys.items()
            if key and (stored[name].shape == inventory.shapes[key] or key in self.transposed)
        }

    @cached_property
    def transposed(self) -> set[str]:
        """The stacks of experts that are stored with their matrices transposed."""
        inventory, stored = self.blueprint.inventory, self.checkpoint.stored.tensors
        return inventory.transposed_stacks(
            {inventory.key(name) or name: each.shape for name, each in stored.items()}
        )

    @property
    def quantized(self) -> set[str]:
        return set(self.keys) - set(self.stored_names) if self.blueprint.quantization else self.coded


class AdapterSlot(NamedTuple):
    slot: int
    salt: bytes  # for the prefix cache, since a later adapter may get the same slot
    prompt_files: PromptFiles | None = None  # of a live adapter


class Handle:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._family = loaded.blueprint.family
        self._reader = PromptReader(self._family, loaded.tokenizer, self.max_length)
        own_files = replace(loaded.checkpoint.prompt_files, generation=loaded.generation)
        self._promptings = Promptings(self._family, self._reader, own_files, loaded.generation_changes)
        self._client = Client(loaded.ranks, loaded.key, loaded.options.max_requests)
        self._adapters: dict[str, AdapterSlot] = {}
        self._adapters_lock = threading.RLock()
        if loaded.options.fp8_cache:
            measured = measured_scales(self._call, loaded.blueprint, loaded.kv_scales, self.max_length)
            self._call(Runtime.set_kv_scales, measured | loaded.kv_scales)

    @property
    def blueprint(self) -> Blueprint:
        return self._loaded.blueprint

    @property
    def checkpoint(self) -> Checkpoint:
        return self._loaded.checkpoint

    @property
    def prompt_reader(self) -> PromptReader:
        return self._reader

    @property
    def task(self) -> str:
        return self._loaded.blueprint.task.name

    @property
    def max_length(self) -> int:
        return self._loaded.options.max_length

    @property
    def pids(self) -> list[int]:
        """The process of each rank."""
        return list(self._loaded.ranks.pids)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or the nearest thing for a bare vocabulary. None without either."""
        return self._reader.tokenizer.backend if self._reader.has_tokenizer else None

    def tokenize(self, prompts: Prompts) -> list[list[int]]:
        """Each text's token ids, however many they are."""
        texts = listed(prompts)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"tokenize takes a text or a list of texts, not {prompts!r:.80}")
        return self._reader.tokenizer.encode(texts) if texts else []

    def close(self) -> None:
        """Give back the model's memory and end its workers. Unfinished requests fail."""
        self._client.close(self._free)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        blueprint, name = self._loaded.blueprint, self._loaded.checkpoint.name
        return f"<zoo model {name!r}: {self.task}, {blueprint.dtype}, {blueprint.layout}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model cannot be copied or sent to its ranks, so a loss function must not call it")

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function(runtime, *args)` on every rank, for rank 0's result."""
        return self._client.call(function, *args)

    def _free(self) -> None:
        ranks, key = self._loaded.ranks, self._loaded.key
        if self._loaded.owns_ranks:
            ranks.close()
            if ranks.local:
                ranks.local.state.clear()
        elif not ranks.ended:
            ranks.call(models.stop, key)

    def _key(self, name: str) -> str:
        inventory = self._loaded.blueprint.held_inventory
        if not isinstance(name, str) or (key := inventory.key(name)) is None:
            raise ValueError(f"the model has no weight named {name!r}. {inventory.nearest(str(name))}")
        return key

    def _as_stored(self, name: str, tensor: Any) -> Any:
        """The weight `name`, or its gradient if it has one, in the checkpoint's orientation."""
        if tensor is not None and self._is_factor(self._key(name)):
            return tensor.flatten(1)
        is_transposed = tensor is not None and self._key(name) in self._loaded.transposed
        return tensor.mT.contiguous() if is_transposed else tensor

    def _is_factor(self, key: str) -> bool:
        return key not in self._loaded.blueprint.inventory.shapes

    def _named_adapter(self, name: Any) -> AdapterSlot:
        if not isinstance(name, str) or name not in self._adapters:
            raise ValueError(
                f"there is no adapter {name!r:.80}; add_adapter has added {list(self._adapters)}"
            )
        return self._adapters[name]

    def _prompting(self, adapter: AdapterName) -> Prompting:
        """The tokenizer, template and generation config for a call with `adapter=`."""
        if adapter is None or adapter is True:
            return self._promptings.own
        return self._promptings.of(self._adapter_slot(adapter).prompt_files or self._base_prompt_files)

    @property
    def _base_prompt_files(self) -> PromptFiles:
        """Those of the model that live adapters are added to, which includes a merged adapter."""
        if not self._loaded.blueprint.lora:
            return self._promptings.own.files
        checkpoint = self._loaded.checkpoint
        return checkpoint.prompt_files if checkpoint.has_merged_adapter else checkpoint.base_prompt_files

    def _adapter_slot(self, adapter: AdapterName) -> AdapterSlot:
        if adapter is None or adapter is True:
            return (
                AdapterSlot(OWN_ADAPTER, b"own")
                if self._loaded.blueprint.lora
                else AdapterSlot(NO_ADAPTER, b"")
            )
        if adapter is not False:
            return self._named_adapter(adapter)
        self._require_plain_base("adapter=False")
        loaded = self._loaded
        if not loaded.blueprint.lora and (loaded.checkpoint.adapter or loaded.options.trainable):
            raise ValueError(
                "adapter=False gives the base model, but this one's weights are merged or trained; "
                "leave adapter= out for the weights as they are now"
            )
        return AdapterSlot(NO_ADAPTER, b"")

    def _require_plain_base(self, call: str) -> None:
        if (lora := self._loaded.blueprint.lora) and lora.copies:
            raise ValueError(
                f"{call} needs the base model's {min(lora.copies)}, which modules_to_save trains"
            )

    def _adapted(self, prompts: Sequence[Prompt], adapter: AdapterName) -> Sequence[Prompt]:
        slot, salt, _ = self._adapter_slot(adapter)
        return [replace(own, adapter=slot, salt=own.salt + salt) for own in prompts] if salt else prompts

    def _require_open(self) -> None:
        if self._client.closed:
            raise RuntimeError("the model is closed")

    def _require_task(self, call: str, task: str) -> None:
        if self.task != task:
            raise ValueError(
                f"{call} needs a model loaded with task={task!r}, but this one has task={self.task!r}"
            )

    @property
    def _is_first_caller(self) -> bool:
        """Under torchrun every rank makes each call, and only the first should print or write."""
        return (local := self._loaded.ranks.local) is None or local.index == 0

    def _progress(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        return progress_bar(label, total, self._is_first_caller and self._loaded.progress)

    def _passes(
        self,
        prompts: Sequence[Prompt],
        reader: Reader | None,
        layers: Sequence[int] = (),
        adapter: AdapterName = None,
    ) -> list[list[Tensor]]:
        """For each prompt, the reader's result, or else its hidden states at `layers`."""
        slots: Sequence[int | None] = [None] if reader else layers
        results: list[list[Tensor]] = []
        with self._keeping(adapter):
            for portion in self._portions(self._adapted(prompts, adapter)):
                found = self._client.call(read_prompts, portion, reader, layers, interruptible=True)
                results += [[found[index, slot] for slot in slots] for index in range(len(portion))]
        return results

    def _keeping(self, adapter: AdapterName) -> AbstractContextManager:
        """No other thread removes a named adapter meanwhile."""
        return self._adapters_lock if isinstance(adapter, str) else nullcontext()

    def _portions(self, prompts: Sequence[Prompt]) -> Iterator[Sequence[Prompt]]:
        """The prompts, a call's worth at a time, with a progress bar."""
        layout = self._loaded.blueprint.layout
        budget = self._loaded.options.pass_tokens * _PASSES_IN_A_CALL * layout.pp * layout.dp
        with self._progress("Prompts", len(prompts)) as report:
            for run in runs([len(prompt.ids) for prompt in prompts], budget):
                yield prompts[run.start : run.stop]
                report(run.stop)
