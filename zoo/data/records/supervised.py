"""Training records in the formats of TRL, LLaMA-Factory and OpenAI, each brought to one of three forms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.data.files.json_records import json_records
from zoo.data.records.fields import decoded, filled, functions, is_empty, is_no, is_yes, squeezed
from zoo.data.records.messages import read_turn
from zoo.data.records.omissions import (
    MEDIA,
    OTHER_TRAINERS,
    REASONING,
    TRAILING_MESSAGES,
    VERDICTS,
    WEIGHTS,
    Omissions,
)

# The fields that make up each format. The last of them holds what is learnt.
_FORMATS = [
    ("text",),
    ("messages",),
    ("input_ids",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
]
# What belongs in a prompt or an answer. Any other field, such as an id, is taken to mean nothing.
_CONTEXT = ("system", "system_prompt", "tools", "documents", "history", *REASONING)


@dataclass(frozen=True)
class TextRecord:
    prompt: str  # empty, if all is learnt
    completion: str


@dataclass(frozen=True)
class ChatRecord:
    messages: list[dict[str, Any]]
    learnt: list[int]  # the turns to learn
    variables: dict[str, Any]  # for the template


@dataclass(frozen=True)
class TokenRecord:
    fields: Mapping[str, Any]


Record = TextRecord | ChatRecord | TokenRecord


def read_records(path: Path) -> dict[str, Any]:
    """A file's records, under the names that messages give them. Needs no model."""

    def lines() -> Iterator[tuple[int, str]]:
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                yield number, line.decode() + "\n"
            except UnicodeDecodeError:
                raise ValueError(f"line {number} of {path} is not UTF-8; save the file as that") from None

    if not (records := dict(json_records(lines(), str(path)))):
        raise ValueError(f"{path} has no records")
    return records


def parse_record(record: Any, omissions: Omissions) -> Record:
    """A record without the parts that are ignored. Raises if it has others that cannot be learnt."""
    fields = omissions.kept(filled(record)) if isinstance(record, Mapping) else {}
    parsed = _parsed(fields, omissions)
    if parsed is None:
        raise ValueError(_why_unreadable(record, fields, omissions.name))
    _note_unfollowed(fields, omissions)
    omissions.refuse()
    return parsed


def is_supervised(record: Mapping[str, Any]) -> bool:
    """Whether it has the fields of one of the formats."""
    return bool(_formats(filled(record)))


