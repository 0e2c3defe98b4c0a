"""An assistant's turn as the model would write it, after the very prompt that `chat` would make."""

import re
from collections.abc import Collection, Mapping
from os.path import commonprefix
from typing import Any

from zoo.data.labels.template import MARK, Template
from zoo.data.records.fields import squeezed
from zoo.data.records.omissions import CALLS, REASONING, Omissions
from zoo.data.records.supervised import ChatRecord
from zoo.text.replies.parsers import THINKING_MARKS
from zoo.text.tokenizer import Messages, Tokenizer

_CLOSERS = THINKING_MARKS | {"<|channel>thought": "<channel|>"}
_TAG = r"<[^<>]*>|\[[^\[\]]*\]"


class Turns:
    """A record's turns as texts. `marks` are the added tokens. `omissions` gathers what is lost."""

    def __init__(
        self, tokenizer: Tokenizer, marks: Collection[str], record: ChatRecord, omissions: Omissions
    ) -> None:
        self.template = Template(tokenizer, record.variables)
        self.marks = marks
        self.messages = self.template.adapted(record.messages)
        self.omissions = omissions
        last = record.learnt[-1]
        self.template.note_lost_context(self.messages[:last], omissions)
        for turn, message in enumerate(self.messages[: last + 1]):
            self.template.note_lost_calls(self.messages[:turn], message, omissions)
            if turn in record.learnt:  # many templates drop the reasoning of earlier turns by design
                self.template.note_lost_reasoning(self.messages[:turn], message, omissions)

    def texts(self, turn: int) -> tuple[str, str]:
        """The prompt and the answer."""
        before = self.messages[:turn]
        prompt = self.template.render(before, reply=True)
        whole = self._written(before, self.messages[turn])
        if whole.startswith(prompt):
            answer = whole.removeprefix(prompt)
        else:
            answer = self._after_opening(before, self.messages[turn])
        for opener, closer in _CLOSERS.items():
            if prompt.rstrip().endswith(opener):
                return prompt, _within_reasoning(answer, opener, closer)
        return prompt, answer

    def _after_opening(self, before: Messages, message: Mapping[str, Any]) -> str:
        """The answer, where the prompt is not simply the start of the conversation with that answer.

        The earlier turns may differ between the two, so only what follows them is compared. The prompt's end
        is a `header` that every answer has, and then an `opening` such as `<think>`, which this one may lack.
        """
        seam = f"{MARK}0"
        marked = [*before[:-1], {**before[-1], "content": before[-1]["content"] + seam}]
        _, found, cue = self.template.render(marked, reply=True).rpartition(seam)
        plain = self.template.render([*marked, {"role": "assistant", "content": MARK}]).rpartition(seam)[2]
        own = self._written(marked, message).rpartition(seam)[2]
        header = self._shared_start(cue, plain)
        opening = cue.removeprefix(header).strip()
        if not found or not own.startswith(header):
            raise self._contradiction(message)
        answer = own.removeprefix(header)
        if not opening:
            return answer
        if opening in _CLOSERS:
            return answer
        if closer := self._closer(opening):
            return _within_reasoning(answer, opening, closer)
        if answer.lstrip().startswith(opening):
            return answer.lstrip().removeprefix(opening).lstrip()
        is_another_header = plain.removeprefix(header).partition(MARK)[0].strip()
        begins_alike = re.match(_TAG, self._shared_start(opening, answer.lstrip()))
        if is_another_header or begins_alike:
            raise self._contradiction(message)
        return answer

    def _contradiction(self, message: Mapping[str, Any]) -> ValueError:
        if message.keys() & REASONING or any(closer in message["content"] for closer in _CLOSERS.values()):
            advice = 'its "chat_template_kwargs" may need a switch such as {"enable_thinking": true}'
            self.omissions.add("reasoning", f"the chat template's prompt rules out reasoning ({advice})")
        self.omissions.refuse()
        return ValueError(
            f"{self.omissions.name}: the chat template writes the assistant's turn otherwise than its own "
            'prompt begins it, so the model could never write it; give the record as a "prompt" and a '
            '"completion" of plain text'
        )

    def _written(self, before: Messages, message: Mapping[str, Any]) -> str:
        """The conversation up to a turn, with any part of its content that the template cuts put back."""
        whole = self.template.render([*before, message])
        content = message["content"]
        marked = self.template.probe([*before, {**message, "content": MARK}]) if content.strip() else ""
        if not marked:
            return whole
        head, mark, tail = marked.rpartition(MARK)
        if not mark and not message.keys() & CALLS:
            name = self.omissions.name
            raise ValueError(f"{name}: the chat template leaves out the assistant's content")
        if not mark:
            self.omissions.add("content", 'the chat template leaves out the "content" beside a call')
            return whole
        if whole.startswith(head) and whole.endswith(tail):
            kept = squeezed(whole[len(head) :].removesuffix(tail))
            is_cut = kept != squeezed(content) and kept in squeezed(content)
            if not message.keys() & REASONING and (
                bare := self._without_empty_reasoning(head, content, is_cut)
            ):
                return bare + content + tail
            if is_cut:
                return head + content + tail
        if squeezed(content) not in squeezed(whole):
            self.omissions.add("content", 'the chat template changes the assistant\'s "content"')
        return whole

    def _without_empty_reasoning(self, head: str, content: str, is_cut: bool) -> str | None:
        """`head` without the empty reasoning that it ends in, if `content` brings its own."""
        for opener, closer in _CLOSERS.items():
            has_own = closer in content and (is_cut or content.lstrip().startswith(opener))
            if has_own and head.rstrip().endswith(closer):
                bare = head.rstrip().removesuffix(closer)
                if bare.rstrip().endswith(opener):
                    bare = bare.rstrip().removesuffix(opener)
                return bare if content.lstrip().startswith(opener) else bare + opener
        return None

    def _closer(self, opening: str) -> str | None:
        """The template's closing tag for `opening`, if it has one."""
        closer = f"{opening[0]}/{opening[1:]}"
        is_paired = re.fullmatch(_TAG, opening) and closer in self.template.tokenizer.template_text
        return closer if is_paired else None

    def _shared_start(self, first: str, second: str) -> str:
        """How two texts begin alike. Never half of a mark, such as the `<` of `<think>` and `</think>`."""
        length = len(commonprefix([first, second]))
        for text in (first, second):
            marks = sorted((mark for mark in self.marks if mark in text), key=len, reverse=True)
            for found in re.finditer("|".join([*map(re.escape, marks), _TAG]), text):
                if found.start() < length < found.end():
                    length = found.start()
        return first[:length]


def _within_reasoning(answer: str, opener: str, closer: str) -> str:
    """What follows a prompt that has opened the reasoning."""
    if answer.lstrip().startswith(opener):
        return answer.lstrip().removeprefix(opener).lstrip()
    # Unless the reasoning is closed, the model would learn to give its answer as a thought.
    return answer if closer in answer else closer + answer
