"""Turning what the caller gives (texts, token ids, conversations, a processor's dict) into checked prompts.

Throughout, `name` is what an error message calls the input, such as "prompt 3".
"""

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
from zoo.text.messages import Message, Messages
from zoo.text.tokenization.tokenizer import Tokenizer

Prompts = str | Mapping[str, Any] | Iterable[Any]

# No token has this many characters, so a text that is far too long is refused or cut without being tokenised.
CHARACTERS_IN_A_TOKEN = 256
# A template that never reads a part's "text" would print a list of parts as Python does.
_TEMPLATE_READS_PARTS = re.compile(r"""\.text\b|['"]text['"]""")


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
    """Makes the prompts of one model, and refuses those that it cannot run."""

    def __init__(self, family: FamilyInputs, tokenizer: Tokenizer | None, max_length: int) -> None:
        self.family = family
        self.max_length = max_length
        self._tokenizer = tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None and self._tokenizer.present

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises, with the reason, if the model has no tokenizer."""
        if self._tokenizer is not None:
            if self._tokenizer.present:
                return self._tokenizer
            self._tokenizer.files.require(companions.VOCABULARIES, "text")
            if refusal := self._tokenizer.settings().get(REFUSAL_FIELD):
                raise ValueError(f"{refusal}, so this model's prompts must be token ids")
        raise ValueError("this model has no tokenizer, so its prompts must be token ids")

    def read(self, prompts: Prompts) -> list[Prompt]:
        """One prompt or several, of any kind but a conversation. The texts are tokenised in one batch."""
        items = listed(prompts)
        text_indices = [index for index, item in enumerate(items) if isinstance(item, str)]
        if text_indices:
            texts = [self.text(items[index], f"prompt {index}") for index in text_indices]
            for index, ids in zip(text_indices, self.tokenizer.encode(texts), strict=True):
                items[index] = ids
        return [self.one(item, f"prompt {index}") for index, item in enumerate(items)]

    def chat(self, messages: Messages, name: str, reply: bool = True, **variables: Any) -> Prompt:
        """A conversation's prompt. `reply` and `variables` are as for `Tokenizer.chat`."""
        messages = self.checked_messages(messages, name)
        return self.one(self.tokenizer.chat(messages, reply, **variables), name)

    def checked_messages(self, messages: Messages, name: str) -> Messages:
        """A conversation, checked and in the form that the template takes."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError(f"{name} must be a list of messages, not {messages!r:.80}")
        for message in messages:
            if not _is_message(message):
                raise ValueError(f"each message of {name} needs a role and a content, unlike {message!r:.80}")
            self._check_content(message.get("content") or "", name)
        if self.family.sees_images or _TEMPLATE_READS_PARTS.search(self.tokenizer.template_text):
            return messages
        return [_with_joined_parts(message) for message in messages]

    def text(self, text: str, name: str) -> str:
        """Returns `text`, having checked that it is fit to be tokenised."""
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
            return self.family.prompt(self._checked_ids(item, name), {})
        inputs = {key: value for key, value in item.items() if value is not None}
        mask = inputs.pop("attention_mask", None)
        if "inputs_embeds" in inputs:
            return self._from_embeddings(inputs, mask, name)
        if "input_ids" in inputs:
            return self._from_ids(inputs, mask, name)
        raise ValueError(f"{name} has neither input_ids nor inputs_embeds, only {list(inputs)}")

    def _from_ids(self, inputs: dict[str, Any], mask: Any, name: str) -> Prompt:
        """Drops the padding from the ids, and from every other input that has a value for each token."""
        padded_ids = one_row(inputs.pop("input_ids"), name)
        kept = _unmasked_indices(mask, len(padded_ids), name)

        type_keys = [key for key in inputs if key.endswith("token_type_ids")]
        for key in type_keys:
            padded_types = one_row(inputs.pop(key), name)
            types = [padded_types[index] for index in kept if index < len(padded_types)]
            # Tokenizers give types of 0 even for text models that take none, so those are left out.
            if any(types) or self.family.sees_images:
                inputs[key] = types
        if "cross_attention_mask" in inputs:
            padded_mask = tensor(inputs, "cross_attention_mask", len(padded_ids), "images", "tiles")
            inputs["cross_attention_mask"] = padded_mask[kept]

        ids = self._checked_ids([padded_ids[index] for index in kept], name)
        return self.family.prompt(ids, inputs)

    def _from_embeddings(self, inputs: dict[str, Any], mask: Any, name: str) -> Prompt:
        embeds = inputs.pop("inputs_embeds")
        if not self.family.takes_embeds:
            raise ValueError(f"{name} has inputs_embeds, but {self.family.architectures[0]} needs the ids")
        if inputs:
            raise ValueError(f"{name} has inputs_embeds, and so cannot have {', '.join(inputs)}")
        width = self.family.table_width
        if not isinstance(embeds, Tensor) or embeds.shape[-1:] != (width,) or embeds.squeeze(0).dim() > 2:
            actual = list(embeds.shape) if isinstance(embeds, Tensor) else type(embeds).__name__
            raise ValueError(
                f"the inputs_embeds of {name} must be a tensor of [length, {width}], not {actual}"
            )

        embeds = embeds.detach().reshape(-1, width).to("cpu", torch.float32, copy=True)
        if mask is not None:
            embeds = embeds[_unmasked_indices(mask, len(embeds), name)]
        self._check_length(len(embeds), name)
        if not embeds.isfinite().all():
            raise ValueError(f"the inputs_embeds of {name} are not finite")
        # All such prompts have the same placeholder ids, so the salt tells them apart in the prefix cache.
        salt = hashlib.blake2b(embeds.numpy().tobytes()).digest()
        return Prompt([0] * len(embeds), embeds, salt=salt)

    def _checked_ids(self, item: Any, name: str) -> list[int]:
        ids = one_row(item, name)
        self._check_length(len(ids), name)
        vocabulary = self.family.input_vocabulary
        # The usual prompt passes here, with no Python for each token.
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
            return list(ids)
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise ValueError(f"{name} holds {token!r:.40}, which is not a token id")
            if not 0 <= int(token) < vocabulary:
                raise ValueError(f"{name} holds the token id {token}, outside the vocabulary of {vocabulary}")
        return [int(token) for token in ids]

    def _check_content(self, content: Any, name: str) -> None:
        part_types = ("text", "image") if self.family.sees_images else ("text",)
        parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
        for part in parts:
            if not isinstance(part, Mapping) or part.get("type") not in part_types:
                raise ValueError(
                    f"{self.family.architectures[0]} takes messages with parts of type "
                    f"{' or '.join(part_types)}, but {name} holds {part!r:.80}"
                )
            if part["type"] == "text":
                if not isinstance(part.get("text"), str):
                    raise ValueError(f"{name} holds {part.get('text')!r:.80} in place of a text")
                self.text(part["text"], name)

    def _check_length(self, length: int, name: str) -> None:
        if not length:
            raise ValueError(f"{name} is empty: it has no tokens")
        if length > self.max_length:
            raise ValueError(f"{name} has {length} tokens, past the limit of {self.max_length}")


def listed(prompts: Prompts) -> list[Any]:
    """The prompts as a new list. The caller may have given a single one, with no list around it."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise ValueError(f"prompts must be a string or a list of prompts, not {prompts!r:.80}")
    return list(prompts)


