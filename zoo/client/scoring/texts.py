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
from zoo.text.prompts import CHARACTERS_IN_A_TOKEN, PromptReader, Prompts, listed
from zoo.text.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 1024  # the tokenizer's own record of a text is far larger than its ids


def prompt_name_at(index: int) -> str:
    return f"prompt {index}"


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
        self.reader, self.pipeline = reader, pipeline
        if prompt_name is not None:
            if prefix is not None:
                raise ValueError(f"give prompt_name={prompt_name!r} or prefix={prefix!r}, not both")
            if not pipeline.prefixes:
                raise ValueError(
                    f"this model has no saved prompts, so no {prompt_name!r}; give a prefix instead"
                )
            prefix = pipeline.prefixes[one_of("prompt_name", prompt_name, pipeline.prefixes)]
        if not isinstance(prefix, str | None):
            raise ValueError(f"prefix must be a string, not {prefix!r:.40}")
        self.prefix = reader.text(pipeline.default_prefix if prefix is None else prefix, "the prefix")
        self.cuts = pipeline.truncates if truncate is None else bool(truncate)
        if isinstance(truncate, bool | None):
            self.limit = min(pipeline.max_tokens or reader.max_length, reader.max_length)
        else:
            self.limit = whole_number("truncate", truncate, 1, reader.max_length)

    def read(self, prompts: Prompts) -> list[Prompt]:
        return list(self.read_each(self.listed(prompts)).values())

    def listed(self, prompts: Prompts) -> list[Any]:
        lone_pair = isinstance(prompts, tuple) and _is_pair(prompts) and not self.reader.family.causal
        return [prompts] if lone_pair else listed(prompts)

    def read_each(
        self, items: Sequence[Any], name: Callable[[int], str] = prompt_name_at, skip_blanks: bool = False
    ) -> dict[int, Prompt]:
        """The prompts by their index, which `name` turns into what errors call them.

        A blank text that has no tokens to pool is an error, unless `skip_blanks` leaves it out.
        """
        unlimited = copy.copy(self.reader)
        unlimited.max_length = 2**62
        read = {}
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            part = dict(enumerate(items[start : start + _TEXTS_AT_ONCE], start))
            for index, item in self._encoded(part, name).items():
                blank = isinstance(items[index], str) and not items[index].strip()
                if not (skip_blanks and blank and len(item) <= self.unpooled):
                    read[index] = self._fitted(unlimited.one(item, name(index)), name(index))
        return read

    @cached_property
    def unpooled(self) -> int:
        """The number of leading tokens that pooling leaves out."""
        if self.pipeline.pools_prefix or self.pipeline.chat_format or not self.prefix:
            return 0
        (ids,) = self._tokenizer.encode([self.prefix])
        return len(ids) - (bool(ids) and ids[-1] in self._tokenizer.backend.all_special_ids)

    def _encoded(self, items: dict[int, Any], name: Callable[[int], str]) -> dict[int, Any]:
        """`items`, with the texts and pairs among them tokenised."""
        texts = {i: self._text(item, name(i)) for i, item in items.items() if isinstance(item, str)}
        pairs = {
            i: [self._text(text, name(i)) for text in item] for i, item in items.items() if _is_pair(item)
        }
        if self.prefix and (others := items.keys() - texts.keys() - pairs.keys()):
            raise ValueError(
                f"{name(min(others))} is not a text, so it cannot follow the prefix {self.prefix!r}"
            )
        if texts:
            items |= zip(texts, self._encode_texts(list(texts.values())), strict=True)
        if pairs:
            items |= zip(pairs, self._encode_pairs(list(pairs.values())), strict=True)
        return items

    def _text(self, text: str, name: str) -> str:
        if self.cuts and len(text) > (most := CHARACTERS_IN_A_TOKEN * self.reader.max_length):
            text = text[-most:] if self._keeps_end else text[:most]
        return self.reader.text(text, name)

    def _encode_texts(self, texts: Sequence[str]) -> Sequence[Any]:
        if not self.pipeline.chat_format:
            return self._tokenizer.encode([self.prefix + text for text in texts])

        def turn(role: str, text: str) -> dict[str, Any]:
            flat = self.pipeline.chat_format == "flat"
            return {"role": role, "content": text if flat else [{"type": "text", "text": text}]}

        system = [turn("system", self.prefix)] if self.prefix else []
        return [self._tokenizer.chat([*system, turn("user", text)], reply=False) for text in texts]

    def _encode_pairs(self, pairs: Sequence[Sequence[str]]) -> list[dict[str, list[int]]]:
        if self.pipeline.chat_format:
            raise ValueError("this model puts texts through its chat template, and so takes no pairs")
        encoded = self._tokenizer.backend(
            [self.prefix + first for first, _ in pairs],
            [second for _, second in pairs],
            truncation="longest_first" if self.cuts else False,
            max_length=self.limit if self.cuts else None,
            return_attention_mask=False,
            verbose=False,
        )
        return [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]

    def _fitted(self, prompt: Prompt, name: str) -> Prompt:
        if len(prompt.ids) > self.limit:
            if not self.cuts or prompt.embeds is not None or type(prompt) not in (Prompt, TypedPrompt):
                hint = "" if self.cuts else "; embed and score can truncate it"
                raise ValueError(f"{name} has {len(prompt.ids)} tokens, past the limit of {self.limit}{hint}")
            prompt = self._cut(prompt)
        if len(prompt.ids) <= self.unpooled:
            raise ValueError(f"{name} has no tokens to pool after the prefix {self.prefix!r}")
        return prompt

    def _cut(self, prompt: Prompt) -> Prompt:
        """The prompt at the limit's length, with the special tokens that open and close it."""
        ids, (opening, closing) = prompt.ids, self._frame
        head = len(opening) if ids[: len(opening)] == opening else 0
        tail = len(closing) if ids[len(ids) - len(closing) :] == closing else 0
        if not self.pipeline.chat_format and head + tail >= self.limit:
            raise ValueError(
                f"a limit of {self.limit} tokens leaves no room beside {head + tail} special ones"
            )
        head = head if self._keeps_end else max(self.limit - tail, 0)
        dropped = slice(head, head + len(ids) - self.limit)
        del ids[dropped]
        if isinstance(prompt, TypedPrompt):
            del prompt.token_types[dropped]
        return prompt

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that are put before and after every text."""
        if not self.reader.has_tokenizer:
            return [], []
        encode = self._encode_texts if self.pipeline.chat_format else self._tokenizer.encode
        probes = encode(["", "a"])
        opening = [] if self.pipeline.chat_format else list(commonprefix(probes))
        return opening, list(commonprefix([ids[len(opening) :][::-1] for ids in probes]))[::-1]

    @property
    def _keeps_end(self) -> bool:
        return self.reader.has_tokenizer and self._tokenizer.backend.truncation_side == "left"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = self.reader.tokenizer
        if self.pipeline.lowercase:
            _lowercase(tokenizer.backend)
        return tokenizer


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _lowercase(backend: Any) -> None:
    """Make a transformers tokenizer lowercase its input. Unlike `str.lower`, that spares special tokens."""
    from tokenizers import normalizers

    if not backend.is_fast:
        raise ValueError(f"do_lower_case needs a tokenizer.json, which {backend.name_or_path} lacks")
    tokenizer = backend.backend_tokenizer
    if (own := tokenizer.normalizer) is None:
        tokenizer.normalizer = normalizers.Lowercase()
    elif "A" in own.normalize_str("A"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), own])
