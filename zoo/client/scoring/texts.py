"""Prompts for embedding and scoring: texts with a prefix, pairs of texts, and truncation."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from zoo.blocks.encoder import TypedPrompt
from zoo.checkpoint.sentence_transformers.pipeline import SentencePipeline
from zoo.core.checks import one_of, whole_number
from zoo.core.prompt import Prompt
from zoo.text.prompts import CHARACTERS_IN_A_TOKEN, PromptReader, Prompts, listed, namer
from zoo.text.tokenization.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 1024  # the tokenizer's own record of a text is far larger than its ids

NameOf = Callable[[int], str]  # what errors call the prompt at an index


class TextReader:
    """Reads the prompts of one call as `pipeline` says, where the call's options do not say otherwise."""

    def __init__(
        self,
        reader: PromptReader,
        pipeline: SentencePipeline,
        *,
        prompt_name: str | None = None,
        prefix: str | None = None,
        truncate: bool | int | None = None,
    ) -> None:
        self._reader = reader
        self._pipeline = pipeline
        self._prefix = reader.text(_choose_prefix(pipeline, prompt_name, prefix), "the prefix")
        self._truncates = pipeline.truncates if truncate is None else bool(truncate)
        if isinstance(truncate, bool | None):
            self._limit = min(pipeline.max_tokens or reader.max_length, reader.max_length)
        else:
            self._limit = whole_number("truncate", truncate, 1, reader.max_length)

    def read(self, prompts: Prompts) -> list[Prompt]:
        items = self.listed(prompts)
        return list(self.read_by_index(items, namer(None, len(items), "prompt")).values())

    def listed(self, prompts: Prompts) -> list[Any]:
        """For an encoder, a tuple of two texts is one pair and not two prompts."""
        is_lone_pair = isinstance(prompts, tuple) and _is_pair(prompts) and not self._reader.family.causal
        return [prompts] if is_lone_pair else listed(prompts)

    def read_by_index(
        self, items: Sequence[Any], name_of: NameOf, skip_blanks: bool = False
    ) -> dict[int, Prompt]:
        """A blank text that has no tokens to pool is an error, unless `skip_blanks` leaves it out."""
        # A long prompt must get past the reader's own limit, to be truncated here.
        unlimited_reader = copy.copy(self._reader)
        unlimited_reader.max_length = 2**62
        prompts = {}
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            batch = dict(enumerate(items[start : start + _TEXTS_AT_ONCE], start))
            for index, encoded in self._encode(batch, name_of).items():
                is_blank = isinstance(items[index], str) and not items[index].strip()
                if skip_blanks and is_blank and len(encoded) <= self.unpooled_count:
                    continue
                name = name_of(index)
                prompts[index] = self._fit(unlimited_reader.one(encoded, name), name)
        return prompts

    @cached_property
    def unpooled_count(self) -> int:
        """The number of leading tokens that pooling leaves out."""
        if self._pipeline.pools_prefix or self._pipeline.chat_format or not self._prefix:
            return 0
        (ids,) = self._tokenizer.encode([self._prefix])
        ends_in_special_token = bool(ids) and ids[-1] in self._tokenizer.backend.all_special_ids
        return len(ids) - 1 if ends_in_special_token else len(ids)

    def _encode(self, items: dict[int, Any], name_of: NameOf) -> dict[int, Any]:
        """`items`, with the texts and pairs among them tokenised."""
        texts = {}
        pairs = {}
        for index, item in items.items():
            if isinstance(item, str):
                texts[index] = self._check_text(item, name_of(index))
            elif _is_pair(item):
                pairs[index] = [self._check_text(text, name_of(index)) for text in item]
            elif self._prefix:
                raise ValueError(
                    f"{name_of(index)} is not a text, so it cannot follow the prefix {self._prefix!r}"
                )
        encoded = dict(items)
        if texts:
            encoded.update(zip(texts, self._encode_texts(list(texts.values())), strict=True))
        if pairs:
            encoded.update(zip(pairs, self._encode_pairs(list(pairs.values())), strict=True))
        return encoded

    def _check_text(self, text: str, name: str) -> str:
        """A text that will be truncated anyway is first cut short, so that little of it is tokenised."""
        most_characters = CHARACTERS_IN_A_TOKEN * self._reader.max_length
        if self._truncates and len(text) > most_characters:
            text = text[-most_characters:] if self._keeps_end else text[:most_characters]
        return self._reader.text(text, name)

    def _encode_texts(self, texts: Sequence[str]) -> Sequence[Any]:
        if not self._pipeline.chat_format:
            return self._tokenizer.encode([self._prefix + text for text in texts])
        system = [self._message("system", self._prefix)] if self._prefix else []
        return [self._tokenizer.chat([*system, self._message("user", text)], reply=False) for text in texts]

    def _message(self, role: str, text: str) -> dict[str, Any]:
        if self._pipeline.chat_format == "flat":
            return {"role": role, "content": text}
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def _encode_pairs(self, pairs: Sequence[Sequence[str]]) -> list[dict[str, list[int]]]:
        if self._pipeline.chat_format:
            raise ValueError("this model puts texts through its chat template, and so takes no pairs")
        columns = self._tokenizer.backend(
            [self._prefix + first for first, _ in pairs],
            [second for _, second in pairs],
            truncation="longest_first" if self._truncates else False,
            max_length=self._limit if self._truncates else None,
            return_attention_mask=False,
            verbose=False,
        )
        return [{name: column[row] for name, column in columns.items()} for row in range(len(pairs))]

    def _fit(self, prompt: Prompt, name: str) -> Prompt:
        """The prompt within the limit, with at least one token to pool."""
        if len(prompt.ids) > self._limit:
            is_plain_text = prompt.embeds is None and type(prompt) in (Prompt, TypedPrompt)
            if not (self._truncates and is_plain_text):
                hint = "" if self._truncates else "; embed and score can truncate it"
                raise ValueError(
                    f"{name} has {len(prompt.ids)} tokens, past the limit of {self._limit}{hint}"
                )
            self._truncate(prompt)
        if len(prompt.ids) <= self.unpooled_count:
            raise ValueError(f"{name} has no tokens to pool after the prefix {self._prefix!r}")
        return prompt

    def _truncate(self, prompt: Prompt) -> None:
        """Cut the prompt to the limit, keeping the special tokens that open and close it."""
        ids = prompt.ids
        opening, closing = self._framing_tokens
        opening_count = len(opening) if ids[: len(opening)] == opening else 0
        closing_count = len(closing) if ids[len(ids) - len(closing) :] == closing else 0
        special_count = opening_count + closing_count
        if not self._pipeline.chat_format and special_count >= self._limit:
            raise ValueError(
                f"a limit of {self._limit} tokens leaves no room beside {special_count} special ones"
            )
        first_dropped = opening_count if self._keeps_end else max(self._limit - closing_count, 0)
        dropped = slice(first_dropped, first_dropped + len(ids) - self._limit)
        del ids[dropped]
        if isinstance(prompt, TypedPrompt):
            del prompt.token_types[dropped]

    @cached_property
    def _framing_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that are put before and after every text: those that two different texts share."""
        if not self._reader.has_tokenizer:
            return [], []
        if self._pipeline.chat_format:
            probes = self._encode_texts(["", "a"])
            opening = []
        else:
            probes = self._tokenizer.encode(["", "a"])
            opening = list(commonprefix(probes))
        backwards = [ids[len(opening) :][::-1] for ids in probes]
        closing = list(commonprefix(backwards))[::-1]
        return opening, closing

    @property
    def _keeps_end(self) -> bool:
        return self._reader.has_tokenizer and self._tokenizer.backend.truncation_side == "left"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = self._reader.tokenizer
        if self._pipeline.lowercase:
            _make_lowercasing(tokenizer.backend)
        return tokenizer


def _choose_prefix(pipeline: SentencePipeline, prompt_name: str | None, prefix: str | None) -> str:
    if prompt_name is not None:
        if prefix is not None:
            raise ValueError(f"give prompt_name={prompt_name!r} or prefix={prefix!r}, not both")
        if not pipeline.prefixes:
            raise ValueError(f"this model has no saved prompts, so no {prompt_name!r}; give a prefix instead")
        prefix = pipeline.prefixes[one_of("prompt_name", prompt_name, pipeline.prefixes)]
    if not isinstance(prefix, str | None):
        raise ValueError(f"prefix must be a string, not {prefix!r:.40}")
    return pipeline.default_prefix if prefix is None else prefix


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _make_lowercasing(backend: Any) -> None:
    """Make a transformers tokenizer lowercase its input. Unlike `str.lower`, that spares special tokens."""
    from tokenizers import normalizers

    if not backend.is_fast:
        raise ValueError(f"do_lower_case needs a tokenizer.json, which {backend.name_or_path} lacks")
    tokenizer = backend.backend_tokenizer
    normalizer = tokenizer.normalizer
    if normalizer is None:
        tokenizer.normalizer = normalizers.Lowercase()
    elif "A" in normalizer.normalize_str("A"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizer])
