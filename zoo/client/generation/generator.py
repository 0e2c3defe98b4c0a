"""Runs requests on the engine: to their end, as a stream, or in the background."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from zoo.client.adapters import Adapters
from zoo.client.client import Client
from zoo.client.generation.captures import Captures
from zoo.client.generation.output import Output
from zoo.client.generation.request import Request, deltas
from zoo.client.generation.request_builder import Options, RequestBuilder
from zoo.client.generation.tracker import TrackedRequest
from zoo.client.tasks import require_task
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.rank import generation
from zoo.text.messages import Messages
from zoo.text.prompts import Prompts


class Generator:
    def __init__(
        self, client: Client, adapters: Adapters, blueprint: Blueprint, options: RankOptions
    ) -> None:
        self.requests = RequestBuilder(client, adapters, blueprint, options.max_length)
        self.captures = Captures(client, options.any_on_gpu)
        self._client = client
        self._adapters = adapters
        self._blueprint = blueprint

    def generate(self, prompts: Prompts, options: Options) -> list[Output]:
        require_task(self._blueprint, "generate", for_call="generate")
        return self._complete(self.requests.for_prompts(prompts, options))

    def chat(self, messages: Messages | Sequence[Messages], options: Options) -> list[Output]:
        require_task(self._blueprint, "generate", for_call="chat")
        return self._complete(self.requests.for_chats(messages, options))

    def stream(self, prompt: Any, options: Options) -> Iterator[str]:
        require_task(self._blueprint, "generate", for_call="stream")
        tracked = self.requests.for_one("stream", prompt, options)
        _ = self._adapters.prompt_format(options.get("adapter")).reader.tokenizer  # refuses if there is none
        return self._stream_text(tracked)

    def submit(self, prompt: Any, options: Options) -> Request:
        if not self._client.is_first_caller:
            raise ValueError("among launched ranks only rank 0 may submit, while the others are in follow()")
        require_task(self._blueprint, "generate", for_call="submit")
        tracked = self.requests.for_one("submit", prompt, options)
        self._start([tracked], background=True)
        return Request(self._client, tracked)

    def follow(self) -> None:
        client = self._client
        client.wait(lambda: not client.tracker.submitted)
        with client.turn():
            # While the others followed, only rank 0 kept these up to date. All take them over from it.
            grammars = self.requests.grammars
            state = (next(client.ids), dict(client.tracker.counts), grammars.sent_tables, self._adapters.live)
            if leaders_state := client.ranks.follow(state):
                last_id, counts, grammars.sent_tables, self._adapters.live = leaders_state
                client.ids = itertools.count(last_id + 1)
                client.tracker.counts = Counter(counts)
                self.captures.expire()  # on every rank, so that their next calls are the same
                return
        client.close()  # as rank 0 has

    def stats(self) -> dict[str, int]:
        self._client.abort_abandoned()
        return self._client.tracker.stats()

    def release_cache(self) -> None:
        self._client.call(generation.release_cache)
        self.captures.expire()

    def _start(self, requests: list[TrackedRequest], background: bool = False) -> None:
        self.captures.ensure()
        with self._adapters.keeping_tag_of(requests[0].request.prompt):
            self._client.add(requests, background)

    def _complete(self, requests: list[TrackedRequest]) -> list[Output]:
        if not requests:
            self._client.require_open()
            return []
        call = requests[0].call
        total_tokens = sum(tracked.most_tokens for tracked in requests)
        try:
            self._start(requests)
            with self._client.progress("Generating", total_tokens) as report:
                self._client.wait(
                    until=lambda: call.error or not call.unfinished, on_report=lambda: report(call.tokens)
                )
        finally:
            self._client.abort(tracked.request.id for tracked in requests)
        if call.error:
            raise call.error
        return [tracked.builder.output for tracked in requests]

    def _stream_text(self, tracked: TrackedRequest) -> Iterator[str]:
        tokens_read = 0

        def has_news() -> bool:
            return tracked.done or len(tracked.builder.token_ids) > tokens_read

        try:
            self._start([tracked])
            for delta in deltas(tracked):
                if delta is None:
                    self._client.wait(has_news)
                    continue
                tokens_read += len(delta.token_ids)
                if delta.text:
                    yield delta.text
        finally:
            # The garbage collector may run this anywhere, even under a lock, so the request is only marked.
            if not tracked.done:
                self._client.abandoned.append(tracked.request.id)
