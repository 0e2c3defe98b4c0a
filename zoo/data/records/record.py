"""A training record once it is parsed. Every format that a user may give comes to one of three forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    name: str  # what error messages call it, such as "line 3 of data.jsonl"
    ignore: frozenset[str]  # the parts that the user lets be left out


@dataclass(frozen=True)
class TextRecord(Record):
    """Plain text, of which the completion is learnt."""

    prompt: str  # empty, if the whole text is learnt
    completion: str


@dataclass(frozen=True)
class ChatRecord(Record):
    """A conversation, of which some of the assistant's turns are learnt."""

    messages: list[dict[str, Any]]
    learnt_turns: list[int]  # indices into `messages`
    variables: dict[str, Any]  # what the chat template gets besides the messages, such as `tools`


@dataclass(frozen=True)
class TokenRecord(Record):
    """A text that is tokenised already: the fields of a sample, of which `labels` may be absent."""

    fields: Mapping[str, Any]
