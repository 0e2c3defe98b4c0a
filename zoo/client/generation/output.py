"""A generated sequence, and how it is put together as its tokens arrive."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from zoo.engine.sampling.params import SamplingParams
from zoo.text.detokenizer import Decode, Detokenizer
from zoo.text.replies.reply import ReplyParser
from zoo.text.stop_texts import find_stop_text, without_start_of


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
    """Collects one request's tokens. One thread adds them, and any may read.

    Text is made only when it is read, unless stop texts must be looked for after each token.
    """

    def __init__(
        self,
        decode: Decode | None,
        prompt: list[int],
        stop_texts: Sequence[str] = (),
        sampling: SamplingParams = SamplingParams(),  # noqa: B008
    ) -> None:
        self.prompt = prompt
        self.stop_texts = stop_texts
        self.sampling = sampling
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.weight_versions: list[int] = []
        self.finish_reason = ""
        self.new_reply_parser: Callable[[], ReplyParser] | None = None  # for a conversation
        self._decode = decode
        self._decoded_count = 0  # of the tokens that the detokenizer has been given
        self._ends_in_stop_token = False
        self._final_text: str | None = None
        self._lock = threading.Lock()

    def add(
        self,
        token_ids: list[int],
        logprobs: list[float],
        weight_version: int,
        finish_reason: str = "",
        top_logprobs: Sequence[dict[int, float]] = (),
    ) -> int:
        """Returns how many of the tokens were kept: none after the end, and none past a stop text."""
        with self._lock:
            if self.finish_reason:
                return 0
            count_before = len(self.token_ids)
            self.token_ids += token_ids
            self.logprobs += logprobs
            self.top_logprobs += top_logprobs
            self._ends_in_stop_token = finish_reason == "stop"
            if self.stop_texts:
                has_stop_text = self._decode_new_tokens(is_last=bool(finish_reason))
                if has_stop_text and finish_reason != "abort":
                    finish_reason = "stop"
            kept = len(self.token_ids) - count_before
            self.weight_versions += [weight_version] * kept
            self.finish_reason = finish_reason
            return kept

    def since(self, tokens: int, characters: int) -> tuple[Delta, bool]:
        """What has come after the first `tokens` and `characters`, and whether that is all.

        Text that may yet turn out to be the start of a stop text is held back.
        """
        with self._lock:
            has_ended = bool(self.finish_reason)
            self._decode_new_tokens(is_last=has_ended)
            text = self._final_text
            if text is None:
                text = without_start_of(self._detokenizer.text, self.stop_texts)
            delta = Delta(
                text=text[characters:],
                token_ids=self.token_ids[tokens:],
                logprobs=self.logprobs[tokens:],
                top_logprobs=self._top_logprobs_from(tokens),
            )
            return delta, has_ended

    @cached_property
    def output(self) -> Output:
        """The result of a request that has ended."""
        with self._lock:
            if not self._decoded_count and self._final_text is None:
                # Nobody has read any text yet, so it can be decoded in one piece, which is faster.
                self._detokenizer.finish(self.token_ids[: self._text_token_count])
                self._final_text = self._detokenizer.text
            self._decode_new_tokens(is_last=True)
        output = Output(
            text=self._final_text or "",
            token_ids=list(self.token_ids),
            logprobs=list(self.logprobs),
            finish_reason=self.finish_reason,
            prompt_token_ids=list(self.prompt),
            weight_versions=self.weight_versions,
            top_logprobs=self._top_logprobs_from(0),
        )
        if self.new_reply_parser:
            output.message = self.new_reply_parser().whole(output)
        return output

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._decode or _no_text, self.prompt)

    @property
    def _text_token_count(self) -> int:
        """A stop token is no part of the text."""
        return len(self.token_ids) - 1 if self._ends_in_stop_token else len(self.token_ids)

    def _top_logprobs_from(self, start: int) -> list[dict[int, float]] | None:
        return self.top_logprobs[start : len(self.token_ids)] if self.sampling.top_logprobs else None

    def _decode_new_tokens(self, is_last: bool) -> bool:
        """Returns True if a stop text ends among them. The tokens after that one are then dropped."""
        if self._final_text is not None:
            return False
        detokenizer = self._detokenizer
        for token in self.token_ids[self._decoded_count : self._text_token_count]:
            searched = len(detokenizer.text)
            detokenizer.add(token)
            self._decoded_count += 1
            if self._end_at_stop_text(searched):
                del self.token_ids[self._decoded_count :]
                del self.logprobs[self._decoded_count :]
                return True
        if not is_last:
            return False
        searched = len(detokenizer.text)
        detokenizer.finish()
        self._final_text = detokenizer.text
        return self._end_at_stop_text(searched)

    def _end_at_stop_text(self, searched: int) -> bool:
        """Cut the text before a stop text that ends after its first `searched` characters, if one does."""
        if self._decoded_count <= self.sampling.min_tokens:
            return False
        text = self._detokenizer.text
        start = find_stop_text(text, self.stop_texts, searched)
        if start is None:
            return False
        self._final_text = text[:start]
        return True


def _no_text(token_ids: Sequence[int]) -> str:
    """Decodes for a model without a tokenizer."""
    return ""
