"""Generation, as the caller sees it."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from zoo.client.generation.captures import Captures
from zoo.client.generation.grammars import Grammars
from zoo.client.generation.options import CallOptions, ChatOptions, SamplingOptions, eos_ids, read_options
from zoo.client.generation.output import Output, OutputBuilder
from zoo.client.generation.request import Request, deltas
from zoo.client.generation.tracker import CallProgress, TrackedRequest
from zoo.client.handle import Handle, Loaded, Prompting
from zoo.core.adapters import OWN_ADAPTER
from zoo.core.prompt import Prompt
from zoo.engine.request import EngineRequest
from zoo.engine.sampling.params import Grammar
from zoo.rank import generation
from zoo.text.chat.options import read_chat_options, without_chat_options
from zoo.text.prompts import Prompts, conversations
from zoo.text.replies.reply import Turn
from zoo.text.tokenizer import Messages


class Generating(Handle):
    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        self._captures = Captures(self._client, loaded.options.on_gpu)
        self._grammars = Grammars(self._client, self._family.vocabulary)
        if self.task == "generate":
            self._limits = self._call(generation.scheduler_limits)

    def generate(self, prompts: Prompts, **options: Unpack[SamplingOptions]) -> list[Output]:
        """`n` outputs for each prompt in turn. Options default to the checkpoint's generation config."""
        self._require_task("generate", "generate")
        prompting = self._prompting(options.get("adapter"))
        return self._complete(self._requests(prompting, prompting.reader.read(prompts), options))

    def chat(self, messages: Messages | Sequence[Messages], **options: Unpack[ChatOptions]) -> list[Output]:
        """The assistant's next turn, for one conversation or for each of a list of them."""
        self._require_task("chat", "generate")
        return self._complete(self._chat_requests(messages, options))

    def stream(self, prompt: Any, **options: Unpack[ChatOptions]) -> Iterator[str]:
        """Pieces of text as they come, for one prompt or one conversation."""
        tracked = self._one_request("stream", prompt, options)
        _ = self._prompting(options.get("adapter")).reader.tokenizer  # refuses a model that has none
        return self._pieces(tracked)

    def submit(self, prompt: Any, **options: Unpack[ChatOptions]) -> Request:
        """Start on one prompt or one conversation, and return at once. See docs/requests.md."""
        if not self._is_first_caller:
            raise ValueError("among launched ranks only rank 0 may submit, while the others are in follow()")
        tracked = self._one_request("submit", prompt, options)
        self._add([tracked], background=True)
        return Request(self._client, tracked)

    def follow(self) -> None:
        """Among launched ranks, make the calls that rank 0 makes, until it closes the model or follows too.

        On rank 0, and where the caller is not a launched rank, it waits for the submitted requests.
        """
        client, tracker = self._client, self._client.tracker
        client.wait(lambda: not tracker.submitted)
        with client.turn():
            own = (next(client.numbers), dict(tracker.counts), self._grammars.sent, self._adapters)
            if shared := self._loaded.ranks.follow(own):
                number, counts, self._grammars.sent, self._adapters = shared
                client.numbers, tracker.counts = itertools.count(number + 1), Counter(counts)
                self._captures.expire()  # on every rank, so that their next calls are the same
                return
        self.close()

    def stats(self) -> dict[str, int]:
        """Counts since loading, and the requests that are `running` and `waiting` now."""
        self._client.drop_abandoned()
        return self._client.tracker.stats()

    def release_cache(self) -> None:
        """Give back the KV cache's memory until it is next needed."""
        self._call(generation.release_cache)
        self._captures.expire()

    def _special_tokens(self, prompting: Prompting) -> Mapping[str, int]:
        added = prompting.reader.tokenizer.backend.added_tokens_decoder
        return {token.content: number for number, token in added.items() if token.special}

    def _eos_ids(self, prompting: Prompting) -> list[int]:
        more = prompting.reader.tokenizer.stop_ids if prompting.reader.has_tokenizer else []
        return eos_ids(prompting.generation, more)

    def _one_request(self, call: str, prompt: Any, options: ChatOptions) -> TrackedRequest:
        self._require_task(call, "generate")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            tracked, *others = self._chat_requests(prompt, options, live=True)
        else:
            sampling = without_chat_options(options)
            prompting = self._prompting(options.get("adapter"))
            tracked, *others = self._requests(prompting, prompting.reader.read([prompt]), sampling, live=True)
        if others:
            raise ValueError(f"{call} gives one output, so n cannot be {len(others) + 1}")
        return tracked

    def _chat_requests(
        self, messages: Messages | Sequence[Messages], given: ChatOptions, live: bool = False
    ) -> list[TrackedRequest]:
        chats = conversations(messages)
        prompting = self._prompting(given.get("adapter"))
        tokenizer = prompting.reader.tokenizer
        settings, sampling = read_chat_options(given, tokenizer)
        prompts = [
            settings.prompt(prompting.reader, chat, f"conversation {index}")
            for index, chat in enumerate(chats)
        ]
        requests = self._requests(prompting, prompts, sampling, live)
        for index, tracked in enumerate(requests):
            builder, begun = tracked.builder, settings.begun(chats[index * len(chats) // len(requests)])
            stops = (tracked.request.stop_ids, builder.stop_texts, builder.sampling.min_tokens)
            turn = Turn(builder.prompt, settings.tools, begun, settings.is_plain, *stops)
            builder.reply_parser = partial(tokenizer.replies.parser, turn)
        return requests

    def _requests(
        self, prompting: Prompting, prompts: Sequence[Prompt], given: Mapping[str, Any], live: bool = False
    ) -> list[TrackedRequest]:
        decode = prompting.reader.tokenizer.decode if prompting.reader.has_tokenizer else None
        options = read_options(
            given,
            prompting.generation,
            len(prompts),
            self._family.vocabulary,
            partial(self._eos_ids, prompting),
            partial(self._special_tokens, prompting),
        )
        prompts = self._adapted(prompts, given.get("adapter"))
        sampling = options.sampling
        if options.constraint:
            table = self._grammars.prepare(prompting.reader.tokenizer, options.constraint)
            grammar = Grammar(table.key, options.constraint.grammar, options.given_stop_ids)
            sampling = sampling._replace(grammar=grammar)
            decode = table.decode
        call, progress = next(self._client.numbers), CallProgress(len(prompts) * options.samples)
        requests = []
        for index, (prompt, stream) in enumerate(zip(prompts, options.streams, strict=True)):
            max_tokens = self._max_tokens(prompt, index, options)
            image_rows = self._cached_image_rows(prompt, len(prompt.ids) + max_tokens)
            for sample in range(options.samples):
                request = EngineRequest(
                    next(self._client.numbers),
                    prompt,
                    max_tokens,
                    sampling,
                    options.stop_ids,
                    stream and f"{stream}/{sample}",
                    call,
                    live or bool(options.stop_texts),
                    image_rows,
                )
                builder = OutputBuilder(decode, prompt.ids, options.stop_texts, sampling)
                requests.append(TrackedRequest(request, builder, progress))
        return requests

    def _max_tokens(self, prompt: Prompt, index: int, options: CallOptions) -> int:
        length = len(prompt.ids)
        if length >= self.max_length:
            raise ValueError(f"prompt {index} has {length} tokens, which fill the limit of {self.max_length}")
        if options.total_tokens and length >= options.total_tokens:
            raise ValueError(
                f"prompt {index} has {length} tokens, which fill the generation config's "
                f"max_length={options.total_tokens}; pass max_tokens="
            )
        room = min(self.max_length, options.total_tokens or self.max_length) - length
        return min(options.max_tokens or self._most_new_tokens(prompt), room)

    def _most_new_tokens(self, prompt: Prompt) -> int:
        """Enough to fill the context, or the cache if that is smaller."""
        limits = self._limits
        chunk = limits.chunk_tokens + len(prompt.reach or ())
        held = bisect.bisect_right(
            range(self.max_length), limits.pages, key=lambda rows: limits.groups.pages_for(rows, chunk)
        )
        return max(held - len(prompt.ids), 1)

    def _cached_image_rows(self, prompt: Prompt, length: int) -> int:
        """The rows of its images' keys, if the cache has room. Refuses tokens that it has no room for."""
        limits, (rows, _) = self._limits, prompt.image_view()
        # A span that is attended to in both directions is never cut, so a chunk may be the whole prompt.
        chunk = limits.chunk_tokens + len(prompt.reach or ())
        if (needed := limits.groups.pages_for(length - 1, chunk)) > limits.pages:
            raise ValueError(
                f"a sequence of up to {length} tokens needs {needed} pages of the KV cache, which has "
                f"{limits.pages}; lower max_tokens, or load with more cache_bytes"
            )
        return rows if limits.groups.pages_for(length - 1, chunk, rows) <= limits.pages else 0

    def _add(self, requests: list[TrackedRequest], background: bool = False) -> None:
        self._captures.ensure()
        prompt = requests[0].request.prompt
        if prompt.adapter <= OWN_ADAPTER:
            self._client.add(requests, background)
            return
        with self._adapters_lock:
            if not any(prompt.salt.endswith(own.salt) for own in self._adapters.values()):
                raise ValueError("the request's adapter was removed before the request began")
            self._client.add(requests, background)

    def _complete(self, requests: list[TrackedRequest]) -> list[Output]:
        if not requests:
            self._require_open()
            return []
        call = requests[0].call
        total = sum(len(own.request.prompt.ids) + own.request.max_tokens for own in requests)
        try:
            self._add(requests)
            with self._progress("Generating", total) as report:
                self._client.wait(lambda: call.error or not call.unfinished, lambda: report(call.tokens))
        finally:
            self._client.abort(own.request.id for own in requests)
        if call.error:
            raise call.error
        return [own.builder.output for own in requests]

    def _pieces(self, tracked: TrackedRequest) -> Iterator[str]:
        tokens = 0
        try:
            self._add([tracked])
            for delta in deltas(tracked):
                if delta is None:
                    self._client.wait(lambda: tracked.done or len(tracked.builder.token_ids) > tokens)  # noqa: B023
                    continue
                tokens += len(delta.token_ids)
                if delta.text:
                    yield delta.text
        finally:
            # The garbage collector may run this anywhere, so the request is only marked here.
            if not tracked.done:
                self._client.abandoned.append(tracked.request.id)