def conversations(messages: Messages | Sequence[Messages]) -> Sequence[Any]:
    """A list of conversations. The caller may have given a single one, with no list around it."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"messages must be a list of dicts with a role and a content, not {messages!r:.80}")
    return [messages] if isinstance(messages[0], Mapping) else messages


def namer(names: Sequence[str] | None, count: int, kind: str) -> Callable[[int], str]:
    """A function that names the item at an index in errors: by the caller's `names`, or as "KIND INDEX"."""
    if names is None:
        return lambda index: f"{kind} {index}"
    if isinstance(names, str) or not isinstance(names, Sequence) or len(names) != count:
        raise ValueError(f"names must be a list with one for each of the {count} {kind}s, not {names!r:.80}")
    return lambda index: str(names[index])


def one_row(values: Any, name: str) -> list[Any]:
    """A flat list, from a list, an array or a batch of one."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        raise ValueError(
            f"{name} must be a string, a list of token ids or a processor's dict, not {values!r:.40}; "
            "one prompt of ids goes inside a list of prompts"
        )
    if not values or not isinstance(values[0], list):
        return list(values)
    if len(values) > 1:
        raise ValueError(f"{name} is a batch of {len(values)} samples; give each as a prompt of its own")
    return values[0]


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return message.get("content") is not None or "tool_calls" in message


def _with_joined_parts(message: Message) -> Message:
    """The message with a string as its content, in place of a list of text parts."""
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return message
    return {**message, "content": "\n".join(part["text"] for part in content)}


def _unmasked_indices(attention_mask: Any, length: int, name: str) -> list[int]:
    if attention_mask is None:
        return list(range(length))
    mask = one_row(attention_mask, name)
    if len(mask) != length:
        raise ValueError(f"{name} has {length} tokens, but an attention_mask of {len(mask)}")
    return [index for index, is_kept in enumerate(mask) if is_kept]
