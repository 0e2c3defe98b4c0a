"""All that the routes ask of a model. It is made of the same parts as the `Model` that starts the server."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor

from zoo.checkpoint.sentence_transformers.pipeline import SentencePipeline
from zoo.client.adapters import Adapters
from zoo.client.client import Client
from zoo.client.generation.generator import Generator
from zoo.client.generation.request import Request
from zoo.client.scoring.embedder import Embedder
from zoo.client.scoring.scorer import Scorer, TopLogprobs
from zoo.client.scoring.texts import TextReader
from zoo.client.tasks import require_task
from zoo.core.defaults import with_usual_defaults
from zoo.core.prompt import Prompt
from zoo.definition.blueprint import Blueprint
from zoo.rank.idle import do_nothing
from zoo.text.chat.options import read_chat_options
from zoo.text.messages import Messages
from zoo.text.prompts import PromptReader

# A client may count a conversation's tokens to learn whether it fits, so this many contexts can be counted.
_COUNTED_CONTEXTS = 16


class ServedModel:
    """The model under one of its live adapters, or under none."""

    def __init__(
        self,
        client: Client,
        blueprint: Blueprint,
        adapters: Adapters,
        generator: Generator,
        scorer: Scorer,
        embedder: Embedder,
    ) -> None:
        self.adapter: str | None = None
        self.prompt_format = adapters.prompt_format(None)
        self.task = blueprint.task.name
        self.max_length = self._reader.max_length
        self._client = client
        self._blueprint = blueprint
        self._adapters = adapters
        self._generator = generator
        self._scorer = scorer
        self._embedder = embedder

    def with_adapter(self, adapter: str | None) -> Self:
        served = copy.copy(self)
        served.adapter = adapter
        served.prompt_format = self._adapters.prompt_format(adapter)
        return served

    # Starting, and health

    def require_may_serve(self) -> None:
        self._client.require_usable()
        if not self._client.is_first_caller:
            raise ValueError("among launched ranks only rank 0 may serve, while the others are in follow()")

    def get_ready(self) -> None:
        """Do on the program's own thread what the server's threads cannot, or would do too late."""
        for adapter in [None, *self.adapter_names]:
            self.with_adapter(adapter)._require_answers()
        if self.task == "generate":
            self._generator.captures.ensure()

    @property
    def adapter_names(self) -> list[str]:
        return list(self._adapters.live)

    @property
    def failure(self) -> str | None:
        """Why the model can never answer again, if it cannot."""
        return "the model is closed" if self._client.is_closed else self._client.ranks.ended

    def ping(self) -> None:
        """A rank that dies is noticed only within a call, so make one if no request does."""
        if self._client.ranks.size > 1 and not self._client.tracker.submitted:
            with suppress(RuntimeError):  # `failure` then tells the cause
                self._client.call(do_nothing)

    def stats(self) -> dict[str, int]:
        return self._generator.stats()

    # Text and tokens

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None."""
        return self._reader.tokenizer.backend if self._reader.has_tokenizer else None

    @property
    def template(self) -> str:
        return self._reader.tokenizer.template_text

    def require_tokenizer(self) -> None:
        _ = self._reader.tokenizer

    def prompt_ids(self, prompts: Sequence[Any]) -> list[list[int]]:
        return [prompt.ids for prompt in self._reader.read(prompts)]

    def text_ids(self, text: str, special_tokens: bool) -> list[int]:
        text = self._reader.text(text, "the prompt")
        encoded = self._reader.tokenizer.backend(text, add_special_tokens=special_tokens, verbose=False)
        return encoded["input_ids"]

    def chat_ids(self, messages: Messages, options: Mapping[str, Any]) -> list[int]:
        return self._chat_prompt(messages, options).ids

    # Generation

    def require_generator(self, route: str) -> None:
        require_task(self._blueprint, "generate", for_call=route)

    @property
    def temperature(self) -> float:
        """The checkpoint's. Where it gives none, clients expect 1."""
        temperature = self.prompt_format.generation.get("temperature")
        return 1.0 if temperature is None else temperature

    def default_max_tokens(self, messages: Messages, options: Mapping[str, Any]) -> int:
        """The checkpoint's, or else enough to fill the context, or the cache if that is smaller."""
        if max_new_tokens := self.prompt_format.generation.get("max_new_tokens"):
            return max_new_tokens
        most_new_tokens = self._generator.requests.most_new_tokens
        if most_new_tokens(Prompt([])) == self.max_length:
            return self.max_length  # the cache holds a whole context, so the prompt need not be read twice
        return most_new_tokens(self._chat_prompt(messages, options))

    @with_usual_defaults
    def submit(self, prompt: Any, options: Mapping[str, Any]) -> Request:
        return self._generator.submit(prompt, {**options, "adapter": self.adapter, "n": 1})

    # Scoring and embedding

    @with_usual_defaults
    def top_logprobs(self, prompts: list[list[int]], top: int) -> list[TopLogprobs]:
        return self._scorer.logprobs(prompts, temperature=1.0, top=top, adapter=self.adapter)

    @with_usual_defaults
    def embed(
        self,
        inputs: Sequence[Any],
        prompt_name: str | None,
        truncate: int | None,
        dimensions: int | None = None,
    ) -> tuple[Tensor, int]:
        """The vectors, and the number of tokens that went into them."""
        token_count = self._count_tokens(inputs, self._embedder.pipeline, prompt_name, truncate)
        vectors = self._embedder.embed(
            inputs,
            prompt_name=prompt_name,
            prefix=None,
            dimensions=dimensions,
            truncate=truncate,
            names=None,
            allow_empty=False,
            adapter=self.adapter,
        )
        return vectors, token_count

    @with_usual_defaults
    def relevance(
        self, query: str, documents: Sequence[str], truncate: int | None
    ) -> tuple[list[float], int]:
        """A cross-encoder's probability or an embedder's cosine for each document, and the tokens read."""
        if self.task == "embed":
            query_vector, query_tokens = self.embed([query], self._saved_prompt("query"), truncate)
            vectors, document_tokens = self.embed(
                documents, self._saved_prompt("document", "passage"), truncate
            )
            return torch.cosine_similarity(query_vector, vectors).tolist(), query_tokens + document_tokens
        self._require_cross_encoder()
        pairs = [(query, document) for document in documents]
        token_count = self._count_tokens(pairs, self._scorer.pipeline, None, truncate)
        scores = self._scorer.score(
            pairs, prompt_name=None, truncate=truncate, skip_padding=True, adapter=self.adapter
        )
        return scores[:, 0].sigmoid().tolist(), token_count

    @property
    def _reader(self) -> PromptReader:
        return self.prompt_format.reader

    def _require_answers(self) -> None:
        """Refuse now what would refuse every request, since the server would still call itself healthy."""
        try:
            if self.task == "generate":
                options = {"max_tokens": 1, "n": 1, "temperature": self.temperature, "adapter": self.adapter}
                self._generator.requests.for_prompts([[0]], options)  # the request is checked, but never run
            elif self.task != "embed":
                self._require_cross_encoder()
                self.require_tokenizer()
        except ValueError as error:
            whose = "" if self.adapter is None else f" for the adapter {self.adapter!r}"
            raise ValueError(f"the server would refuse every request{whose}: {error}") from None

    def _require_cross_encoder(self) -> None:
        if self.task != "value" or self._blueprint.task.labels != 1:
            raise ValueError(
                "reranking needs an embedding model, or a cross-encoder with one label; "
                "`zoo serve --engine vllm` has a route for classifiers"
            )

    def _chat_prompt(self, messages: Messages, options: Mapping[str, Any]) -> Prompt:
        reader = copy.copy(self._reader)
        reader.max_length *= _COUNTED_CONTEXTS
        settings, _ = read_chat_options(options, reader.tokenizer)
        return settings.prompt(reader, messages, "the conversation")

    def _saved_prompt(self, *names: str) -> str | None:
        """The first of `names` under which the model's folder has a prefix."""
        prefixes = self._embedder.pipeline.prefixes
        return next((name for name in names if prefixes.get(name)), None)

    def _count_tokens(
        self, inputs: Sequence[Any], pipeline: SentencePipeline, prompt_name: str | None, truncate: int | None
    ) -> int:
        texts = TextReader(self._reader, pipeline, prompt_name=prompt_name, truncate=truncate)
        return sum(len(prompt.ids) for prompt in texts.read(inputs))
