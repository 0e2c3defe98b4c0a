"""A generated sequence, and how it is put together as its tokens arrive."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from zoo.engine.sampling.params import SamplingParams
from zoo.text.detokenizer import Decode, Detokenizer
from zoo.text.replies.parsers import without_start_of
from zoo.text.replies.reply import ReplyParser


@dataclass
class Output:
    """`token_ids` end with the stop token or stop text's last token, if any. `text` leaves that out."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str  # "stop", "length" or "abort"
    # These take no part in `==`, which compares what was generated.
    prompt_token_ids: list[int] = field(default_factory=list, compare=False, repr=False)
    # For each new token, how many times the weights had changed when it was drawn.
    weight_versions: list[int] = field(default_factory=list, compare=False, repr=False)
    # For a conversation, the reply as a chat message, with its tool calls and reasoning parsed out.
    message: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    # If asked for: for each new token, the likeliest ids with their log-probs, best first.
    top_logprobs: list[dict[int, float]] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Delta:
    """What a request has produced since its last delta. Text may lag behind its tokens."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None = None


class OutputBuilder:
    """One thread adds tokens, and any may read. Text is made when it is read, unless stop texts need it."""

    def __init__(
        self,
        decode: Decode | None,
        prompt: list[int],
        stop_texts: Sequence[str] = (),
        sampling: SamplingParams = SamplingParams(),  # noqa: B008
    ) -> None:
        self.decode, self.prompt, self.stop_texts, self.sampling = decode, prompt, stop_texts, sampling
        self.top_logprobs: list[dict[int, float]] = []
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.weight_versions: list[int] = []
        self.finish_reason = ""
        self.reply_parser: Callable[[], ReplyParser] | None = None  # for a conversation
        self._decoded = 0
        self._ends_in_stop_token = False
        self._final_text: str | None = None
        self._lock = threading.Lock()

    def add(
        self,
        ids: list[int],
        logprobs: list[float],
        weight_version: int,
        finish: str = "",
        top: Sequence[dict[int, float]] = (),
    ) -> int:
        """Returns how many of the tokens were kept: none after the end, and none past a stop text."""
        with self._lock:
            if self.finish_reason:
                return 0
            before = len(self.token_ids)
            self.token_ids += ids
            self.logprobs += logprobs
            self.top_logprobs += top
            self._ends_in_stop_token = finish == "stop"
            if self.stop_texts and self._catch_up(bool(finish)) and finish != "abort":
                finish = "stop"
            self.weight_versions += [weight_version] * (len(self.token_ids) - before)
            self.finish_reason = finish
            return len(self.token_ids) - before

    def since(self, tokens: int, characters: int) -> tuple[Delta, bool]:
        """What follows that much, of the text that no stop text can take back, and whether it is the last."""
        with self._lock:
            self._catch_up(bool(self.finish_reason))
            if (text := self._final_text) is None:
                text = without_start_of(self._detokenizer.text, self.stop_texts)
            delta = Delta(
                text[characters:], self.token_ids[tokens:], self.logprobs[tokens:], self._top(tokens)
            )
            return delta, bool(self.finish_reason)

    @cached_property
    def output(self) -> Output:
        """Only for one that has ended."""
        with self._lock:
            if not self._decoded and self._final_text is None:  # nobody has read any, so all at once
                self._detokenizer.finish(self.token_ids[: self._spoken])
                self._final_text = self._detokenizer.text
            self._catch_up(True)
        text, prompt = self._final_text or "", list(self.prompt)
        output = Output(
            text, list(self.token_ids), list(self.logprobs), self.finish_reason, prompt, self.weight_versions
        )
        output.top_logprobs = self._top(0)
        if self.reply_parser:
            output.message = self.reply_parser().whole(output)
        return output

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self.decode or (lambda ids: ""), self.prompt)

    @property
    def _spoken(self) -> int:
        return len(self.token_ids) - 1 if self._ends_in_stop_token else len(self.token_ids)

    def _top(self, start: int) -> list[dict[int, float]] | None:
        return self.top_logprobs[start : len(self.token_ids)] if self.sampling.top_logprobs else None

    def _catch_up(self, ended: bool) -> bool:
        """Decode the new tokens. True if a stop text ended among them, after which none is kept."""
        if self._final_text is not None:
            return False
        detokenizer = self._detokenizer
        for token in self.token_ids[self._decoded : self._spoken]:
            searched = len(detokenizer.text)
            detokenizer.add(token)
            self._decoded += 1
            if self._stops(searched):
                del self.token_ids[self._decoded :], self.logprobs[self._decoded :]
                return True
        if ended:
            searched = len(detokenizer.text)
            detokenizer.finish()
            self._final_text = detokenizer.text
            return self._stops(searched)
        return False

    def _stops(self, searched: int) -> bool:
        """End at a stop text, if one ends after the first `searched` characters."""
        text = self._detokenizer.text
        stops = self.stop_texts if self._decoded > self.sampling.min_tokens else ()
        found = [at for stop in stops if (at := text.find(stop, max(searched + 1 - len(stop), 0))) >= 0]
        if found:
            self._final_text = text[: min(found)]
        return bool(found)
