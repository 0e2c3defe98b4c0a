"""Parsing records that hold a chosen and a rejected answer, in the formats of TRL and LLaMA-Factory."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from zoo.data.records.fields import is_empty, without_nulls, without_whitespace
from zoo.data.records.messages import read_turn, role_of, text_of
from zoo.data.records.omissions import Omissions
from zoo.data.records.record import Record
from zoo.data.records.supervised import (
    alpaca_prompt,
    chat_record,
    is_supervised,
    note_bad_verdicts,
    note_unfollowed_fields,
    text_record,
)

_SIDES = ("chosen", "rejected")
_QUESTIONS = ("question", "query", "input")  # what data sets call the prompt where they do not follow TRL
_LAST_WORD = re.compile(r"\s\S*\Z")


def is_preference(raw: Any) -> bool:
    """Whether a record can only be meant for DPO: it has both sides, and no other answer to learn."""
    if not isinstance(raw, Mapping) or not without_nulls(raw).keys() >= set(_SIDES):
        return False
    return isinstance(raw["chosen"], Mapping) or not is_supervised(raw)


def parse_preference(raw: Any, name: str, ignore: Iterable[str] = ()) -> list[Record]:
    """Two records with one prompt. The first learns only the chosen answer, and the second the rejected one.

    Any other answer that the record has is passed over. The arguments are as for `parse_record`.
    """
    omissions = Omissions(name, ignore)
    fields = omissions.kept_fields(raw)
    for side in _SIDES:
        if side not in fields:
            raise ValueError(f'{name} has no "{side}", which DPO needs')
    sides = [fields.pop(side) for side in _SIDES]
    if sides[0] == sides[1]:
        raise ValueError(f"{name} rejects the answer that it chooses")
    sides = [[side] if isinstance(side, Mapping) else side for side in sides]

    prompt, answers = _prompt_and_answers(fields, sides, omissions)
    if not prompt:
        raise ValueError(f'{name} has no "prompt", and its answers begin with none')
    make_record = text_record if isinstance(prompt, str) else chat_record
    records: list[Record] = [make_record(prompt, answer, fields, omissions) for answer in answers]
    note_unfollowed_fields(fields, omissions)
    note_bad_verdicts(fields, omissions)
    omissions.raise_if_any()
    return records


def _prompt_and_answers(
    fields: dict[str, Any], sides: list[Any], omissions: Omissions
) -> tuple[Any, list[Any]]:
    """The prompt, and what follows it on each side. They are all texts, or all lists of turns."""
    prompt = fields.get("prompt")
    match prompt, sides:
        case (str(), [str(), str()]) | (list(), [list(), list()]):
            return prompt, sides
        case None | str(), [list(), list()]:
            return _split_conversations(fields, sides, omissions)
        case None, [str(), str()]:
            return _split_texts(fields, sides, omissions)
    raise ValueError(
        f'the "prompt", "chosen" and "rejected" of {omissions.name} must all be texts, or else the answers '
        "must be messages"
    )


def _split_conversations(
    fields: Mapping[str, Any], sides: list[list[Any]], omissions: Omissions
) -> tuple[list[Any], list[Any]]:
    """The prompt and the answers, where each side is a list of turns, and "prompt" is a text or absent."""
    question = fields.get("prompt")
    if not all(map(_begins_with_answer, sides)):  # each side is a whole conversation
        prompt, answers = _split_at(sides, _shared_length(*sides))
        _check_shared_prompt(prompt, question, omissions)
        return prompt, answers

    conversation = _unanswered_conversation(fields)
    if conversation:
        return conversation, sides
    if question:
        system_length = _shared_length(*map(_system_messages, sides))
        system_messages, answers = _split_at(sides, system_length)
        return [*system_messages, {"role": "user", "content": question}], answers
    return _split_at(sides, _shared_length(*sides))


def _check_shared_prompt(prompt: list[Any], question: str | None, omissions: Omissions) -> None:
    """`prompt` is the turns that both sides begin with. A `question` beside them can only repeat those."""
    if not any(role_of(turn) == "user" for turn in prompt):
        raise ValueError(f'the "chosen" and "rejected" of {omissions.name} do not answer the same prompt')
    prompt_text = ""
    for turn in prompt:
        message, _ = read_turn(turn, omissions)
        prompt_text += text_of(message)
    if question and without_whitespace(question) not in without_whitespace(prompt_text):
        omissions.add("prompt", '"prompt" would be left out, since the answers begin with another')


def _split_texts(fields: dict[str, Any], sides: list[str], omissions: Omissions) -> tuple[Any, list[Any]]:
    """The prompt and the answers, where each side is a text, and the record has no "prompt"."""
    if "instruction" in fields:
        conversation = alpaca_prompt(fields, omissions.name)
        fields.pop("history", None)  # the conversation holds it
    else:
        conversation = _unanswered_conversation(fields)
    if conversation:
        return conversation, [[{"role": "assistant", "content": text}] for text in sides]

    # Each side is a whole text. A word that differs stays whole, with its space, as its tokens do.
    shared_text = _LAST_WORD.sub("", commonprefix(sides))
    for key in _QUESTIONS:
        question = fields.get(key)
        if is_empty(question):
            continue
        if without_whitespace(str(question)) not in without_whitespace(shared_text):
            omissions.add(key, f'"{key}" would be left out (if it is the prompt, name it "prompt")')
    omissions.raise_if_any()
    return _split_at(sides, len(shared_text))


def _unanswered_conversation(fields: Mapping[str, Any]) -> list[Any]:
    """The record's conversation if that still waits for the assistant, or else an empty list."""
    turns = fields.get("conversations") or fields.get("messages")
    if isinstance(turns, list) and turns and role_of(turns[-1]) != "assistant":
        return turns
    return []


def _system_messages(turns: list[Any]) -> list[Any]:
    """The system messages that `turns` begin with."""
    return list(takewhile(lambda turn: role_of(turn) in ("system", "developer"), turns))


def _begins_with_answer(turns: list[Any]) -> bool:
    rest = turns[len(_system_messages(turns)) :]
    return not rest or role_of(rest[0]) == "assistant"


def _split_at(sides: list[Any], length: int) -> tuple[Any, list[Any]]:
    """The first `length` turns or characters, which the sides share, and the rest of each side."""
    return sides[0][:length], [side[length:] for side in sides]


def _shared_length(first: list[Any], second: list[Any]) -> int:
    """How many turns two conversations begin alike with."""
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length
