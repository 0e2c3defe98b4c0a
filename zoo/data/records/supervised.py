"""Parsing records that hold one text or conversation, in the formats of TRL, LLaMA-Factory and OpenAI."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from zoo.data.records.field_names import (
    CONTEXT,
    MEDIA,
    REASONING,
    TRAILING_MESSAGES,
    UNFOLLOWED_RECORD_FIELDS,
    VERDICTS,
    WEIGHTS,
)
from zoo.data.records.fields import (
    decode_json,
    is_empty,
    is_false,
    is_true,
    without_nulls,
    without_whitespace,
    wrap_functions,
)
from zoo.data.records.messages import read_turn, text_of
from zoo.data.records.omissions import Omissions
from zoo.data.records.record import ChatRecord, Record, TextRecord, TokenRecord

# Each format goes by the name of its field that holds what is learnt. These are all the fields that it needs.
_FORMATS = {
    "text": ("text",),
    "messages": ("messages",),
    "input_ids": ("input_ids",),
    "conversations": ("conversations",),
    "completion": ("prompt", "completion"),
    "output": ("instruction", "output"),
}


def parse_record(raw: Any, name: str, ignore: Iterable[str] = ()) -> Record:
    """A record without the parts that `ignore` names. Raises if it has others that cannot be learnt.

    Error messages call the record by `name`. Parsing needs no model.
    """
    omissions = Omissions(name, ignore)
    fields = omissions.kept_fields(raw)
    formats = _formats_of(fields)
    if not formats:
        raise ValueError(_why_unreadable(raw, fields, name))
    used_format, *other_formats = formats
    for other in other_formats:
        choice = f'ignore "{other}" to learn "{used_format}", or "{used_format}" to learn "{other}"'
        omissions.add(other, f'it has both "{used_format}" and "{other}" ({choice})')

    record = _parse_as(used_format, fields, omissions)
    if record is None:
        raise ValueError(_why_unreadable(raw, fields, name))
    note_unfollowed_fields(fields, omissions)
    if used_format != "text":  # a plain text's label is its class, and judges no answer
        note_bad_verdicts(fields, omissions)
    omissions.raise_if_any()
    return record


def is_supervised(raw: Mapping[str, Any]) -> bool:
    """Whether a record has the fields of one of the formats that `parse_record` reads."""
    return bool(_formats_of(without_nulls(raw)))


def _formats_of(fields: Mapping[str, Any]) -> list[str]:
    """The formats that a record has. An empty column beside a filled one is a gap, and no second format."""
    present = [name for name, keys in _FORMATS.items() if fields.keys() >= set(keys)]
    gaps = [key for key, value in fields.items() if isinstance(value, str | list) and not value]
    filled = [name for name in present if name not in gaps]
    return filled or present[:1]


def _parse_as(format_name: str, fields: Mapping[str, Any], omissions: Omissions) -> Record | None:
    """None if the values are not of the types that the format needs."""
    match {key: fields[key] for key in _FORMATS[format_name]}:
        case {"text": str(text)} if text:
            return text_record("", text, fields, omissions)
        case {"input_ids": _}:
            return TokenRecord(omissions.name, omissions.ignore, fields)
        case {"prompt": str(prompt), "completion": str(completion)}:
            return text_record(prompt, completion, fields, omissions)
        case {"prompt": list(prompt), "completion": list(completion)}:
            return chat_record(prompt, completion, fields, omissions)
        case {"messages": list(turns)} | {"conversations": list(turns)} if turns:
            return chat_record([], turns, fields, omissions)
        case {"instruction": str(), "output": str(output)}:
            turns = alpaca_prompt(fields, omissions.name)
            turns.append({"role": "assistant", "content": output})
            return chat_record([], turns, {**fields, "history": None}, omissions)  # the turns hold it
    return None


def _why_unreadable(raw: Any, fields: Mapping[str, Any], name: str) -> str:
    if fields.keys() >= {"chosen", "rejected"} and not _formats_of(fields):
        return f"{name} is a preference record, which is for DPO and cannot be mixed with others"
    for keys in _FORMATS.values():
        absent = [key for key in keys if key not in fields]
        if 0 < len(absent) < len(keys):
            return f'{name} has no "{absent[0]}" to go with the rest of {raw!r:.80}'
    return (
        f'{name} needs a "text", a list of "messages" or "conversations", a "prompt" and a "completion" of '
        f'one type, an "instruction" and an "output", or "input_ids", not empty, but is {raw!r:.80}'
    )


def alpaca_prompt(fields: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    """An Alpaca record's messages before its answer: the `history`, then the `instruction` and `input`."""
    instruction = fields["instruction"]
    input_text = fields.get("input", "")
    history = fields.get("history") or []
    if not isinstance(instruction, str):
        raise ValueError(f'the "instruction" of {name} must be a text, not {instruction!r:.80}')
    if not isinstance(input_text, str):
        raise ValueError(f'the "input" of {name} must be a text, not {input_text!r:.80}')
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise ValueError(f'the "history" of {name} must be a list of pairs of texts, not {history!r:.80}')

    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    last_question = "\n".join(text for text in (instruction, input_text) if text)
    messages.append({"role": "user", "content": last_question})
    return messages


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def text_record(prompt: str, completion: str, fields: Mapping[str, Any], omissions: Omissions) -> TextRecord:
    """A plain text, which has no place for any context that the record's `fields` hold."""
    _note_unused_context(fields, prompt + completion, omissions)
    return TextRecord(omissions.name, omissions.ignore, prompt, completion)


