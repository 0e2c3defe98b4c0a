"""What every kind of call on a model needs: its ranks, its checkpoint and its prompts."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from loaders.kv_scales import Scales
from parallel.launch import Ranks
from zoo import runtime
from zoo.api.prompts import Prompts, PromptReader
from zoo.blueprint import Blueprint
from zoo.checkpoint import Checkpoint
from zoo.engine.passes import Reader, Results, run_passes, runs
from zoo.engine.prompt import Prompt
from zoo.progress import progress_bar
from zoo.runtime import Runtime
from zoo.settings import Settings

_PASSES_IN_A_CALL = 8  # for each stage and replica: few enough to show progress and bound what is in flight


@dataclass
class Loaded:
    """What `zoo.load` has made."""

    ranks: Ranks
    owns_ranks: bool
    key: int
    checkpoint: Checkpoint
    blueprint: Blueprint
    settings: Settings
    names: dict[str, str]  # for each key that was read, the name to save it under
    kv_scales: Scales  # those that were given, not those that fell back to 1
    generation: dict[str, Any]
    pooling: str | None
    progress: bool | None


class Handle:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._family = loaded.blueprint.family
        folder = loaded.checkpoint.folder
        self._reader = PromptReader(self._family, folder and self._family.tokenizer(folder), self.max_length)
        self._closed = False

    @property
    def task(self) -> str:
        return self._loaded.blueprint.task.name

    @property
    def max_length(self) -> int:
        return self._loaded.settings.max_length

    @property
    def pids(self) -> list[int]:
        """The process of each rank."""
        return list(self._loaded.ranks.pids)

    @property
    def module(self) -> nn.Module:
        """This rank's part of the model, where the caller is itself a rank."""
        self._require_open()
        if (rank := self._loaded.ranks.local) is None:
            raise RuntimeError("the model's ranks are worker processes; `module` needs one rank, or torchrun")
        return rank.state[self._loaded.key].module

    def close(self) -> None:
        """Give back the model's memory and end its workers."""
        if self._closed:
            return
        self._closed, loaded = True, self._loaded
        if loaded.owns_ranks:
            if loaded.ranks.local:
                loaded.ranks.local.state.clear()
            loaded.ranks.close()
        else:
            loaded.ranks.call(runtime.stop, loaded.key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        blueprint, name = self._loaded.blueprint, self._loaded.checkpoint.name
        return f"<zoo model {name!r}: {self.task}, {blueprint.dtype}, {blueprint.layout}>"

    def _call(
        self, function: Callable[..., Any], *args: Any, on_note: Callable[[Any], None] | None = None
    ) -> Any:
        """Run `function(runtime, *args)` on every rank, for rank 0's result."""
        self._require_open()
        return self._loaded.ranks.call(runtime.invoke, self._loaded.key, function, *args, on_note=on_note)

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("the model is closed")

    def _require_task(self, call: str, task: str) -> None:
        if self.task != task:
            raise ValueError(
                f"{call} needs a model loaded with task={task!r}, but this one has task={self.task!r}"
            )

    def _progress(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        local = self._loaded.ranks.local
        return progress_bar(label, total, False if local and local.index else self._loaded.progress)

    def _read(self, prompts: Prompts, reader: Reader) -> list[Tensor]:
        """What `reader` makes of each prompt."""
        return [found[0] for found in self._passes(self._reader.read(prompts), reader)]

    def _passes(
        self, prompts: Sequence[Prompt], reader: Reader | None, layers: Sequence[int] = ()
    ) -> list[list[Tensor]]:
        """For each prompt, the reader's result, or else its hidden states at `layers`."""
        layout, lengths = self._loaded.blueprint.layout, [len(prompt.ids) for prompt in prompts]
        budget = self._loaded.settings.pass_tokens * _PASSES_IN_A_CALL * layout.pp * layout.dp
        slots: Sequence[int | None] = [None] if reader else layers
        results: list[list[Tensor]] = []
        with self._progress("Prompts", len(prompts)) as report:
            for run in runs(lengths, budget):
                found = self._call(_run_passes, prompts[run.start : run.stop], reader, layers)
                results += [[found[index, slot] for slot in slots] for index in range(len(run))]
                report(run.stop)
        return results


def _run_passes(
    runtime: Runtime, prompts: Sequence[Prompt], reader: Reader | None, layers: Sequence[int]
) -> Results:
    return run_passes(runtime.serving(), prompts, runtime.settings.pass_tokens, reader, layers)
