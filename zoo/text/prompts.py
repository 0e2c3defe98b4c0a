"""Turning what the caller gives into checked prompts."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from loaders.files import companions
from loaders.formats.vocabularies import REFUSAL_FIELD
from zoo.blocks.vision.inputs import tensor
from zoo.core.prompt import Prompt
from zoo.text.tokenizer import Messages, Tokenizer

Prompts = str | Mapping[str, Any] | Iterable[Any]
# No token is this long, so a longer text is refused or cut without being tokenised.
CHARACTERS_IN_A_TOKEN = 256
_READS_PARTS = re.compile(r"""\.text\b|['"]text['"]""")  # other templates would print a list as Python does


class FamilyInputs(Protocol):
    """The part of a `Family` that says which prompts its models take."""

    architectures: ClassVar[tuple[str, ...]]
    sees_images: ClassVar[bool]
    causal: bool
    input_keys: ClassVar[tuple[str, ...]]
    input_vocabulary: int
    table_width: int
    takes_embeds: bool

    def prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt: ...


class PromptReader:
    def __init__(self, family: FamilyInputs, tokenizer: Tokenizer | None, max_length: int) -> None:
        self.family, self.max_length = family, max_length
        self._tokenizer = tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None and self._tokenizer.present

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is not None and not self._tokenizer.present:
            self._tokenizer.files.require(companions.VOCABULARIES, "text")
            if refusal := self._tokenizer.settings().get(REFUSAL_FIELD):
                raise ValueError(f"{refusal}, so this model's prompts must be token ids")
        if self._tokenizer is None or not self._tokenizer.present:
            raise ValueError("this model has no tokenizer, so its prompts must be token ids")
        return self._tokenizer

    def read(self, prompts: Prompts) -> list[Prompt]:
        items = listed(prompts)
        texts = {i: self.text(item, f"prompt {i}") for i, item in enumerate(items) if isinstance(item, str)}
        encoded = dict(zip(texts, self.tokenizer.encode(list(texts.values())), strict=True)) if texts else {}
        return [self.one(encoded.get(i, item), f"prompt {i}") for i, item in enumerate(items)]

    def chat(self, messages: Messages, name: str, reply: bool = True, **variables: Any) -> Prompt:
        checked = self.checked_messages(messages, name)
        return self.one(self.tokenizer.chat(checked, reply, **variables), name)

    def checked_messages(self, messages: Messages, name: str) -> Messages:
        """A conversation in the form that the template takes."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError(f"{name} must be a list of messages, not {messages!r:.80}")
        for message in messages:
            whole = isinstance(message, Mapping) and (
                message.get("content") is not None or "tool_calls" in message
            )
            if not whole or not isinstance(message.get("role"), str):
                raise ValueError(f"each message of {name} needs a role and a content, unlike {message!r:.80}")
            self._check_content(message.get("content") or "", name)
        if not self.family.sees_images and not _READS_PARTS.search(self.tokenizer.template_text):
            messages = [_with_plain_content(message) for message in messages]
        return messages

    def _check_content(self, content: Any, name: str) -> None:
        kinds = ("text", "image") if self.family.sees_images else ("text",)
        for part in content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]:
            if not isinstance(part, Mapping) or part.get("type") not in kinds:
                raise ValueError(
                    f"{self.family.architectures[0]} takes messages with parts of type "
                    f"{' or '.join(kinds)}, but {name} holds {part!r:.80}"
                )
            if part["type"] == "text":
                if not isinstance(part.get("text"), str):
                    raise ValueError(f"{name} holds {part.get('text')!r:.80} in place of a text")
                self.text(part["text"], name)

    def text(self, text: str, name: str) -> str:
        if len(text) > CHARACTERS_IN_A_TOKEN * self.max_length:
            raise ValueError(
                f"{name} has {len(text)} characters, far past the limit of {self.max_length} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: {error}") from None
        return text

    def one(self, item: Any, name: str) -> Prompt:
        """A prompt from token ids, or from a processor's dict."""
        if not isinstance(item, Mapping):
            return self.family.prompt(self._ids(item, name), {})
        inputs = {key: value for key, value in item.items() if value is not None}
        mask = inputs.pop("attention_mask", None)
        if "inputs_embeds" in inputs:
            return self._embedded(inputs, mask, name)
        if "input_ids" not in inputs:
            raise ValueError(f"{name} has neither input_ids nor inputs_embeds, only {list(inputs)}")
        ids = one_row(inputs.pop("input_ids"), name)
        kept = list(range(len(ids))) if mask is None else _kept(mask, len(ids), name)
        for key in [key for key in inputs if key.endswith("token_type_ids")]:
            types = one_row(inputs.pop(key), name)
            if (
                any(types := [types[index] for index in kept if index < len(types)])
                or self.family.sees_images
            ):
                inputs[key] = types
        if (key := "cross_attention_mask") in inputs:
            inputs[key] = tensor(inputs, key, len(ids), "images", "tiles")[kept]
        return self.family.prompt(self._ids([ids[index] for index in kept], name), inputs)

    def _ids(self, item: Any, name: str) -> list[int]:
        ids, vocabulary = one_row(item, name), self.family.input_vocabulary
        self._check_length(len(ids), name)
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
            return list(ids)
        for token in ids:
            if type(token) is not int and (isinstance(token, bool) or not isinstance(token, Integral)):
                raise ValueError(f"{name} holds {token!r:.40}, which is not a token id")
            if not 0 <= int(token) < vocabulary:
                raise ValueError(f"{name} holds the token id {token}, outside the vocabulary of {vocabulary}")
        return list(map(int, ids))

    def _embedded(self, inputs: dict[str, Any], mask: Any, name: str) -> Prompt:
        embeds, width = inputs.pop("inputs_embeds"), self.family.table_width
        if not self.family.takes_embeds:
            raise ValueError(f"{name} has inputs_embeds, but {self.family.architectures[0]} needs the ids")
        if inputs:
            raise ValueError(f"{name} has inputs_embeds, and so cannot have {', '.join(inputs)}")
        if not isinstance(embeds, Tensor) or embeds.shape[-1:] != (width,) or embeds.squeeze(0).dim() > 2:
            found = list(embeds.shape) if isinstance(embeds, Tensor) else type(embeds).__name__
            raise ValueError(
                f"the inputs_embeds of {name} must be a tensor of [length, {width}], not {found}"
            )
        embeds = embeds.detach().reshape(-1, width).to("cpu", torch.float32, copy=True)
        if mask is not None:
            embeds = embeds[_kept(mask, len(embeds), name)]
        self._check_length(len(embeds), name)
        if not embeds.isfinite().all():
            raise ValueError(f"the inputs_embeds of {name} are not finite")
        return Prompt([0] * len(embeds), embeds, salt=hashlib.blake2b(embeds.numpy().tobytes()).digest())

    def _check_length(self, length: int, name: str) -> None:
        if not length:
            raise ValueError(f"{name} is empty: it has no tokens")
        if length > self.max_length:
            raise ValueError(f"{name} has {length} tokens, past the limit of {self.max_length}")


