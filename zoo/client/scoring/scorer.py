"""What the model makes of given tokens: logits, log-probs, hidden states, values and scores."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.sentence_transformers.pipeline import SentencePipeline, read_pipeline
from zoo.client.adapters import AdapterName, Adapters
from zoo.client.generation.options import MOST_TOP_LOGPROBS
from zoo.client.scoring.passes import Passes, require_finite, stack_rows
from zoo.client.scoring.texts import TextReader
from zoo.client.tasks import require_task
from zoo.core.checks import number, one_of, whole_number
from zoo.core.prompt import Prompt
from zoo.data.prefixes import require_prediction
from zoo.definition.blueprint import Blueprint
from zoo.engine.readers import PromptWithTargets, read_continuations, read_logprobs, read_outputs, read_scores
from zoo.text.prompts import PromptReader, Prompts


class TopLogprobs(NamedTuple):
    logprobs: Tensor
    top_ids: Tensor  # int64 [length - 1, top], best first
    top_logprobs: Tensor


class Scorer:
    """Each method is described at the method of `Model` that has its name."""

    def __init__(
        self, passes: Passes, adapters: Adapters, checkpoint: Checkpoint, blueprint: Blueprint
    ) -> None:
        self._passes = passes
        self._adapters = adapters
        self._blueprint = blueprint
        self._vocabulary = blueprint.family.vocabulary
        # A cross-encoder's folder says how its texts are prefixed and truncated.
        files = checkpoint.root if blueprint.task.name == "value" else None
        self.pipeline = read_pipeline(files, blueprint.family.table_width, scoring=True)

    def logits(self, prompts: Prompts, adapter: AdapterName) -> list[Tensor]:
        require_task(self._blueprint, "generate", for_call="logits")
        return self._passes.read(self._reader(adapter).read(prompts), read_outputs, adapter)

    def logprobs(
        self, prompts: Prompts, temperature: float, top: int | None, adapter: AdapterName
    ) -> list[Any]:
        require_task(self._blueprint, "generate", for_call="logprobs")
        most_top = min(MOST_TOP_LOGPROBS, self._vocabulary)
        top_count = 0 if top is None else whole_number("top", top, 0, most_top)
        # Greedy outputs report their log-probs at temperature 1, so 0 reproduces them too.
        temperature = number("temperature", temperature) or 1.0
        checked = self._reader(adapter).read(prompts)
        if any(prompt.embeds is not None for prompt in checked):
            raise ValueError("logprobs needs token ids, which a prompt of inputs_embeds lacks")
        for index, prompt in enumerate(checked):
            require_prediction(prompt, f"prompt {index}")

        reader = partial(read_logprobs, self._vocabulary, temperature, top_count)
        tables = self._passes.read(checked, reader, adapter)
        if top is None:
            return [table.flatten() for table in tables]
        return [_split_top_logprobs(table, top_count) for table in tables]

    def loglikelihoods(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], adapter: AdapterName
    ) -> list[tuple[float, bool]]:
        require_task(self._blueprint, "generate", for_call="loglikelihoods")
        reader = self._reader(adapter)
        prompts = []
        for index, (context, continuation) in enumerate(pairs):
            if not len(context) or not len(continuation):
                raise ValueError(f"pair {index} needs a token of context, and one to continue with")
            targets = [whole_number("a token", token, 0, self._vocabulary - 1) for token in continuation]
            prompt = reader.one([*context, *targets[:-1]], f"pair {index}")
            prompts.append(PromptWithTargets(prompt.ids, targets=targets))

        results = []
        for table in self._passes.read(prompts, partial(read_continuations, self._vocabulary), adapter):
            logprobs, are_greedy = table.unbind(1)
            results.append((float(logprobs.sum()), bool(are_greedy.all())))
        return results

    def hidden_states(
        self, prompts: Prompts, layers: Sequence[int] | None, adapter: AdapterName
    ) -> list[list[Tensor]]:
        if not isinstance(layers, Sequence | None):
            raise ValueError(f"layers must be a list of layer numbers, not {layers!r}")
        count = self._blueprint.family.depth + 1
        if layers is None:
            layers = range(count)
        indices = [whole_number("a layer", layer, -count, count - 1) % count for layer in layers]
        return self._passes.hidden_states(self._read_unabridged(prompts, adapter), indices, adapter)

    def values(self, prompts: Prompts, adapter: AdapterName) -> list[Tensor]:
        require_task(self._blueprint, "value", for_call="values")
        return self._passes.read(self._read_unabridged(prompts, adapter), read_outputs, adapter)

    def score(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None,
        truncate: bool | int | None,
        skip_padding: bool,
        adapter: AdapterName,
    ) -> Tensor:
        require_task(self._blueprint, "value", for_call="score")
        one_of("skip_padding", skip_padding, (True, False))
        texts = TextReader(self._reader(adapter), self.pipeline, prompt_name=prompt_name, truncate=truncate)
        rows = self._passes.read(texts.read(prompts), partial(read_scores, skip_padding), adapter)
        scores = stack_rows(rows, self._blueprint.task.labels)
        require_finite(scores)
        return scores

    def _reader(self, adapter: AdapterName) -> PromptReader:
        return self._adapters.prompt_format(adapter).reader

    def _read_unabridged(self, prompts: Prompts, adapter: AdapterName) -> list[Prompt]:
        """Prompts or pairs of texts, with no prefix and no truncation."""
        return TextReader(self._reader(adapter), SentencePipeline()).read(prompts)


def _split_top_logprobs(table: Tensor, top_count: int) -> TopLogprobs:
    """The ranks send one float32 table, whose last columns hold the bits of int32 token ids."""
    logprobs, top_logprobs, top_ids = table.split([1, top_count, top_count], 1)
    return TopLogprobs(
        logprobs=logprobs.flatten().contiguous(),
        top_ids=top_ids.view(torch.int32).long(),
        top_logprobs=top_logprobs.contiguous(),
    )
