"""Records of a chosen and a rejected answer, in the formats of TRL and LLaMA-Factory."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from zoo.data.records.fields import filled, is_empty, squeezed
from zoo.data.records.messages import read_turn, role_of
from zoo.data.records.omissions import Omissions
from zoo.data.records.supervised import alpaca_prompt, is_supervised

_SIDES = ("chosen", "rejected")
_QUESTIONS = ("question", "query", "input")  # what data sets call the prompt where they do not follow TRL
_LAST_WORD = re.compile(r"\s\S*\Z")


def is_preference(record: Any) -> bool:
    """Whether DPO is all that could be made of it."""
    if not isinstance(record, Mapping) or not filled(record).keys() >= {*_SIDES}:
        return False
    return isinstance(record["chosen"], Mapping) or not is_supervised(record)


def answers(record: Any, name: str, ignore: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Two ordinary records, in which the chosen answer and the rejected one are all that is learnt."""
    omissions = Omissions(name, ignore)
    fields = omissions.kept(filled(record)) if isinstance(record, Mapping) else {}
    if absent := [side for side in _SIDES if side not in fields]:
        raise ValueError(f'{name} has no "{absent[0]}", which DPO needs')
    sides = [fields.pop(side) for side in _SIDES]
    if sides[0] == sides[1]:
        raise ValueError(f"{name} rejects the answer that it chooses")
    sides = [[side] if isinstance(side, Mapping) else side for side in sides]
    prompt, sides = _divided(fields, sides, omissions)
    if not prompt:
        raise ValueError(f'{name} has no "prompt", and its answers begin with none')
    omissions.refuse()
    for other_answer in ("text", "messages", "conversations", "output"):
        fields.pop(other_answer, None)
    return [fields | {"prompt": prompt, "completion": side} for side in sides]


def _divided(fields: dict[str, Any], sides: list[Any], omissions: Omissions) -> tuple[Any, list[Any]]:
    """The prompt, and what follows it on each side."""
    prompt = fields.get("prompt")
    turns = fields.get("conversations") or fields.get("messages")
    match prompt, sides:
        case (str(), [str(), str()]) | (list(), [list(), list()]):
            return prompt, sides
        case None | str(), [list(), list()] if not all(map(_begins_with_answer, sides)):
            return _after_shared_messages(prompt, sides, omissions)
        case None | str(), [list(), list()] if isinstance(turns, list) and _ends_with_question(turns):
            return turns, sides
        case str(question), [list(), list()] if question:
            system, sides = _split(sides, _shared_length(*map(_system_messages, sides)))
            return [*system, {"role": "user", "content": question}], sides
        case None | "", [list(), list()]:
            return _split(sides, _shared_length(*sides))
        case None, [str(), str()] if "instruction" in fields:
            turns = alpaca_prompt(fields, omissions.name)
            fields.pop("history", None)
            return turns, _as_answers(sides)
        case None, [str(), str()] if isinstance(turns, list) and _ends_with_question(turns):
            return turns, _as_answers(sides)
        case None, [str(), str()]:
            return _after_shared_text(fields, sides, omissions)
    raise ValueError(
        f'the "prompt", "chosen" and "rejected" of {omissions.name} must all be texts, or else the answers '
        "must be messages"
    )


def _after_shared_messages(
    question: str | None, sides: list[Any], omissions: Omissions
) -> tuple[list[Any], list[Any]]:
    """Each side is a whole conversation. A text beside them can only repeat what they ask."""
    prompt, sides = _split(sides, _shared_length(*sides))
    if not any(role_of(turn) == "user" for turn in prompt):
        raise ValueError(f'the "chosen" and "rejected" of {omissions.name} do not answer the same prompt')
    contents = [read_turn(turn, omissions)[0]["content"] for turn in prompt]
    asked = squeezed("".join("".join(content) for content in contents))
    if question and squeezed(question) not in asked:
        omissions.add("prompt", '"prompt" would be left out, since the answers begin with another')
    return prompt, sides


def _after_shared_text(
    fields: Mapping[str, Any], sides: list[str], omissions: Omissions
) -> tuple[str, list[str]]:
    """Each side is a whole text. A word that differs stays whole, with its space, as its tokens do."""
    prompt, sides = _split(sides, len(_LAST_WORD.sub("", commonprefix(sides))))
    for key in _QUESTIONS:
        if not is_empty(fields.get(key)) and squeezed(str(fields[key])) not in squeezed(prompt):
            omissions.add(key, f'"{key}" would be left out (if it is the prompt, name it "prompt")')
    omissions.refuse()
    return prompt, sides


def _as_answers(texts: list[str]) -> list[Any]:
    return [[{"role": "assistant", "content": text}] for text in texts]


def _system_messages(turns: list[Any]) -> list[Any]:
    return list(takewhile(lambda turn: role_of(turn) in ("system", "developer"), turns))


def _begins_with_answer(turns: list[Any]) -> bool:
    rest = turns[len(_system_messages(turns)) :]
    return not rest or role_of(rest[0]) == "assistant"


def _ends_with_question(turns: list[Any]) -> bool:
    return bool(turns) and role_of(turns[-1]) != "assistant"


def _split(sides: list[Any], length: int) -> tuple[Any, list[Any]]:
    return sides[0][:length], [side[length:] for side in sides]


def _shared_length(first: list[Any], second: list[Any]) -> int:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length
