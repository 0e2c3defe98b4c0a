"""What the two routes that generate have in common: their options, and the way from requests to an answer."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from zoo.client.generation.output import Delta, Output
from zoo.client.generation.request import Request
from zoo.server import limits
from zoo.server.bodies import GenerationBody, Json
from zoo.server.errors import refused
from zoo.server.http_call import HttpCall, to_json

_PASSED_ON = (
    "top_p",
    "top_k",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "ignore_eos",
)


def sampling_options(body: GenerationBody, default_temperature: float, prompts: int = 1) -> Json:
    """The options of `submit` that the body gives, except the seed and the length."""
    limits.require_at_most(body.n, limits.SAMPLES, "samples of a prompt", "n")
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    limits.require_at_most(sum(map(len, stops)), limits.STOP_CHARACTERS, "characters to stop at", "stop")
    # Each output is submitted alone, and so has these lists checked and sent to the ranks once more.
    for field in "logit_bias", "stop_token_ids":
        listed = len(getattr(body, field)) * prompts * body.n
        limits.require_at_most(listed, limits.LISTED_TOKENS, f"tokens in all its outputs' {field}", field)
    if not all(token.isascii() and token.isdigit() for token in body.logit_bias):
        raise refused("logit_bias", "must have token ids as its keys")
    options = {name: getattr(body, name) for name in _PASSED_ON} | {
        "temperature": default_temperature if body.temperature is None else body.temperature,
        "stop": [*stops, *body.stop_token_ids] or None,
        "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()} or None,
    }
    return {name: value for name, value in options.items() if value is not None}


def constraint_option(body: GenerationBody) -> Json:
    """The option that holds the output to a form, if the body asks for one."""
    structured = body.structured_outputs
    form = body.response_format
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise refused("response_format.json_schema", 'goes with the type "json_schema", and only with it')
    asked: list[tuple[str, Any]] = [
        ("json_schema", structured.json_),
        ("regex", structured.regex),
        ("choices", structured.choice),
        ("grammar", structured.grammar),
    ]
    if form.json_schema:
        asked.append(("json_schema", form.json_schema.schema_))
    elif form.type == "json_object":
        asked.append(("json_schema", {"type": "object"}))
    given = [(name, value) for name, value in asked if value is not None]
    if len(given) > 1:
        raise refused("structured_outputs", "and response_format can give only one constraint between them")
    return dict(given)


def submit_samples(http: HttpCall, body: GenerationBody, prompt: Any, options: Json) -> list[Request]:
    seeds = [None if body.seed is None else body.seed + sample for sample in range(body.n)]
    return [http.submit(prompt, options | {"seed": seed}) for seed in seeds]


class Choice(ABC):
    """One output, in its route's form. Without a request it has no new tokens."""

    def __init__(self, request: Request | None, prompt: Sequence[int] = ()) -> None:
        self.request = request
        self._prompt = list(prompt)

    async def output(self) -> Output:
        return await self.request if self.request else Output("", [], [], "length", self._prompt)

    @abstractmethod
    def whole(self, output: Output) -> Json: ...

    @abstractmethod
    def opening(self) -> Json | None:
        """What a stream begins with."""

    @abstractmethod
    def advance(self, delta: Delta) -> Json | None: ...

    @abstractmethod
    def closing(self, output: Output) -> Json: ...


class ObjectNames(NamedTuple):
    """What OpenAI calls a route's answers."""

    id_prefix: str
    whole: str
    chunk: str


class Answer:
    """Sends a request's choices: as one object once all have ended, or as a stream of chunks."""

    def __init__(
        self, http: HttpCall, body: GenerationBody, choices: Sequence[Choice], names: ObjectNames
    ) -> None:
        self._http = http
        self._body = body
        self._choices = choices
        self._head = {
            "id": f"{names.id_prefix}-{secrets.token_hex(12)}",
            "object": names.chunk if body.stream else names.whole,
            "created": int(time.time()),
            "model": http.model_name,
        }
        # Every chunk begins with these fields, so they are encoded once, without the closing brace.
        self._chunk_head = to_json(self._head)[:-1]

    async def send(self) -> None:
        http = self._http
        if not self._body.stream:
            outputs = [await choice.output() for choice in self._choices]
            await http.answer(await http.prepare(self._whole, outputs))
            return
        await http.start_stream()
        try:
            async with asyncio.TaskGroup() as group:
                streams = [
                    group.create_task(self._stream(index, choice))
                    for index, choice in enumerate(self._choices)
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        usage = self._usage([stream.result() for stream in streams])
        if self._body.stream_options.include_usage:
            await http.event(to_json(self._head | {"choices": [], "usage": usage}))
        await http.end_stream()

    def _whole(self, outputs: list[Output]) -> str:
        choices = [
            {"index": index, "logprobs": None} | choice.whole(output) | self._ids(output, output)
            for index, (choice, output) in enumerate(zip(self._choices, outputs, strict=True))
        ]
        return to_json(self._head | {"choices": choices, "usage": self._usage(outputs)})

    async def _stream(self, index: int, choice: Choice) -> Output:
        http = self._http
        is_first = True
        if opening := choice.opening():
            await http.event(self._chunk(index, opening))
        if choice.request:
            async for delta in choice.request:
                if is_first:
                    http.service.metrics.first_token.observe(time.monotonic() - http.arrival)
                    is_first = False
                if fields := choice.advance(delta):
                    await http.event(self._chunk(index, fields | self._ids(delta)))
        output = await choice.output()
        await http.event(self._chunk(index, choice.closing(output) | self._ids(None, output)))
        return output

    def _chunk(self, index: int, fields: Json) -> str:
        choice = to_json({"index": index, "logprobs": None, "finish_reason": None} | fields)
        return f'{self._chunk_head},"choices":[{choice}]}}'

    def _ids(self, new: Delta | Output | None, output: Output | None = None) -> Json:
        if not self._body.return_token_ids:
            return {}
        prompt = {"prompt_token_ids": output.prompt_token_ids} if output else {}
        return {"token_ids": new.token_ids if new else []} | prompt

    def _usage(self, outputs: list[Output]) -> Json:
        prompt = sum(len(output.prompt_token_ids) for output in outputs[:: self._body.n])
        new = sum(len(output.token_ids) for output in outputs)
        self._http.service.metrics.prompt_tokens.inc(prompt)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def alternatives(new: Delta | Output) -> Sequence[dict[int, float]]:
    """For each token the likeliest ones, which are none if they were not asked for."""
    return new.top_logprobs or [{}] * len(new.token_ids)
