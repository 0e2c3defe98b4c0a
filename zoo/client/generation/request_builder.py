"""Turns a call's prompts or conversations, and its options, into checked requests for the engine."""

import bisect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from zoo.client.adapters import Adapters
from zoo.client.client import Client
from zoo.client.generation.grammars import Grammars
from zoo.client.generation.options import CallOptions, read_options
from zoo.client.generation.output import OutputBuilder
from zoo.client.generation.tracker import CallProgress, TrackedRequest
from zoo.client.prompt_formats import PromptFormat
from zoo.core.prompt import Prompt
from zoo.definition.blueprint import Blueprint
from zoo.engine.limits import SchedulerLimits
from zoo.engine.request import EngineRequest
from zoo.engine.sampling.params import Grammar
from zoo.rank import generation
from zoo.text.chat.options import read_chat_options, without_chat_options
from zoo.text.messages import Messages
from zoo.text.prompts import Prompts, conversations
from zoo.text.replies.reply import Turn

Options = Mapping[str, Any]


class RequestBuilder:
    """Each method returns `n` requests for each prompt in turn.

    The engine reports the tokens of a `streamed` request after every step, and others' only now and then.
    """

    def __init__(self, client: Client, adapters: Adapters, blueprint: Blueprint, max_length: int) -> None:
        self.grammars = Grammars(client, blueprint.family.vocabulary)
        self._client = client
        self._adapters = adapters
        self._vocabulary = blueprint.family.vocabulary
        self._max_length = max_length
        if blueprint.task.name == "generate":
            self.limits: SchedulerLimits = client.call(generation.scheduler_limits)

    def for_prompts(self, prompts: Prompts, options: Options, streamed: bool = False) -> list[TrackedRequest]:
        prompt_format = self._adapters.prompt_format(options.get("adapter"))
        return self._build(prompt_format, prompt_format.reader.read(prompts), options, streamed)

    def for_chats(
        self, messages: Messages | Sequence[Messages], options: Options, streamed: bool = False
    ) -> list[TrackedRequest]:
        chats = conversations(messages)
        prompt_format = self._adapters.prompt_format(options.get("adapter"))
        reader = prompt_format.reader
        settings, sampling = read_chat_options(options, reader.tokenizer)
        prompts = [settings.prompt(reader, chat, f"conversation {index}") for index, chat in enumerate(chats)]
        requests = self._build(prompt_format, prompts, sampling, streamed)

        samples = len(requests) // len(chats)
        for index, tracked in enumerate(requests):
            builder = tracked.builder
            turn = Turn(
                prompt=builder.prompt,
                tools=settings.tools,
                begun=settings.begun(chats[index // samples]),
                is_plain=settings.is_plain,
                stop_ids=tracked.request.stop_ids,
                stop_texts=builder.stop_texts,
                min_tokens=builder.sampling.min_tokens,
            )
            builder.new_reply_parser = partial(reader.tokenizer.replies.parser, turn)
        return requests

    def for_one(self, call: str, prompt: Any, options: Options) -> TrackedRequest:
        """The one streamed request of `call`, for a prompt or a conversation."""
        is_conversation = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        if is_conversation:
            requests = self.for_chats(prompt, options, streamed=True)
        else:
            requests = self.for_prompts([prompt], without_chat_options(options), streamed=True)
        if len(requests) > 1:
            raise ValueError(f"{call} gives one output, so n cannot be {len(requests)}")
        return requests[0]

    def most_new_tokens(self, prompt: Prompt) -> int:
        """Enough to fill the context, or the cache if that is smaller."""
        pages_for = partial(self._pages_for, prompt)
        longest = bisect.bisect_right(range(self._max_length), self.limits.pages, key=pages_for)
        return max(longest - len(prompt.ids), 1)

    def _build(
        self, prompt_format: PromptFormat, prompts: Sequence[Prompt], given: Options, streamed: bool
    ) -> list[TrackedRequest]:
        reader = prompt_format.reader
        options = read_options(given, prompt_format, len(prompts), self._vocabulary)
        prompts = self._adapters.tag(prompts, given.get("adapter"))
        sampling = options.sampling
        decode = reader.tokenizer.decode if reader.has_tokenizer else None
        if options.constraint:
            table = self.grammars.prepare(reader.tokenizer, options.constraint)
            grammar = Grammar(table.key, options.constraint.grammar, options.given_stop_ids)
            sampling = sampling._replace(grammar=grammar)
            decode = table.decode

        call_id = next(self._client.ids)
        progress = CallProgress(unfinished=len(prompts) * options.samples)
        # Stop texts are looked for here, so the caller must see each token as it comes.
        reports_each_step = streamed or bool(options.stop_texts)
        requests = []
        for index, (prompt, noise_name) in enumerate(zip(prompts, options.noise_names, strict=True)):
            max_tokens = self._max_tokens(prompt, index, options)
            length = len(prompt.ids) + max_tokens
            self._require_room(prompt, length)
            image_rows = self._cached_image_rows(prompt, length)
            for sample in range(options.samples):
                request = EngineRequest(
                    id=next(self._client.ids),
                    prompt=prompt,
                    max_tokens=max_tokens,
                    sampling=sampling,
                    stop_ids=options.stop_ids,
                    noise_name=f"{noise_name}/{sample}" if noise_name else None,
                    call_id=call_id,
                    is_streamed=reports_each_step,
                    image_rows=image_rows,
                )
                builder = OutputBuilder(decode, prompt.ids, options.stop_texts, sampling)
                requests.append(TrackedRequest(request, builder, progress))
        return requests

    def _max_tokens(self, prompt: Prompt, index: int, options: CallOptions) -> int:
        length = len(prompt.ids)
        if length >= self._max_length:
            raise ValueError(
                f"prompt {index} has {length} tokens, which fill the limit of {self._max_length}"
            )
        if options.total_tokens and length >= options.total_tokens:
            raise ValueError(
                f"prompt {index} has {length} tokens, which fill the generation config's "
                f"max_length={options.total_tokens}; pass max_tokens="
            )
        room = min(self._max_length, options.total_tokens or self._max_length) - length
        return min(options.max_tokens or self.most_new_tokens(prompt), room)

    def _require_room(self, prompt: Prompt, length: int) -> None:
        needed = self._pages_for(prompt, length - 1)  # the last token is never fed back
        if needed > self.limits.pages:
            raise ValueError(
                f"a sequence of up to {length} tokens needs {needed} pages of the KV cache, which has "
                f"{self.limits.pages}; lower max_tokens, or load with more cache_bytes"
            )

    def _cached_image_rows(self, prompt: Prompt, length: int) -> int:
        """The rows of the prompt's images whose keys are cached: all of them, or none if they do not fit."""
        image_rows, _ = prompt.image_view()
        return image_rows if self._pages_for(prompt, length - 1, image_rows) <= self.limits.pages else 0

    def _pages_for(self, prompt: Prompt, tokens: int, image_rows: int = 0) -> int:
        # A span that is attended to in both directions is never cut, so a chunk may be the whole prompt.
        longest_chunk = self.limits.chunk_tokens + len(prompt.reach or ())
        return self.limits.groups.pages_for(tokens, longest_chunk, image_rows)
