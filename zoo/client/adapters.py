"""Live adapters, which calls choose by name."""

import os

from loaders.files.folder import FileSnapshot
from loaders.formats.peft.lora import require_pairs_alone
from zoo.checkpoint.address import open_adapter
from zoo.checkpoint.checkpoint import Name
from zoo.checkpoint.lora.checks import checked_lora
from zoo.checkpoint.lora.trained_base import require_same_config, require_same_modules
from zoo.client.changes import Changing
from zoo.client.handle import AdapterSlot
from zoo.core.adapters import OWN_ADAPTER
from zoo.rank import adapters

_MOST_ADAPTERS = 256


class Adapters(Changing):
    @property
    def adapters(self) -> list[str]:
        """The names of those that have been added."""
        return list(self._adapters)

    def add_adapter(self, name: str, folder: Name) -> None:
        """Load a PEFT folder or Hub id, for the calls that pass `adapter=name`. See docs/lora.md."""
        if not isinstance(name, str) or not name:
            raise ValueError(f"an adapter's name must be a text that is not empty, not {name!r:.80}")
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"folder must be a path or a Hub id, not {folder!r:.80}")
        self._require_plain_base("add_adapter")
        snapshot = FileSnapshot()
        adapter = open_adapter(os.fspath(folder), snapshot)
        require_pairs_alone(adapter)
        require_same_config(adapter, self._loaded.checkpoint.fields)
        if self.task != "generate":
            require_same_modules(adapter, self._loaded.checkpoint.root)
        lora = checked_lora(adapter, self._loaded.blueprint)
        prompt_files = self._base_prompt_files.with_adapter(adapter.folder, self._family)
        snapshot.check()
        with self._adapters_lock:
            if name in self._adapters:
                raise ValueError(f"there is an adapter {name!r} already; remove_adapter frees its name")
            taken = {OWN_ADAPTER, *(own.slot for own in self._adapters.values())}
            if (slot := min(set(range(len(taken) + 1)) - taken)) > _MOST_ADAPTERS:
                raise ValueError(f"the model has {_MOST_ADAPTERS} adapters, which is the limit")
            added = AdapterSlot(slot, f"adapter {next(self._client.numbers)}".encode(), prompt_files)
            self._change(adapters.add, slot, lora, record=lambda _: self._adapters.update({name: added}))

    def remove_adapter(self, name: str) -> None:
        """Give back an adapter's memory. No unfinished request may be using it."""
        with self._adapters_lock:
            slot = self._named_adapter(name).slot
            if any(
                own.request.prompt.adapter == slot for own in list(self._client.tracker.unfinished.values())
            ):
                raise ValueError(
                    f"unfinished requests use the adapter {name!r}; wait for them, or abort them"
                )
            self._change(adapters.remove, slot, record=lambda _: self._adapters.pop(name, None))