def chat_record(
    prompt: list[Any], completion: list[Any], fields: Mapping[str, Any], omissions: Omissions
) -> ChatRecord:
    """A conversation of two lists of turns. The assistant's turns in `completion` are learnt.

    `fields` are all of the record's, and may hold a system message, tools and the like.
    """
    name = omissions.name
    messages = []
    learnt_turns = []
    for index, turn in enumerate([*prompt, *completion]):
        message, is_learnt = read_turn(turn, omissions)
        messages.append(message)
        if is_learnt and index >= len(prompt):
            learnt_turns.append(index)
    if not learnt_turns:
        raise ValueError(
            f"{name} has nothing to learn: no assistant's turn, or only such as are switched off or ignored"
        )
    if messages[-1]["role"] != "assistant":
        omissions.add(TRAILING_MESSAGES, "the messages after the assistant's last turn would be left out")

    if not is_empty(fields.get("system")):
        system_message, _ = read_turn({"role": "system", "content": fields["system"]}, omissions)
        if messages[0]["role"] != "system":
            messages.insert(0, system_message)
            learnt_turns = [index + 1 for index in learnt_turns]
        elif messages[0]["content"] != system_message["content"]:
            omissions.add("system", '"system" would be left out, since the first message is a system message')
    if learnt_turns[0] == 0:
        raise ValueError(f"{name} begins with the assistant's turn, which answers nothing")

    variables = _template_variables(fields, omissions)
    used_context = ["system", "tools"]
    if "documents" in variables:
        used_context.append("documents")
    _note_unused_context(fields, _all_text(messages), omissions, used_context)
    return ChatRecord(name, omissions.ignore, messages, learnt_turns, variables)


def _template_variables(fields: Mapping[str, Any], omissions: Omissions) -> dict[str, Any]:
    description = f'the "chat_template_kwargs" of {omissions.name}'
    template_kwargs = decode_json(fields.get("chat_template_kwargs") or {}, description)
    if not isinstance(template_kwargs, Mapping):
        raise ValueError(f"{description} must be an object, not {template_kwargs!r:.80}")
    variables = without_nulls(template_kwargs)

    tools = decode_json(fields.get("tools") or [], f'the "tools" of {omissions.name}')
    if tools:
        variables["tools"] = wrap_functions(tools)
    match fields.get("documents"):
        case [dict(), *_] as documents:
            variables["documents"] = documents
    for key in omissions.ignore & {"tools", "documents"}:  # chat_template_kwargs may hold them too
        variables.pop(key, None)
    return variables


def _all_text(messages: list[dict[str, Any]]) -> str:
    """The contents of the messages, and then their reasoning."""
    texts = [text_of(message) for message in messages]
    for message in messages:
        texts += [str(message[key]) for key in REASONING if key in message]
    return "".join(texts)


def _note_unused_context(
    fields: Mapping[str, Any], record_text: str, omissions: Omissions, used_context: Collection[str] = ()
) -> None:
    """Note the fields that belong in a prompt or an answer, but that the format has no place for.

    A copy of what `record_text` says anyway is no loss. Other fields, such as an id, count for nothing.
    """
    for key in (*CONTEXT, *REASONING):
        value = fields.get(key)
        if key in used_context or is_empty(value):
            continue
        is_copy = isinstance(value, str) and without_whitespace(value) in without_whitespace(record_text)
        if not is_copy:
            omissions.add(key, f'"{key}" has no place in such a record, and would be left out')


def note_unfollowed_fields(fields: Mapping[str, Any], omissions: Omissions) -> None:
    """Note the fields that other trainers follow and zoo does not, such as images and weights."""
    for key in (*MEDIA, *UNFOLLOWED_RECORD_FIELDS):
        if not is_empty(fields.get(key)):
            omissions.add(key, f'"{key}" would be left out')
    for key in WEIGHTS:
        if not is_empty(fields.get(key)) and not is_true(fields[key]):
            omissions.add(key, f'the "{key}" of a whole record would count as 1')


def note_bad_verdicts(fields: Mapping[str, Any], omissions: Omissions) -> None:
    """Note the fields that mark the record's answer as one to avoid."""
    for key in VERDICTS:
        if is_false(fields.get(key)):
            advice = "remove such records"
            omissions.add(key, f'"{key}" marks the answer as bad, but it would be learnt as good ({advice})')