def listed(prompts: Prompts) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise ValueError(f"prompts must be a string or a list of prompts, not {prompts!r:.80}")
    return list(prompts)


def conversations(messages: Messages | Sequence[Messages]) -> Sequence[Any]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"messages must be a list of dicts with a role and a content, not {messages!r:.80}")
    return [messages] if isinstance(messages[0], Mapping) else messages


def namer(names: Sequence[str] | None, count: int, kind: str) -> Callable[[int], str]:
    """What messages call the item at an index: by the caller's `names`, or else by its kind and index."""
    if names is None:
        return lambda index: f"{kind} {index}"
    if isinstance(names, str) or not isinstance(names, Sequence) or len(names) != count:
        raise ValueError(f"names must be a list with one for each of the {count} {kind}s, not {names!r:.80}")
    return lambda index: str(names[index])


def one_row(values: Any, name: str) -> list[Any]:
    """A flat list, from a list, an array or a batch of one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range):
        raise ValueError(
            f"{name} must be a string, a list of token ids or a processor's dict, not {values!r:.40}; "
            "one prompt of ids goes inside a list of prompts"
        )
    if values and isinstance(values[0], list):
        if len(values) > 1:
            raise ValueError(f"{name} is a batch of {len(values)} samples; give each as a prompt of its own")
        return values[0]
    return list(values)


def _with_plain_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(parts := message.get("content"), list | tuple):
        return message
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def _kept(mask: Any, length: int, name: str) -> list[int]:
    if len(mask := one_row(mask, name)) != length:
        raise ValueError(f"{name} has {length} tokens, but an attention_mask of {len(mask)}")
    return [index for index, keep in enumerate(mask) if keep]
