"""/v1/completions."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zoo.client.generation.output import Delta, Output
from zoo.client.generation.request import Request
from zoo.server import limits
from zoo.server.bodies import CompletionBody, Json, prompts_in
from zoo.server.errors import refused
from zoo.server.generation import (
    Answer,
    Choice,
    ObjectNames,
    alternatives,
    constraint_option,
    sampling_options,
    submit_samples,
)
from zoo.server.http_call import HttpCall
from zoo.server.token_texts import TokenTexts, finite

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@dataclass
class Echo:
    """What comes before a prompt's new text."""

    text: str = ""
    logprobs: dict[str, list[Any]] = field(default_factory=lambda: {name: [] for name in _COLUMNS})


async def completions(http: HttpCall) -> None:
    body = await http.read(CompletionBody)
    served = http.served
    served.require_generator("/v1/completions")
    if body.best_of not in (None, body.n):
        raise refused("best_of", "is followed only where it equals n")
    if not body.max_tokens and not body.echo:
        raise refused("max_tokens", "can be 0 only with echo")
    texts = await http.prepare(lambda: http.texts)
    body.return_token_ids |= served.tokenizer is None
    given = await http.prepare(prompts_in, body.prompt, "prompt")
    options = await http.prepare(sampling_options, body, served.temperature, len(given))
    constraint = constraint_option(body)
    options |= constraint | {"top_logprobs": body.logprobs}
    if not constraint or "max_tokens" in body.model_fields_set:  # a constrained output runs to its end
        options["max_tokens"] = body.max_tokens
    http.take_places(len(given) * body.n)

    def start() -> tuple[list[list[int]], list[Sequence[Request | None]]]:
        prompts = served.prompt_ids(given)
        if body.echo and body.logprobs is not None:
            limits.require_at_most(sum(map(len, prompts)), limits.SCORED_TOKENS, "tokens to score", "prompt")
        if not body.max_tokens:
            return prompts, [[None] * body.n] * len(prompts)
        return prompts, [submit_samples(http, body, prompt, options) for prompt in prompts]

    prompts, requests = await http.prepare(start)
    echoes = [Echo()] * len(prompts)
    if body.echo:
        run = http.prepare if body.logprobs is None else http.score
        echoes = await run(_echoes, http, given, prompts, body.logprobs)
    logprob_texts = None if body.logprobs is None else texts
    choices = []
    for prompt, echo, samples in zip(prompts, echoes, requests, strict=True):
        choices += [TextChoice(request, prompt, echo, logprob_texts) for request in samples]
    names = ObjectNames(id_prefix="cmpl", whole="text_completion", chunk="text_completion")
    await Answer(http, body, choices, names).send()


def _echoes(http: HttpCall, given: list[Any], prompts: list[list[int]], top: int | None) -> list[Echo]:
    served = http.served
    texts = http.texts
    echoes = [Echo(prompt if isinstance(prompt, str) else texts.decode(prompt)) for prompt in given]
    if top is None:
        return echoes
    scored = served.top_logprobs(prompts, top)
    for echo, ids, scores in zip(echoes, prompts, scored, strict=True):
        # Nothing predicts a prompt's first token, so it has no log-prob and no alternatives.
        logprobs = [None, *scores.logprobs.tolist()]
        best: list[dict[int, float]] = [{}]
        for top_ids, top_logprobs in zip(scores.top_ids.tolist(), scores.top_logprobs.tolist(), strict=True):
            best.append(dict(zip(top_ids, top_logprobs, strict=True)))
        echo.logprobs = Columns(texts, 0, echo.text).of(ids, logprobs, best)
    return echoes


class Columns:
    """Log-probs in the form of this route, for tokens whose text begins at `offset`.

    An `echoed` text may spell special tokens out, and lack the space that a tokenizer put before it.
    """

    def __init__(self, texts: TokenTexts, offset: int, echoed: str = "") -> None:
        self._texts = texts
        self._offset = offset
        self._echoed = echoed
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(
        self, ids: Sequence[int], logprobs: Sequence[float | None], best: Sequence[Mapping[int, float]]
    ) -> dict[str, list[Any]]:
        texts = self._texts
        tops = [
            None if logprob is None else texts.by_name({**top, token: logprob})
            for token, logprob, top in zip(ids, logprobs, best, strict=True)
        ]
        names = [texts.spelling(token)[0] for token in ids]
        values = [None if logprob is None else finite(logprob) for logprob in logprobs]
        offsets = [self._advance_past(token) for token in ids]
        return dict(zip(_COLUMNS, (names, values, tops, offsets), strict=True))

    def _advance_past(self, token: int) -> int:
        """Returns the offset at which the token's text begins."""
        start = self._offset
        _, data = self._texts.spelling(token)
        text = self._decoder.decode(data)
        if not self._echoed.startswith(text, start):
            if token in self._texts.special:
                text = ""
            elif self._echoed and not start:
                text = text.removeprefix(" ")
        self._offset += len(text)
        return start


class TextChoice(Choice):
    """One completion. It reports log-probs only if it is given `texts` to spell the tokens with."""

    def __init__(
        self, request: Request | None, prompt: list[int], echo: Echo, texts: TokenTexts | None
    ) -> None:
        super().__init__(request, prompt)
        self._echo = echo
        self._columns = Columns(texts, len(echo.text)) if texts else None

    def whole(self, output: Output) -> Json:
        logprobs = self._logprobs(output)
        if logprobs:
            logprobs = {name: self._echo.logprobs[name] + logprobs[name] for name in _COLUMNS}
        return self.closing(output) | {"text": self._echo.text + output.text, "logprobs": logprobs}

    def opening(self) -> Json | None:
        echo = self._echo
        if echo.text or echo.logprobs["tokens"]:
            return {"text": echo.text, "logprobs": self._columns and echo.logprobs}
        return None

    def advance(self, delta: Delta) -> Json:
        return {"text": delta.text, "logprobs": self._logprobs(delta)}

    def closing(self, output: Output) -> Json:
        return {"text": "", "finish_reason": output.finish_reason}

    def _logprobs(self, new: Delta | Output) -> dict[str, list[Any]] | None:
        return self._columns.of(new.token_ids, new.logprobs, alternatives(new)) if self._columns else None
