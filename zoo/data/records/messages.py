"""One turn of a record, as the message that chat templates take, and whether it is to be learnt."""

from collections.abc import Mapping
from typing import Any

from zoo.data.records.field_names import CALLS, MEDIA, REASONING, ROLES, UNFOLLOWED_TURN_FIELDS
from zoo.data.records.fields import decode_json, is_empty, is_false, is_true, without_nulls, wrap_functions
from zoo.data.records.omissions import Omissions
from zoo.text.replies.parsers import THINKING_MARKS

_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
}
# With these, other trainers say whether a turn is learnt. torchtune's `masked` says the opposite.
_SWITCHES = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_LEARNING_FIELDS = (*_SWITCHES, "masked")
_OPTIONAL_FIELDS = (*MEDIA, *REASONING, *CALLS, *UNFOLLOWED_TURN_FIELDS)
_IGNORABLE_PART_TYPES = (*MEDIA, *REASONING)


def read_turn(turn: Any, omissions: Omissions) -> tuple[dict[str, Any], bool]:
    """A turn's message, and whether it is an answer to learn.

    A content of several texts stays a list, since the chat template decides how they are joined.
    """
    whole_message = _to_message(turn, omissions.name)
    message = _without_ignored_parts(whole_message, omissions)
    role = message["role"]
    if role not in ROLES:
        omissions.add(role, f"the role {role!r:.40} is unknown, so its turns would not be learnt")
    for key in (*MEDIA, *UNFOLLOWED_TURN_FIELDS):
        if key in message:
            omissions.add(key, f'a message has "{key}", which would be left out')
    if role != "assistant":
        return message, False

    # If all that a turn said is ignored, learning what remains would teach the model to say nothing.
    is_emptied = _says_something(whole_message) and not _says_something(message)
    is_switched_on = _is_switched_on(without_nulls(turn), omissions)
    return message, is_switched_on and not is_emptied


def role_of(turn: Any) -> str | None:
    """A turn's role, under its usual name if it has one. None if the turn names no role."""
    if not isinstance(turn, Mapping):
        return None
    role = turn.get("role") or turn.get("from")
    if not isinstance(role, str):
        return None
    lowercase = role.strip().lower()
    if lowercase in ROLES:
        return lowercase
    return _ROLE_ALIASES.get(lowercase, role)


def text_of(message: Mapping[str, Any]) -> str:
    """The content of a message from `read_turn`, which is a text or a list of texts, as one text."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(content)


def _to_message(turn: Any, record_name: str) -> dict[str, Any]:
    """A turn in the format of OpenAI, ShareGPT or LLaMA-Factory, as a message with a role and a content."""
    fields = without_nulls(turn) if isinstance(turn, Mapping) else {}
    message = {}
    for key, value in fields.items():
        is_gap = key in _OPTIONAL_FIELDS and is_empty(value)
        if not is_gap and key not in _LEARNING_FIELDS:
            message[key] = value

    if "from" in message and "role" not in message:  # ShareGPT's names for the role and the content
        speaker = message.pop("from")
        message["role"] = "tool" if speaker == "observation" else speaker
        message["content"] = message.pop("value", None)
    if message.get("role") == "function_call":  # LLaMA-Factory's content is one call or a list, as JSON
        message["tool_calls"] = decode_json(message.get("content"), f"a function_call of {record_name}")
        message["content"] = ""
    if "tool_calls" in message:
        calls = decode_json(message["tool_calls"], f'the "tool_calls" of {record_name}')
        message["tool_calls"] = wrap_functions(calls)
    if message.keys() & CALLS and message.get("content") is None:
        message["content"] = ""  # OpenAI leaves it null, which many templates cannot write

    role = role_of(message)
    if role is None or message.get("content") in (None, []):
        raise ValueError(f"each message of {record_name} needs a role and a content, unlike {turn!r:.80}")
    return message | {"role": role}


def _without_ignored_parts(message: Mapping[str, Any], omissions: Omissions) -> dict[str, Any]:
    ignored_fields = omissions.ignore.intersection(_OPTIONAL_FIELDS)
    texts = _content_texts(message["content"], omissions)
    if "reasoning" in ignored_fields and message["role"] == "assistant":
        texts = [_without_reasoning(text) for text in texts]
    kept = {key: value for key, value in message.items() if key not in ignored_fields}
    kept["content"] = texts if len(texts) > 1 else "".join(texts)
    return kept


def _content_texts(content: Any, omissions: Omissions) -> list[str]:
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind in _IGNORABLE_PART_TYPES:
                omissions.add(kind, f'a content has a part of the type "{kind}", which would be left out')
            case _:
                raise ValueError(
                    f"each content in {omissions.name} must be a string or text parts, unlike {part!r:.60}"
                )
    return texts


def _without_reasoning(text: str) -> str:
    for closer in THINKING_MARKS.values():
        if closer in text:
            _, _, reply = text.partition(closer)
            return reply.lstrip()
    return text


def _says_something(message: Mapping[str, Any]) -> bool:
    return bool(message["content"] or message.keys() & {*CALLS, *REASONING})


def _is_switched_on(turn: Mapping[str, Any], omissions: Omissions) -> bool:
    """Whether the fields of an assistant's turn let it be learnt."""
    weight = turn.get("weight", 1)
    if not is_false(weight) and not is_true(weight):
        omissions.add("weight", f'the "weight" of a turn must be 0 or 1, not {weight!r:.40}')
    if is_true(turn.get("masked")):
        return False
    return not any(is_false(turn.get(key)) for key in _SWITCHES)
