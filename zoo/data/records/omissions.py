"""The parts of a record that cannot be learnt. Each is refused, unless the user lets it be left out."""

import difflib
import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

IMAGES = ("images", "image", "image_url", "image_path")
VIDEOS = ("videos", "video", "video_url")
AUDIOS = ("audios", "audio", "audio_url", "input_audio")
MEDIA = (*IMAGES, *VIDEOS, *AUDIOS)
REASONING = ("reasoning", "reasoning_content", "thinking")
# Fields of a record that change what other trainers learn, and that we do not follow.
OTHER_TRAINERS = ("chosen", "rejected", "rejected_response", "functions")
WEIGHTS = ("weight", "sample_weight", "loss_weight")
VERDICTS = ("label", "kto_tag")
# What a model is told besides the messages. Only some formats have a place for each.
CONTEXT = ("system", "system_prompt", "tools", "documents", "history", "question", "query")
# The same for a turn.
OTHER_TURN_FIELDS = ("train_detail", "loss_scale", "refusal")
CALLS = ("tool_calls", "function_call")
TOOL_ROLES = ("tool", "observation", "function", "ipython", "environment")  # templates differ in the name
ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
TRAILING_MESSAGES = "trailing_messages"

_FORMAT_FIELDS = ("text", "messages", "conversations", "input_ids", "prompt", "completion", "output", "input")
_KNOWN_NAMES = {
    *(*MEDIA, *REASONING, *OTHER_TRAINERS, *WEIGHTS, *VERDICTS, *CONTEXT, *OTHER_TURN_FIELDS, *CALLS),
    *(*ROLES, *_FORMAT_FIELDS, "instruction", "chat_template_kwargs", "content", TRAILING_MESSAGES),
}
_SYNONYMS = {name: group for group in (IMAGES, VIDEOS, AUDIOS, REASONING) for name in group}


class Omissions:
    """What one record would lose. `name` is what messages call it, and `ignore` what may be left out."""

    def __init__(self, name: str, ignore: Iterable[str] = ()) -> None:
        self.name = name
        self.ignored = {synonym for part in ignore for synonym in _SYNONYMS.get(part, (part,))}
        self._causes: dict[str, str] = {}

    def kept(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in self.ignored}

    def add(self, part: str, cause: str) -> None:
        if part not in self.ignored:
            self._causes.setdefault(part, cause)

    def refuse(self) -> None:
        """Raise for all that was added, so that one message has every name that the record needs."""
        if not self._causes:
            return
        names = json.dumps(list(self._causes), ensure_ascii=False)
        flags = " ".join(f"--ignore {shlex.quote(part)}" for part in self._causes)
        causes = "; ".join(self._causes.values())
        raise ValueError(f"{self.name}: {causes}. To train all the same, pass ignore={names} or {flags}")


def checked_names(ignore: Any, records: Iterable[Any]) -> tuple[str, ...]:
    """`ignore` as a tuple, if each name in it can mean something for `records`."""
    names = (ignore,) if isinstance(ignore, str) else ignore
    if isinstance(names, Iterable) and not isinstance(names, Mapping):
        names = tuple(names)
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"ignore must be a list of names, not {ignore!r:.80}")
    if _KNOWN_NAMES.issuperset(names):
        return names
    possible = possible_names(records)
    for name in names:
        if name not in possible:
            nearest = difflib.get_close_matches(name, possible, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"cannot ignore {name!r}, which is no field, role or part of a record{hint}")
    return names


def possible_names(records: Iterable[Any]) -> set[str]:
    """The names that every data set may ignore, and the fields and roles of these records."""
    return _KNOWN_NAMES | {name for record in records for name in _own_names(record)}


def _own_names(record: Any) -> Iterator[str]:
    if not isinstance(record, Mapping):
        return
    for key, value in record.items():
        yield str(key)
        for turn in value if isinstance(value, list) else [value]:
            if isinstance(turn, Mapping):
                yield str(turn.get("role") or turn.get("from"))
