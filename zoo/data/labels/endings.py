"""The token with which a model ends each answer. What a template writes after it is not the model's."""

from collections.abc import Callable, Collection
from typing import Any

from zoo.data.labels.template import MARK
from zoo.data.labels.turns import Turns
from zoo.data.records.omissions import CALLS, REASONING, TOOL_ROLES


class Endings:
    """How one template ends answers, as seen from the first answer that is learnt, `turn` of `turns`.

    `backend` is transformers' tokenizer, and the model stops at the tokens `stops`.
    """

    def __init__(
        self,
        backend: Any,
        encode: Callable[[str], list[int]],
        stops: Collection[int],
        turns: Turns,
        turn: int,
    ) -> None:
        self.backend = backend
        self.encode = encode
        self.stops = {*stops, backend.eos_token_id} - {None}
        self.special = {token for token, entry in backend.added_tokens_decoder.items() if entry.special}
        self.used: set[int] = set()  # the tokens that answers have ended with so far
        before = turns.messages[:turn]
        answered = [*before, {"role": "assistant", "content": MARK}]
        closing = encode(turns.template.render(answered).rpartition(MARK)[2])
        # A mark that also closes the reasoning cannot be the one that ends the turn.
        thought = answered[-1] | dict.fromkeys(REASONING, f"{MARK}0")
        after_thought = turns.template.probe([*before, thought]).partition(f"{MARK}0")[2]
        inner = encode(after_thought.rpartition(MARK)[0])
        candidates = [token for token in closing if token in self.stops]
        candidates += [token for token in closing if token in self.special and token not in inner]
        self.end_of_turn = candidates[0] if candidates else None
        self.surplus = closing[closing.index(candidates[0]) + 1 :] if candidates else []
        # GLM writes no mark of its own: an answer ends where the next role's turn begins.
        self.ends_at_next_turn = not candidates and self._next_mark(turns, answered, "user") in self.stops

    def closed(self, answer: list[int], turns: Turns, turn: int) -> tuple[list[int], int]:
        """An answer's ids, with an ending if the template writes none, and how many the model writes."""
        length = len(answer)
        if self.surplus and answer[-len(self.surplus) :] == self.surplus:
            length -= len(self.surplus)
        while length and answer[length - 1] not in self.stops and self._is_space(answer[length - 1]):
            length -= 1
        if length and self._is_ending(answer[length - 1], turns, turn):
            self.used.add(answer[length - 1])
            return answer, length
        ending = self._missing_ending(turns, turn)
        if ending is None:
            return answer, len(answer)
        self.used.add(ending)
        return [*answer, ending], len(answer) + 1

    def _is_ending(self, token: int, turns: Turns, turn: int) -> bool:
        if token in self.stops or token == self.end_of_turn:
            return True
        message = turns.messages[turn]
        if token not in self.special or self.end_of_turn is None or "tool_calls" not in message:
            return False
        # A turn with calls may have an ending of its own, as gpt-oss's has. One that ends each call is none.
        doubled = message | {"tool_calls": message["tool_calls"] * 2}
        once = self.encode(turns.template.render(turns.messages[: turn + 1]))
        twice = self.encode(turns.template.probe([*turns.messages[:turn], doubled]))
        return twice.count(token) <= once.count(token)

    def _missing_ending(self, turns: Turns, turn: int) -> int | None:
        if self.ends_at_next_turn:
            mark = self._next_mark(turns, turns.messages[: turn + 1], _next_role(turns, turn))
            if mark in self.stops or mark in self.special:
                return mark
        return self.backend.eos_token_id if self.end_of_turn is None else self.end_of_turn

    def _next_mark(self, turns: Turns, messages: list[dict[str, Any]], role: str) -> int | None:
        """The token that follows the last of `messages`, an answer, when `role` speaks next."""
        answer = messages[-1] | {"content": MARK}
        ended = turns.template.probe([*messages[:-1], answer]).rpartition(MARK)[2]
        continued = turns.template.probe([*messages[:-1], answer, {"role": role, "content": "?"}])
        following = self.encode(continued.rpartition(MARK)[2])[len(self.encode(ended)) :]
        return next((token for token in following if not self._is_space(token)), None)

    def _is_space(self, token: int) -> bool:
        return token not in self.special and not self.backend.decode([token]).strip()


def _next_role(turns: Turns, turn: int) -> str:
    """Who speaks after an answer, even if the record ends with it."""
    for message in turns.messages[turn + 1 : turn + 2]:
        if message["role"] in TOOL_ROLES:
            return message["role"]
    return "tool" if turns.messages[turn].keys() & CALLS else "user"
