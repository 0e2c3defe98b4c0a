"""The text of an assistant's turn as the model would write it, after the prompt that `model.chat` makes.

With most templates, that is the conversation's text without the prompt's. The others open the reasoning in
the prompt, or cut it out of the answer, and most of this module is about them.
"""

import re
from collections.abc import Collection, Mapping
from os.path import commonprefix
from typing import Any, NoReturn

from zoo.data.labels.template import PLACEHOLDER, Template, numbered_placeholder
from zoo.data.records.field_names import CALLS, REASONING
from zoo.data.records.fields import without_whitespace
from zoo.data.records.omissions import Omissions
from zoo.data.records.record import ChatRecord
from zoo.text.messages import Messages
from zoo.text.replies.parsers import THINKING_MARKS
from zoo.text.tokenization.tokenizer import Tokenizer

# Each tag that opens the reasoning, and the one that closes it.
_REASONING_TAGS = THINKING_MARKS | {"<|channel>thought": "<channel|>"}
_TAG = r"<[^<>]*>|\[[^\[\]]*\]"  # a pattern for any <tag> or [tag]


class Turns:
    """One record's messages under a chat template. `omissions` gathers what the template leaves out.

    `added_tokens` are the texts of the tokenizer's added tokens, which must never be cut in two.
    """

    def __init__(
        self, tokenizer: Tokenizer, added_tokens: Collection[str], record: ChatRecord, omissions: Omissions
    ) -> None:
        self.template = Template(tokenizer, record.variables)
        self.messages = self.template.adapt(record.messages)
        self._added_tokens = added_tokens
        self._omissions = omissions
        self._note_lost_parts(record.learnt_turns)

    def _note_lost_parts(self, learnt_turns: list[int]) -> None:
        last_turn = learnt_turns[-1]
        self.template.note_lost_messages(self.messages[:last_turn], self._omissions)
        self.template.note_lost_variables(self.messages[:last_turn], self._omissions)
        for turn, message in enumerate(self.messages[: last_turn + 1]):
            earlier = self.messages[:turn]
            self.template.note_lost_calls(earlier, message, self._omissions)
            if turn in learnt_turns:  # many templates drop the reasoning of earlier turns by design
                self.template.note_lost_reasoning(earlier, message, self._omissions)

    def prompt_and_answer(self, turn: int) -> tuple[str, str]:
        """The text before one of the assistant's turns, and the text that the model is to write after it."""
        earlier = self.messages[:turn]
        message = self.messages[turn]
        prompt = self.template.render(earlier, add_generation_prompt=True)
        conversation = self._render_uncut(earlier, message)
        if conversation.startswith(prompt):
            answer = conversation.removeprefix(prompt)
        else:
            answer = self._answer_after_differing_prompt(earlier, message)
        for opener, closer in _REASONING_TAGS.items():
            if prompt.rstrip().endswith(opener):
                return prompt, _after_opened_reasoning(answer, opener, closer)
        return prompt, answer

    def _answer_after_differing_prompt(self, earlier: Messages, message: Mapping[str, Any]) -> str:
        """The answer, where the prompt is not simply the start of the conversation that has this answer.

        The earlier turns may differ between the two, so only what follows them is compared. The prompt ends
        in a `header` that every answer has, and then an `opening` such as `<think>`, which this one may lack.
        """
        seam = numbered_placeholder(0)  # marks the end of the earlier turns
        last_message = {**earlier[-1], "content": earlier[-1]["content"] + seam}
        earlier = [*earlier[:-1], last_message]
        plain_message = {"role": "assistant", "content": PLACEHOLDER}
        prompt = self.template.render(earlier, add_generation_prompt=True)
        _, _, prompt_end = prompt.rpartition(seam)
        _, _, plain_turn = self.template.render([*earlier, plain_message]).rpartition(seam)
        _, _, real_turn = self._render_uncut(earlier, message).rpartition(seam)

        header = self._shared_start(prompt_end, plain_turn)
        opening = prompt_end.removeprefix(header).strip()
        if seam not in prompt or not real_turn.startswith(header):
            self._refuse_unwritable(message)
        answer = real_turn.removeprefix(header)
        if not opening or opening in _REASONING_TAGS:  # the caller sees to the known tags of reasoning
            return answer
        closer = self._closing_tag(opening)
        if closer:
            return _after_opened_reasoning(answer, opening, closer)
        if answer.lstrip().startswith(opening):
            return answer.lstrip().removeprefix(opening).lstrip()

        # The answer lacks the opening. It can follow that all the same, unless it has a rival opening.
        plain_opening, _, _ = plain_turn.removeprefix(header).partition(PLACEHOLDER)
        begins_with_same_tag = re.match(_TAG, self._shared_start(opening, answer.lstrip()))
        if plain_opening.strip() or begins_with_same_tag:
            self._refuse_unwritable(message)
        return answer

    def _refuse_unwritable(self, message: Mapping[str, Any]) -> NoReturn:
        """Raise for an answer that cannot follow its prompt, as when the prompt has closed the reasoning."""
        has_inline_reasoning = any(closer in message["content"] for closer in _REASONING_TAGS.values())
        if message.keys() & REASONING or has_inline_reasoning:
            advice = 'its "chat_template_kwargs" may need a switch such as {"enable_thinking": true}'
            self._omissions.add("reasoning", f"the chat template's prompt rules out reasoning ({advice})")
        self._omissions.raise_if_any()
        raise ValueError(
            f"{self._omissions.name}: the chat template writes the assistant's turn otherwise than its own "
            'prompt begins it, so the model could never write it; give the record as a "prompt" and a '
            '"completion" of plain text'
        )

    def _render_uncut(self, earlier: Messages, message: Mapping[str, Any]) -> str:
        """The conversation through `message`, with what the template cuts from its content put back."""
        conversation = self.template.render([*earlier, message])
        content = message["content"]
        if not content.strip():
            return conversation
        probed = self.template.probe([*earlier, {**message, "content": PLACEHOLDER}])
        if not probed:
            return conversation
        if PLACEHOLDER not in probed:
            if not message.keys() & CALLS:
                name = self._omissions.name
                raise ValueError(f"{name}: the chat template leaves out the assistant's content")
            self._omissions.add("content", 'the chat template leaves out the "content" beside a call')
            return conversation

        head, _, tail = probed.rpartition(PLACEHOLDER)  # what the template writes around the content
        whole_content = without_whitespace(content)
        if conversation.startswith(head) and conversation.endswith(tail):
            written_content = without_whitespace(conversation.removeprefix(head).removesuffix(tail))
            is_cut = written_content != whole_content and written_content in whole_content
            if not message.keys() & REASONING:
                shorter_head = _without_empty_reasoning(head, content, is_cut)
                if shorter_head:
                    return shorter_head + content + tail
            if is_cut:
                return head + content + tail
        if whole_content not in without_whitespace(conversation):
            self._omissions.add("content", 'the chat template changes the assistant\'s "content"')
        return conversation

    def _closing_tag(self, opening: str) -> str | None:
        """The tag that closes `opening`, if that is a tag and the template knows the pair."""
        closer = f"{opening[0]}/{opening[1:]}"
        is_paired = re.fullmatch(_TAG, opening) and closer in self.template.tokenizer.template_text
        return closer if is_paired else None

    def _shared_start(self, first: str, second: str) -> str:
        """How two texts begin alike. That never ends within a tag, as at the `<` of `<a>` and `</a>`."""
        length = len(commonprefix([first, second]))
        for text in (first, second):
            tokens = [token for token in self._added_tokens if token in text]
            tokens.sort(key=len, reverse=True)  # a pattern takes the first alternative that matches
            indivisible = "|".join([*map(re.escape, tokens), _TAG])
            for match in re.finditer(indivisible, text):
                if match.start() < length < match.end():
                    length = match.start()
        return first[:length]


def _without_empty_reasoning(head: str, content: str, is_cut: bool) -> str | None:
    """`head` without the empty reasoning that it ends in, if `content` brings its own. Otherwise None.

    `is_cut` tells that the template cut a part out of the content. That reasoning needs no opening tag.
    """
    for opener, closer in _REASONING_TAGS.items():
        is_opened_by_content = content.lstrip().startswith(opener)
        has_reasoning = closer in content and (is_cut or is_opened_by_content)
        if not has_reasoning or not head.rstrip().endswith(closer):
            continue
        head = head.rstrip().removesuffix(closer)
        if head.rstrip().endswith(opener):
            head = head.rstrip().removesuffix(opener)
        return head if is_opened_by_content else head + opener
    return None


def _after_opened_reasoning(answer: str, opener: str, closer: str) -> str:
    """An answer as it must follow a prompt that has opened the reasoning."""
    if answer.lstrip().startswith(opener):
        return answer.lstrip().removeprefix(opener).lstrip()
    if closer in answer:
        return answer
    # Unless the reasoning is closed, the model would learn to give its answer as a thought.
    return closer + answer
