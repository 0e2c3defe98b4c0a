"""The token with which a model ends each answer. What a template writes after it is not learnt."""

from collections.abc import Callable, Collection
from typing import Any

from zoo.data.labels.template import PLACEHOLDER, Template, numbered_placeholder
from zoo.data.labels.turns import Turns
from zoo.data.records.field_names import CALLS, REASONING, TOOL_ROLES


class Endings:
    """How a chat template ends answers. This is probed once, at the assistant's `turn` among `turns`.

    `backend` is transformers' tokenizer, `encode` tokenises a text without adding special tokens, and the
    model stops at `stop_ids`.
    """

    def __init__(
        self,
        backend: Any,
        encode: Callable[[str], list[int]],
        stop_ids: Collection[int],
        turns: Turns,
        turn: int,
    ) -> None:
        self._backend = backend
        self._encode = encode
        self._stop_ids = {*stop_ids, backend.eos_token_id} - {None}
        self._special_ids = {token for token, entry in backend.added_tokens_decoder.items() if entry.special}
        self.used_ids: set[int] = set()  # the tokens that answers have ended with so far

        conversation = [*turns.messages[:turn], {"role": "assistant", "content": PLACEHOLDER}]
        closing_ids = self._ids_after_placeholder(turns.template.render(conversation))
        self._end_of_turn = self._find_end_of_turn(closing_ids, turns.template, conversation)
        self._ids_after_end: list[int] = []  # what the template writes after that token, such as a line break
        self._ends_at_next_turn = False
        if self._end_of_turn is not None:
            self._ids_after_end = closing_ids[closing_ids.index(self._end_of_turn) + 1 :]
        else:
            # GLM writes no token of its own for this: an answer ends where the next role's turn begins.
            next_token = self._first_token_of_next_turn(turns.template, conversation, "user")
            self._ends_at_next_turn = next_token in self._stop_ids

    def _find_end_of_turn(
        self, closing_ids: list[int], template: Template, conversation: list[dict[str, Any]]
    ) -> int | None:
        """Among the tokens that follow the last content of `conversation`, the one that ends the turn."""
        for token in closing_ids:
            if token in self._stop_ids:
                return token

        # Otherwise it is a special token. One that also closes the reasoning cannot be it.
        reasoning = numbered_placeholder(0)
        reasoned_answer = conversation[-1] | dict.fromkeys(REASONING, reasoning)
        _, _, after_reasoning = template.probe([*conversation[:-1], reasoned_answer]).partition(reasoning)
        before_content, _, _ = after_reasoning.rpartition(PLACEHOLDER)
        reasoning_closing_ids = self._encode(before_content)
        for token in closing_ids:
            if token in self._special_ids and token not in reasoning_closing_ids:
                return token
        return None

    def end_answer(self, answer: list[int], turns: Turns, turn: int) -> tuple[list[int], int]:
        """An answer's ids, with an ending if the template writes none, and how many of them are learnt."""
        length = len(answer)
        if self._ids_after_end and answer[-len(self._ids_after_end) :] == self._ids_after_end:
            length -= len(self._ids_after_end)
        while length and answer[length - 1] not in self._stop_ids and self._is_space(answer[length - 1]):
            length -= 1
        if length and self._is_ending(answer[length - 1], turns, turn):
            self.used_ids.add(answer[length - 1])
            return answer, length

        ending = self._missing_ending(turns, turn)
        if ending is not None:
            self.used_ids.add(ending)
            answer = [*answer, ending]
        return answer, len(answer)

    def _is_ending(self, token: int, turns: Turns, turn: int) -> bool:
        if token in self._stop_ids or token == self._end_of_turn:
            return True
        message = turns.messages[turn]
        if token not in self._special_ids or self._end_of_turn is None or "tool_calls" not in message:
            return False
        # A turn with calls may have an ending of its own, as gpt-oss's has. But a token that comes more often
        # when the calls are doubled ends each call, and not the turn.
        earlier = turns.messages[:turn]
        doubled_message = message | {"tool_calls": message["tool_calls"] * 2}
        ids = self._encode(turns.template.render([*earlier, message]))
        doubled_ids = self._encode(turns.template.probe([*earlier, doubled_message]))
        return doubled_ids.count(token) <= ids.count(token)

    def _missing_ending(self, turns: Turns, turn: int) -> int | None:
        """The token to add to an answer for which the template wrote no ending."""
        if self._end_of_turn is not None:
            return self._end_of_turn
        if self._ends_at_next_turn:
            conversation = turns.messages[: turn + 1]
            token = self._first_token_of_next_turn(turns.template, conversation, _next_role(turns, turn))
            if token in self._stop_ids or token in self._special_ids:
                return token
        return self._backend.eos_token_id

    def _first_token_of_next_turn(
        self, template: Template, conversation: list[dict[str, Any]], role: str
    ) -> int | None:
        """The token that follows `conversation`, which ends in an answer, when `role` speaks next."""
        answered = [*conversation[:-1], conversation[-1] | {"content": PLACEHOLDER}]
        continued = [*answered, {"role": role, "content": "?"}]
        closing_ids = self._ids_after_placeholder(template.probe(answered))
        continued_ids = self._ids_after_placeholder(template.probe(continued))
        for token in continued_ids[len(closing_ids) :]:
            if not self._is_space(token):
                return token
        return None

    def _ids_after_placeholder(self, text: str) -> list[int]:
        _, _, rest = text.rpartition(PLACEHOLDER)
        return self._encode(rest)

    def _is_space(self, token: int) -> bool:
        return token not in self._special_ids and not self._backend.decode([token]).strip()


def _next_role(turns: Turns, turn: int) -> str:
    """Who speaks after an answer, even if the record ends with it."""
    if turn + 1 < len(turns.messages):
        role = turns.messages[turn + 1]["role"]
        if role in TOOL_ROLES:
            return role
    return "tool" if turns.messages[turn].keys() & CALLS else "user"