def alpaca_prompt(fields: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    """The messages before the answer: the `history`, and then the `instruction` with its `input`."""
    history = fields.get("history") or []
    more = fields.get("input", "")
    if not isinstance(fields["instruction"], str):
        raise ValueError(f'the "instruction" of {name} must be a text, not {fields["instruction"]!r:.80}')
    if not isinstance(more, str):
        raise ValueError(f'the "input" of {name} must be a text, not {more!r:.80}')
    if not isinstance(history, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in history):
        raise ValueError(f'the "history" of {name} must be a list of pairs of texts, not {history!r:.80}')
    messages = []
    for question, answer in history:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    question = "\n".join(filter(None, [fields["instruction"], more]))
    return [*messages, {"role": "user", "content": question}]


def _formats(fields: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """An empty column beside a filled one is a gap in a table, and no second format."""
    present = [keys for keys in _FORMATS if all(key in fields for key in keys)]
    gaps = [key for key, value in fields.items() if isinstance(value, str | list) and not value]
    return [keys for keys in present if keys[-1] not in gaps] or present[:1]


def _parsed(fields: Mapping[str, Any], omissions: Omissions) -> Record | None:
    formats = _formats(fields)
    if not formats:
        return None
    first = formats[0][-1]
    for *_, other in formats[1:]:
        choice = f'ignore "{other}" to learn "{first}", or "{first}" to learn "{other}"'
        omissions.add(other, f'it has both "{first}" and "{other}" ({choice})')
    match {key: fields[key] for key in formats[0]}:
        case {"text": str(text)} if text:
            _note_unplaced(fields, [text], omissions)
            return TextRecord("", text)
        case {"input_ids": _}:
            return TokenRecord(fields)
        case {"prompt": str(prompt), "completion": str(completion)}:
            _note_unplaced(fields, [prompt, completion], omissions)
            return TextRecord(prompt, completion)
        case {"prompt": list(prompt), "completion": list(completion)}:
            return _chat([*prompt, *completion], fields, omissions, first=len(prompt))
        case {"messages": list(turns)} | {"conversations": list(turns)} if turns:
            return _chat(turns, fields, omissions)
        case {"instruction": str(), "output": str(output)}:
            turns = [*alpaca_prompt(fields, omissions.name), {"role": "assistant", "content": output}]
            return _chat(turns, {**fields, "history": None}, omissions)
    return None


def _why_unreadable(record: Any, fields: Mapping[str, Any], name: str) -> str:
    if fields.keys() >= {"chosen", "rejected"} and not _formats(fields):
        return f"{name} is a preference record, which is for DPO and cannot be mixed with others"
    for keys in _FORMATS:
        absent = [key for key in keys if key not in fields]
        if 0 < len(absent) < len(keys):
            return f'{name} has no "{absent[0]}" to go with the rest of {record!r:.80}'
    return (
        f'{name} needs a "text", a list of "messages" or "conversations", a "prompt" and a "completion" of '
        f'one type, an "instruction" and an "output", or "input_ids", not empty, but is {record!r:.80}'
    )


def _note_unfollowed(fields: Mapping[str, Any], omissions: Omissions) -> None:
    """The fields that mean something to other trainers."""
    for key in (*MEDIA, *OTHER_TRAINERS):
        if not is_empty(fields.get(key)):
            omissions.add(key, f'"{key}" would be left out')
    for key in WEIGHTS:
        if not is_empty(fields.get(key)) and not is_yes(fields[key]):
            omissions.add(key, f'the "{key}" of a whole record would count as 1')
    if _formats(fields)[0] == ("text",):  # a plain text's label is its class, and judges no answer
        return
    for key in VERDICTS:
        if is_no(fields.get(key)):
            advice = "remove such records"
            omissions.add(key, f'"{key}" marks the answer as bad, but it would be learnt as good ({advice})')


def _note_unplaced(
    fields: Mapping[str, Any], texts: list[str], omissions: Omissions, placed: tuple[str, ...] = ()
) -> None:
    """Context that the format has no place for. A copy of what `texts` already say is no loss."""
    for key in _CONTEXT:
        value = fields.get(key)
        if key in placed or is_empty(value):
            continue
        if not isinstance(value, str) or squeezed(value) not in squeezed("".join(texts)):
            omissions.add(key, f'"{key}" has no place in such a record, and would be left out')


def _chat(turns: list[Any], fields: Mapping[str, Any], omissions: Omissions, first: int = 0) -> ChatRecord:
    """The assistant's turns from `first` on are learnt."""
    name = omissions.name
    messages, learnt = [], []
    for index, turn in enumerate(turns):
        message, is_learnt = read_turn(turn, omissions)
        messages.append(message)
        if is_learnt and index >= first:
            learnt.append(index)
    if not learnt:
        raise ValueError(
            f"{name} has nothing to learn: no assistant's turn, or only such as are switched off or ignored"
        )
    if messages[-1]["role"] != "assistant":
        omissions.add(TRAILING_MESSAGES, "the messages after the assistant's last turn would be left out")
    if not is_empty(fields.get("system")):
        opening, _ = read_turn({"role": "system", "content": fields["system"]}, omissions)
        if messages[0]["role"] != "system":
            messages.insert(0, opening)
            learnt = [index + 1 for index in learnt]
        elif messages[0]["content"] != opening["content"]:
            omissions.add("system", '"system" would be left out, since the first message is a system message')
    if learnt[0] == 0:
        raise ValueError(f"{name} begins with the assistant's turn, which answers nothing")
    variables = _variables(fields, name)
    for key in omissions.ignored & {"tools", "documents"}:  # chat_template_kwargs may hold them too
        variables.pop(key, None)
    texts = ["".join(message["content"]) for message in messages]
    texts += [str(message[key]) for message in messages for key in REASONING if key in message]
    placed = ("system", "tools", "documents") if "documents" in variables else ("system", "tools")
    _note_unplaced(fields, texts, omissions, placed)
    return ChatRecord(messages, learnt, variables)


def _variables(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    options = decoded(fields.get("chat_template_kwargs") or {}, f'the "chat_template_kwargs" of {name}')
    if not isinstance(options, Mapping):
        raise ValueError(f'the "chat_template_kwargs" of {name} must be an object, not {options!r:.80}')
    variables = filled(options)
    if tools := decoded(fields.get("tools") or [], f'the "tools" of {name}'):
        variables["tools"] = functions(tools)
    match fields.get("documents"):
        case [dict(), *_] as documents:
            variables["documents"] = documents
    return variables
