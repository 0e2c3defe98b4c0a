"""A record's turns as the messages that chat templates take, and whether each is to be learnt."""

from collections.abc import Mapping
from typing import Any

from zoo.data.records.fields import decoded, filled, functions, is_empty, is_no, is_yes
from zoo.data.records.omissions import CALLS, MEDIA, OTHER_TURN_FIELDS, REASONING, ROLES, Omissions
from zoo.text.replies.parsers import THINKING_MARKS

_ROLE_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
# With these, other trainers say whether a turn is learnt. torchtune's `masked` says the opposite.
_SWITCHES = ("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_LEARNING_FIELDS = ("weight", "masked", *_SWITCHES)
_OPTIONAL_FIELDS = (*MEDIA, *REASONING, *CALLS, *OTHER_TURN_FIELDS)
_PART_NAMES = (*MEDIA, *REASONING)


def read_turn(turn: Any, omissions: Omissions) -> tuple[dict[str, Any], bool]:
    """The message, and whether it is an answer to learn. A content of several texts stays a list."""
    whole = _message(turn, omissions.name)
    message = _without_ignored(whole, omissions)
    if message["role"] not in ROLES:
        role = message["role"]
        omissions.add(role, f"the role {role!r:.40} is unknown, so its turns would not be learnt")
    for key in (*MEDIA, *OTHER_TURN_FIELDS):
        if key in message:
            omissions.add(key, f'a message has "{key}", which would be left out')
    if message["role"] != "assistant":
        return message, False
    # If all that a turn said is ignored, learning what remains would teach the model to say nothing.
    is_emptied = _says_something(whole) and not _says_something(message)
    return message, _is_learnt(filled(turn), omissions) and not is_emptied


def role_of(turn: Any) -> str | None:
    role = (turn.get("role") or turn.get("from")) if isinstance(turn, Mapping) else None
    if not isinstance(role, str):
        return None
    usual = role.strip().lower()
    if usual == "function_call":
        return "assistant"
    return usual if usual in ROLES else _ROLE_NAMES.get(usual, role)


def _message(turn: Any, name: str) -> dict[str, Any]:
    given = filled(turn) if isinstance(turn, Mapping) else {}
    message = {
        key: value
        for key, value in given.items()
        if key not in _LEARNING_FIELDS and not (key in _OPTIONAL_FIELDS and is_empty(value))
    }
    if "from" in message and "role" not in message:  # ShareGPT's
        role = message.pop("from")
        message["role"] = "tool" if role == "observation" else role
        message["content"] = message.pop("value", None)
    if message.get("role") == "function_call":  # LLaMA-Factory's: one call or a list, as a JSON text
        message["tool_calls"] = decoded(message.get("content"), f"a function_call of {name}")
        message["content"] = ""
    if "tool_calls" in message:
        message["tool_calls"] = functions(decoded(message["tool_calls"], f'the "tool_calls" of {name}'))
    if message.keys() & CALLS and message.get("content") is None:
        message["content"] = ""  # OpenAI's is null, which many templates cannot write
    role = role_of(message)
    if role is None or message.get("content") in (None, []):
        raise ValueError(f"each message of {name} needs a role and a content, unlike {turn!r:.80}")
    return message | {"role": role}


def _without_ignored(message: Mapping[str, Any], omissions: Omissions) -> dict[str, Any]:
    ignored = omissions.ignored.intersection(_OPTIONAL_FIELDS)
    texts = _texts(message["content"], omissions)
    if "reasoning" in ignored and message["role"] == "assistant":
        texts = [_without_reasoning(text) for text in texts]
    kept = {key: value for key, value in message.items() if key not in ignored}
    return kept | {"content": texts if len(texts) > 1 else "".join(texts)}


def _texts(content: Any, omissions: Omissions) -> list[str]:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind in _PART_NAMES:
                omissions.add(kind, f'a content has a part of the type "{kind}", which would be left out')
            case _:
                raise ValueError(
                    f"each content in {omissions.name} must be a string or text parts, unlike {part!r:.60}"
                )
    return texts


def _without_reasoning(text: str) -> str:
    for closer in THINKING_MARKS.values():
        if closer in text:
            return text.partition(closer)[2].lstrip()
    return text


def _says_something(message: Mapping[str, Any]) -> bool:
    return bool(message["content"] or message.keys() & {*CALLS, *REASONING})


def _is_learnt(turn: Mapping[str, Any], omissions: Omissions) -> bool:
    weight = turn.get("weight", 1)
    if not is_no(weight) and not is_yes(weight):
        omissions.add("weight", f'the "weight" of a turn must be 0 or 1, not {weight!r:.40}')
    is_switched_off = any(is_no(turn.get(key)) for key in ("weight", *_SWITCHES))
    return not is_switched_off and not is_yes(turn.get("masked"))
