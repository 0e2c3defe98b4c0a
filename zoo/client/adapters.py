"""Live adapters, and what a call's `adapter=` stands for: a slot on the ranks, and a prompt format."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from loaders.files.folder import FileSnapshot
from loaders.formats.peft.lora import Lora, require_pairs_alone
from loaders.tensors.sources import InMemory
from zoo.checkpoint.address import open_adapter
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.lora.checks import checked_lora
from zoo.checkpoint.lora.trained_base import require_same_config, require_same_modules
from zoo.checkpoint.prompt_files import PromptFiles
from zoo.client.changes import apply_change
from zoo.client.client import Client
from zoo.client.prompt_formats import PromptFormat, PromptFormats
from zoo.core.adapters import NO_ADAPTER, TRAINED_ADAPTER
from zoo.core.load_options import Name
from zoo.core.prompt import Prompt
from zoo.definition.blueprint import Blueprint
from zoo.rank import adapters as on_ranks

# A live adapter's name. False is the base model, and None or True the model with the adapter of its `lora=`.
AdapterName = str | bool | None

_MOST_ADAPTERS = 256


class Adapter(NamedTuple):
    slot: int
    salt: bytes  # keeps its prefixes apart in the cache, since a later adapter may get the same slot
    prompt_files: PromptFiles | None = None  # of a live adapter


_BASE = Adapter(NO_ADAPTER, b"")
_TRAINED = Adapter(TRAINED_ADAPTER, b"own")


class Adapters:
    def __init__(
        self,
        client: Client,
        checkpoint: Checkpoint,
        blueprint: Blueprint,
        formats: PromptFormats,
        is_trainable: bool,
    ) -> None:
        self.live: dict[str, Adapter] = {}
        self._client = client
        self._checkpoint = checkpoint
        self._blueprint = blueprint
        self._formats = formats
        self._is_trainable = is_trainable
        self._lock = threading.RLock()

    def add(self, name: str, folder: Name) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"an adapter's name must be a text that is not empty, not {name!r:.80}")
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"folder must be a path or a Hub id, not {folder!r:.80}")
        self._require_plain_base("add_adapter")
        lora, prompt_files = self._read(os.fspath(folder))
        with self._lock:
            if name in self.live:
                raise ValueError(f"there is an adapter {name!r} already; remove_adapter frees its name")
            slot = self._free_slot()
            added = Adapter(slot, f"adapter {next(self._client.ids)}".encode(), prompt_files)
            apply_change(
                self._client, on_ranks.add, slot, lora, record=lambda _: self.live.update({name: added})
            )

    def remove(self, name: str) -> None:
        with self._lock:
            slot = self._named(name).slot
            unfinished = list(self._client.tracker.unfinished.values())
            if any(tracked.request.prompt.adapter == slot for tracked in unfinished):
                raise ValueError(
                    f"unfinished requests use the adapter {name!r}; wait for them, or abort them"
                )
            apply_change(self._client, on_ranks.remove, slot, record=lambda _: self.live.pop(name, None))

    def resolve(self, adapter: AdapterName) -> Adapter:
        has_lora = self._blueprint.lora is not None
        if adapter is None or adapter is True:
            return _TRAINED if has_lora else _BASE
        if adapter is not False:
            return self._named(adapter)
        self._require_plain_base("adapter=False")
        if not has_lora and (self._checkpoint.adapter or self._is_trainable):
            raise ValueError(
                "adapter=False gives the base model, but this one's weights are merged or trained; "
                "leave adapter= out for the weights as they are now"
            )
        return _BASE

    def prompt_format(self, adapter: AdapterName) -> PromptFormat:
        """The tokenizer, template and generation config for a call with `adapter=`."""
        if adapter is None or adapter is True:
            return self._formats.default
        return self._formats.of(self.resolve(adapter).prompt_files or self._base_prompt_files)

    def tag(self, prompts: Sequence[Prompt], adapter: AdapterName) -> Sequence[Prompt]:
        """The prompts, each marked with the adapter that the ranks are to run it under."""
        slot, salt, _ = self.resolve(adapter)
        if slot == NO_ADAPTER:
            return prompts
        return [replace(prompt, adapter=slot, salt=prompt.salt + salt) for prompt in prompts]

    def keeping(self, adapter: AdapterName) -> AbstractContextManager:
        """No other thread removes a live adapter within the block."""
        return self._lock if isinstance(adapter, str) else nullcontext()

    @contextmanager
    def keeping_tag_of(self, prompt: Prompt) -> Iterator[None]:
        """Like `keeping`, for a prompt that was tagged earlier, and whose adapter may be gone by now."""
        if prompt.adapter in (NO_ADAPTER, TRAINED_ADAPTER):
            yield
            return
        with self._lock:
            if not any(prompt.salt.endswith(adapter.salt) for adapter in self.live.values()):
                raise ValueError("the request's adapter was removed before the request began")
            yield

    def _read(self, folder: str) -> tuple[Lora, PromptFiles]:
        """An adapter's weights and prompt files, checked against this model."""
        snapshot = FileSnapshot()
        adapter = open_adapter(folder, snapshot)
        require_pairs_alone(adapter)
        require_same_config(adapter, self._checkpoint.fields)
        if self._blueprint.task.name != "generate":
            require_same_modules(adapter, self._checkpoint.root)
        lora = checked_lora(adapter, self._blueprint)
        prompt_files = self._base_prompt_files.with_adapter(adapter.folder, self._blueprint.family)
        ranks = self._client.ranks
        if ranks.size > 1 and ranks.local and ranks.local.index == 0:
            lora = _with_tensors_in_memory(lora)
        snapshot.check()
        return lora, prompt_files

    def _free_slot(self) -> int:
        taken = {TRAINED_ADAPTER, *(adapter.slot for adapter in self.live.values())}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        if slot > _MOST_ADAPTERS:
            raise ValueError(f"the model has {_MOST_ADAPTERS} adapters, which is the limit")
        return slot

    def _named(self, name: Any) -> Adapter:
        if not isinstance(name, str) or name not in self.live:
            raise ValueError(f"there is no adapter {name!r:.80}; add_adapter has added {list(self.live)}")
        return self.live[name]

    @property
    def _base_prompt_files(self) -> PromptFiles:
        """Those of the model that live adapters are added to, which includes a merged adapter."""
        if not self._blueprint.lora:
            return self._formats.default.files
        if self._checkpoint.has_merged_adapter:
            return self._checkpoint.prompt_files
        return self._checkpoint.base_prompt_files

    def _require_plain_base(self, call: str) -> None:
        lora = self._blueprint.lora
        if lora and lora.copies:
            raise ValueError(
                f"{call} needs the base model's {min(lora.copies)}, which modules_to_save trains"
            )


def _with_tensors_in_memory(lora: Lora) -> Lora:
    """For rank 0 to send, since ranks that follow it may be on hosts that lack the adapter's files."""
    tensors = {name: lora.source.read(name).clone() for name in lora.source.tensors}
    return replace(lora, source=InMemory(tensors))
