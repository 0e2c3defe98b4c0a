"""`model.serve`, and what the server needs of a model beyond its public calls."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from zoo.client.adapters import Adapters
from zoo.client.generation.generator import Generating
from zoo.client.generation.options import ChatOptions
from zoo.client.scoring.embedder import EmbeddingCalls
from zoo.client.scoring.scorer import Scoring
from zoo.client.scoring.texts import TextReader
from zoo.core.checks import number, one_of, whole_number
from zoo.core.prompt import Prompt
from zoo.text.chat.options import read_chat_options
from zoo.text.tokenizer import Messages

API_KEY = "ZOO_API_KEY"


class Serving(Generating, Scoring, EmbeddingCalls, Adapters):
    def serve(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        name: str | None = None,
        api_key: str | None = None,
        no_key: bool = False,
        allow_host: str | Sequence[str] = (),
        max_queue: int = 1024,
        drain_seconds: float = 25.0,
    ) -> Any:
        """Start an OpenAI-compatible server in a thread, and return it. See docs/serving.md.

        Port 0 is any free one. `api_key` defaults to the environment's ZOO_API_KEY. Without a key, a
        `host` that others can reach needs `no_key`, and loopback answers to local names and `allow_host`.
        """
        self._client.require_usable()
        if not self._is_first_caller:
            raise ValueError("among launched ranks only rank 0 may serve, while the others are in follow()")
        name = str(self._loaded.checkpoint.name) if name is None else name
        api_key = os.environ.get(API_KEY, "").strip() if api_key is None else api_key
        for option, value in {"host": host, "name": name}.items():
            if not isinstance(value, str) or not value:
                raise ValueError(f"{option} must be a text that is not empty, not {value!r:.80}")
        if not isinstance(api_key, str):
            raise ValueError(f"api_key must be a text, not {type(api_key).__name__}")
        names = [allow_host] if isinstance(allow_host, str) else allow_host
        if not isinstance(names, Sequence) or not all(isinstance(each, str) for each in names):
            raise ValueError(f"allow_host must be a list of names, not {allow_host!r:.80}")
        one_of("no_key", no_key, (False, True))
        port = whole_number("port", port, 0, 65535)
        max_queue = whole_number("max_queue", max_queue)
        drain_seconds = number("drain_seconds", drain_seconds)
        # The server is built on this folder, and its libraries are imported only for those who serve.
        access = import_module("zoo.server.access").Access.of(
            host, [api_key] if api_key else [], no_key, names
        )
        for adapter in [None, *self.adapters]:
            ServedModel(self, adapter).require_answers()
        if self.task == "generate":
            self._captures.ensure()
        start = import_module("zoo.server.server").Server
        return start(ServedModel(self), host, port, name, access, max_queue, drain_seconds)


class ServedModel:
    """The model under one of its live adapters, or under none."""

    def __init__(self, model: Serving, adapter: str | None = None) -> None:
        self.model = model
        self.adapter = adapter
        self.prompting = model._prompting(adapter)
        self._reader = self.prompting.reader
        self._client = model._client

    @property
    def temperature(self) -> float:
        """Where the checkpoint gives none, it is 1, as clients expect."""
        stored = self.prompting.generation.get("temperature")
        return 1.0 if stored is None else stored

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None."""
        return self._reader.tokenizer.backend if self._reader.has_tokenizer else None

    @property
    def failure(self) -> str | None:
        """Why the model can never answer again, if it cannot."""
        return "the model is closed" if self._client.closed else self._client.ranks.ended

    def ping(self) -> None:
        """A rank that dies is noticed only within a call, so make one if no request does."""
        if self._client.ranks.size > 1 and not self._client.tracker.submitted:
            with suppress(RuntimeError):  # `failure` has it
                self._client.call(_answer)

    def require_answers(self) -> None:
        """Refuse now what would refuse every request, since the server would still call itself healthy."""
        model = self.model
        try:
            if model.task == "generate":
                options: Any = {
                    "max_tokens": 1,
                    "n": 1,
                    "temperature": self.temperature,
                    "adapter": self.adapter,
                }
                model._requests(self.prompting, [Prompt([0])], options)  # they are checked, but never run
            elif model.task != "embed":
                self._require_reranker()
                self.require_tokenizer()
        except ValueError as error:
            whose = "" if self.adapter is None else f" for the adapter {self.adapter!r}"
            raise ValueError(f"the server would refuse every request{whose}: {error}") from None

    def _require_reranker(self) -> None:
        if self.model.task != "value" or self.model._loaded.blueprint.task.labels != 1:
            raise ValueError(
                "reranking needs an embedding model, or a cross-encoder with one label; "
                "`zoo serve --engine vllm` has a route for classifiers"
            )

    def require_generator(self, route: str) -> None:
        self.model._require_task(route, "generate")

    def require_tokenizer(self) -> None:
        _ = self._reader.tokenizer

    @property
    def template(self) -> str:
        return self._reader.tokenizer.template_text

    def default_max_tokens(self, messages: Messages, options: Any) -> int:
        """The checkpoint's, or else enough to fill the context, or the cache if that is smaller."""
        if stored := self.prompting.generation.get("max_new_tokens"):
            return stored
        if self.model._most_new_tokens(Prompt([])) == self.model.max_length:
            return self.model.max_length
        return self.model._most_new_tokens(self._chat_prompt(messages, options))

    def prompt_ids(self, prompts: Sequence[Any]) -> list[list[int]]:
        return [prompt.ids for prompt in self._reader.read(prompts)]

    def text_ids(self, text: str, special_tokens: bool) -> list[int]:
        text, backend = self._reader.text(text, "the prompt"), self._reader.tokenizer.backend
        return backend(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]

    def chat_ids(self, messages: Messages, options: ChatOptions) -> list[int]:
        """As many as they are, since a caller may count them to learn whether they fit."""
        return self._chat_prompt(messages, options).ids

    def _chat_prompt(self, messages: Messages, options: ChatOptions) -> Prompt:
        reader = copy.copy(self._reader)
        reader.max_length *= 16
        settings, _ = read_chat_options(options, reader.tokenizer)
        return settings.prompt(reader, messages, "the conversation")

    def embed(
        self,
        inputs: Sequence[Any],
        prompt_name: str | None,
        truncate: int | None,
        dimensions: int | None = None,
    ) -> tuple[Tensor, int]:
        """The vectors, and the number of tokens that went into them."""
        options: dict[str, Any] = {"prompt_name": prompt_name, "truncate": truncate}
        read = TextReader(self._reader, self.model._embedding_pipeline, **options).read(inputs)
        vectors = self.model.embed(inputs, dimensions=dimensions, adapter=self.adapter, **options)
        return vectors, sum(len(each.ids) for each in read)

    def relevance(
        self, query: str, documents: Sequence[str], truncate: int | None
    ) -> tuple[list[float], int]:
        """A cross-encoder's probability or an embedder's cosine for each document, and the tokens read."""
        model = self.model
        if model.task == "embed":
            prefixes = model._embedding_pipeline.prefixes
            names = [name if prefixes.get(name) else None for name in ("query", "document", "passage")]
            asked, query_tokens = self.embed([query], names[0], truncate)
            vectors, tokens = self.embed(documents, names[1] or names[2], truncate)
            return torch.cosine_similarity(asked, vectors).tolist(), query_tokens + tokens
        self._require_reranker()
        pairs = [(query, document) for document in documents]
        read = TextReader(self._reader, model._scoring_pipeline, truncate=truncate).read(pairs)
        scores = model.score(pairs, truncate=truncate, adapter=self.adapter)[:, 0]
        return scores.sigmoid().tolist(), sum(len(each.ids) for each in read)


def _answer(runtime: object) -> None:
    """Every rank that lives does."""
