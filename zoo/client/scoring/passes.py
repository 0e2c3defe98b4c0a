"""Runs whole prompts through the model with no cache, a batch at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from parallel.mesh import Layout
from zoo.client.adapters import AdapterName, Adapters
from zoo.client.client import Client
from zoo.core.prompt import Prompt
from zoo.engine.readers import Reader
from zoo.engine.scoring import split_by_budget
from zoo.rank.scoring import read_prompts
from zoo.text.prompts import namer

# For each stage and replica. They are few, to show progress and to bound the results that are in flight.
_PASSES_IN_A_CALL = 8


class Passes:
    def __init__(self, client: Client, adapters: Adapters, layout: Layout, pass_tokens: int) -> None:
        self._client = client
        self._adapters = adapters
        self._call_tokens = pass_tokens * _PASSES_IN_A_CALL * layout.pp * layout.replica_count

    def read(self, prompts: Sequence[Prompt], reader: Reader, adapter: AdapterName) -> list[Tensor]:
        """For each prompt, what `reader` makes of its final hidden states on the last stage."""
        return [result for (result,) in self._run(prompts, reader, (), adapter)]

    def hidden_states(
        self, prompts: Sequence[Prompt], layers: Sequence[int], adapter: AdapterName
    ) -> list[list[Tensor]]:
        return self._run(prompts, None, layers, adapter)

    def batches(self, prompts: Sequence[Prompt], adapter: AdapterName) -> Iterator[Sequence[Prompt]]:
        """The prompts under `adapter`, a batch for each call to the ranks, with a progress bar."""
        prompts = self._adapters.tag(prompts, adapter)
        lengths = [len(prompt.ids) for prompt in prompts]
        with self._client.progress("Prompts", len(prompts)) as report:
            for run in split_by_budget(lengths, self._call_tokens):
                yield prompts[run.start : run.stop]
                report(run.stop)

    def _run(
        self, prompts: Sequence[Prompt], reader: Reader | None, layers: Sequence[int], adapter: AdapterName
    ) -> list[list[Tensor]]:
        # The ranks key each result by its prompt's index and its layer, which is None for a reader's.
        layer_keys: Sequence[int | None] = [None] if reader else layers
        results = []
        with self._adapters.keeping(adapter):
            for batch in self.batches(prompts, adapter):
                by_key = self._client.call(read_prompts, batch, reader, layers, interruptible=True)
                for index in range(len(batch)):
                    results.append([by_key[index, layer] for layer in layer_keys])
        return results


def stack_rows(rows: list[Tensor], width: int) -> Tensor:
    """`torch.stack`, for which no rows are no error."""
    return torch.stack(rows) if rows else torch.empty(0, width, dtype=torch.float32, device="cpu")


def require_finite(rows: Tensor, names: Sequence[str] | None = None) -> None:
    faulty = (~rows.isfinite().all(1)).nonzero().flatten().tolist()
    if faulty:
        name_of = namer(names, len(rows), "prompt")
        raise ValueError(
            f"the result for {name_of(faulty[0])} is not finite: the weights are damaged, "
            "or the model overflows and needs a wider dtype"
        )
