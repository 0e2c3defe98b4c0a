"""What the model makes of given tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.checkpoint.sentence_transformers.pipeline import SentencePipeline, read_pipeline
from zoo.client.generation.options import MOST_TOP_LOGPROBS
from zoo.client.handle import AdapterName, Handle, Loaded
from zoo.client.scoring.embedder import finite, stacked
from zoo.client.scoring.texts import TextReader
from zoo.core.checks import number, one_of, whole_number
from zoo.core.prompt import Prompt
from zoo.data.prefixes import require_prediction
from zoo.engine.scoring import Continued, read_continuations, read_logprobs, read_outputs, read_scores
from zoo.text.prompts import Prompts


class TopLogprobs(NamedTuple):
    logprobs: Tensor
    top_ids: Tensor  # int64 [length - 1, top], best first
    top_logprobs: Tensor


class Scoring(Handle):
    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        root = loaded.checkpoint.root if self.task == "value" else None
        self._scoring_pipeline = read_pipeline(root, self._family.table_width, scoring=True)

    def logits(self, prompts: Prompts, *, adapter: AdapterName = None) -> list[Tensor]:
        """Float32 `[length, vocabulary]` for each prompt."""
        self._require_task("logits", "generate")
        read = self._prompting(adapter).reader.read(prompts)
        return [found[0] for found in self._passes(read, read_outputs, adapter=adapter)]

    def logprobs(
        self,
        prompts: Prompts,
        *,
        temperature: float = 1.0,
        top: int | None = None,
        adapter: AdapterName = None,
    ) -> list[Any]:
        """Float32 `[length - 1]` for each prompt: each token given those before it.

        With `top`, a `TopLogprobs` for each prompt.
        """
        self._require_task("logprobs", "generate")
        vocabulary = self._family.vocabulary
        count = 0 if top is None else whole_number("top", top, 0, min(MOST_TOP_LOGPROBS, vocabulary))
        # Greedy outputs report their log-probs at temperature 1, so 0 reproduces them too.
        reader = partial(read_logprobs, vocabulary, number("temperature", temperature) or 1.0, count)
        read = self._prompting(adapter).reader.read(prompts)
        if any(prompt.embeds is not None for prompt in read):
            raise ValueError("logprobs needs token ids, which a prompt of inputs_embeds lacks")
        for index, prompt in enumerate(read):
            require_prediction(prompt, f"prompt {index}")
        results = [
            found[0].split([1, count, count], 1) for found in self._passes(read, reader, adapter=adapter)
        ]
        if top is None:
            return [own.flatten() for own, _, _ in results]
        return [
            TopLogprobs(own.flatten().contiguous(), ids.view(torch.int32).long(), best.contiguous())
            for own, best, ids in results
        ]

    def loglikelihoods(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], *, adapter: AdapterName = None
    ) -> list[tuple[float, bool]]:
        """For each context and continuation, as ids: the latter's log-prob, and whether greedy would give it.

        The head runs only on the continuation. A pair may have one token more than `max_length`.
        """
        self._require_task("loglikelihoods", "generate")
        vocabulary = self._family.vocabulary
        reader = self._prompting(adapter).reader
        prompts = []
        for index, (context, continuation) in enumerate(pairs):
            if not len(context) or not len(continuation):
                raise ValueError(f"pair {index} needs a token of context, and one to continue with")
            targets = [whole_number("a token", token, 0, vocabulary - 1) for token in continuation]
            prompt = reader.one([*context, *targets[:-1]], f"pair {index}")
            prompts.append(Continued(prompt.ids, targets=targets))
        found = self._passes(prompts, partial(read_continuations, vocabulary), adapter=adapter)
        return [(float(own[:, 0].sum()), bool(own[:, 1].all())) for (own,) in found]

    def hidden_states(
        self, prompts: Prompts, *, layers: Sequence[int] | None = None, adapter: AdapterName = None
    ) -> list[list[Tensor]]:
        """For each prompt, `[length, width]` for each of `layers`, which are all by default.

        They are numbered as in transformers: 0 is the embedding's output, i is layer i's input, and the
        number of layers, or -1, is the last layer's output after the final norm. Before that, several
        residual streams lie side by side.
        """
        count = self._family.depth + 1
        if not isinstance(layers, Sequence | None):
            raise ValueError(f"layers must be a list of layer numbers, not {layers!r}")
        chosen = range(count) if layers is None else layers
        numbers = [whole_number("a layer", layer, -count, count - 1) % count for layer in chosen]
        return self._passes(self._whole(prompts, adapter), None, numbers, adapter)

    def values(self, prompts: Prompts, *, adapter: AdapterName = None) -> list[Tensor]:
        """Float32 `[length, labels]` for each prompt."""
        self._require_task("values", "value")
        read = self._whole(prompts, adapter)
        return [found[0] for found in self._passes(read, read_outputs, adapter=adapter)]

    def score(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None = None,
        truncate: bool | int | None = None,
        skip_padding: bool | None = None,
        adapter: AdapterName = None,
    ) -> Tensor:
        """Float32 `[prompts, labels]`: the value of each prompt's last token, or an encoder's pooled token.

        A prompt may be a pair of texts. No activation is applied. As in transformers, the last token is the
        last that is not the config's `pad_token_id`, unless `skip_padding=False`. See `embed` for the rest.
        """
        self._require_task("score", "value")
        one_of("skip_padding", skip_padding, (None, True, False))
        reader = self._prompting(adapter).reader
        texts = TextReader(reader, self._scoring_pipeline, prompt_name=prompt_name, truncate=truncate)
        scores = partial(read_scores, skip_padding is None or skip_padding)
        found = self._passes(texts.read(prompts), scores, adapter=adapter)
        return finite(stacked(found, self._loaded.blueprint.task.labels))

    def _whole(self, prompts: Prompts, adapter: AdapterName) -> list[Prompt]:
        return TextReader(self._prompting(adapter).reader, SentencePipeline()).read(prompts)
