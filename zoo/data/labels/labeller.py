"""Records as training samples: which tokens there are, and which of them are learnt."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

from zoo.data.labels.endings import Endings
from zoo.data.labels.turns import Turns
from zoo.data.records.omissions import Omissions
from zoo.data.records.record import ChatRecord, TextRecord, TokenRecord, parse_record
from zoo.data.samples import SampleReader
from zoo.text.prompts import CHARACTERS_IN_A_TOKEN, PromptReader, one_row
from zoo.training.samples import MASKED

Labelled = dict[str, list[int]]


class Labeller:
    """The model stops at the tokens `stops`. `taught_stops` gathers the others that answers end with."""

    def __init__(
        self, reader: PromptReader, samples: SampleReader, stops: Collection[int], ignore: Collection[str]
    ) -> None:
        self.reader = reader
        self.sample_reader = samples
        self.stops = stops
        self.ignore = ignore
        self.taught_stops: set[int] = set()
        self._endings: Endings | None = None

    def samples(self, record: Any, name: str) -> list[Labelled]:
        omissions = Omissions(name, self.ignore)
        try:
            match parse_record(record, omissions):
                case TextRecord(prompt, completion):
                    samples = [self._text(prompt, completion, name)]
                case TokenRecord(fields):
                    samples = self._tokens(dict(fields), omissions)
                case chat:
                    samples = self._chat(chat, omissions)
            for sample in samples:
                self.reader.one(sample["input_ids"], name)
        except ValueError as error:
            raise ValueError(str(error) if name in str(error) else f"{name}: {error}") from None
        learnt = {label for sample in samples for label in sample["labels"][1:]} - {MASKED}
        if not learnt:
            raise ValueError(f"{name} has nothing to learn: every label is masked, or it is one token long")
        endings = self._endings.used if self._endings else ()
        self.taught_stops |= learnt & {self._eos, *endings}.difference(self.stops)
        return samples

    def _text(self, prompt: str, completion: str, name: str) -> Labelled:
        tokenizer = self.reader.tokenizer
        (ids,) = tokenizer.encode([self.reader.text(prompt + completion, name)])
        start = 0
        if prompt:
            (given,) = tokenizer.encode([prompt])
            if given[-1:] == ids[-1:] == [self._eos]:  # the tokenizer closes every text
                given.pop()
            if ids[: len(given)] != given:
                ids = given + self._continuation(prompt, completion)
            start = len(given)
        if self._eos is not None and ids[-1:] != [self._eos]:
            ids.append(self._eos)
        return {"input_ids": ids, "labels": [MASKED] * start + ids[start:]}

    def _tokens(self, fields: dict[str, Any], omissions: Omissions) -> list[Labelled]:
        name = omissions.name
        fields.setdefault("labels", one_row(fields["input_ids"], name))
        if images := sorted(fields.keys() & {*self.reader.family.input_keys} - {"token_type_ids"}):
            raise ValueError(f"{name} has {images[0]}; give such a sample to forward_backward as it is")
        for key in self.sample_reader.unread(fields):
            omissions.add(key, f'the default loss would leave out "{key}"')
        omissions.refuse()
        documents, _ = self.sample_reader.one(fields, name)
        samples = []
        for document in documents:
            ids = document.prompt.ids
            samples.append({"input_ids": ids, "labels": [MASKED, *document.targets[:-1].tolist()]})
            if prefix := len(document.prompt.reach or ()):
                samples[-1]["token_type_ids"] = [0] * prefix + [1] * (len(ids) - prefix)
        return samples

    def _chat(self, record: ChatRecord, omissions: Omissions) -> list[Labelled]:
        """One sample, unless the template rewrites earlier turns. Those then get samples of their own."""
        name = omissions.name
        tokenizer = self.reader.tokenizer
        self.reader.text("".join("".join(message["content"]) for message in record.messages), name)
        turns = Turns(tokenizer, self._marks, record, omissions)
        texts = {turn: turns.texts(turn) for turn in reversed(record.learnt)}
        omissions.refuse()
        if self._endings is None:
            self._endings = Endings(tokenizer.backend, self._encode, self.stops, turns, record.learnt[0])
        samples: list[Labelled] = []
        for turn, (prompt_text, answer_text) in texts.items():
            self.reader.text(prompt_text + answer_text, name)
            prompt = self.reader.one(tokenizer.chat(turns.messages[:turn], **record.variables), name).ids
            answer, length = self._endings.closed(self._continuation(prompt_text, answer_text), turns, turn)
            ids = prompt + answer
            end = len(prompt) + length
            if not samples or samples[-1]["input_ids"][:end] != ids[:end]:
                samples.append({"input_ids": ids, "labels": [MASKED] * len(ids)})
            samples[-1]["labels"][len(prompt) : end] = answer[:length]
        return samples

    def _continuation(self, prompt: str, text: str) -> list[int]:
        """The tokens of `text` after those of `prompt`, even where the two would merge into one token.

        On its own, a text may be given a leading space. So it is read after another that it stays apart from.
        """
        for lead in (prompt[-CHARACTERS_IN_A_TOKEN:], "\n", "0", "."):
            before, joined = self._encode(lead), self._encode(lead + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self.reader.tokenizer.backend(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _marks(self) -> list[str]:
        """The added tokens that the chat template writes."""
        tokenizer = self.reader.tokenizer
        added = (entry.content for entry in tokenizer.backend.added_tokens_decoder.values())
        source = tokenizer.template_text
        return [mark for mark in added if mark.strip() and mark in source]

    @cached_property
    def _eos(self) -> int | None:
        return self.reader.tokenizer.backend.eos_token_id if self.reader.has_tokenizer else None


def marked_text(sample: Mapping[str, Any], reader: PromptReader) -> str:
    ids, labels = (one_row(sample[key], f"the sample's {key}") for key in ("input_ids", "labels"))
    learnt = [False, *(label != MASKED for label in labels[1:])]  # nothing predicts the first token
    pieces, text, stop = [], "", 0
    for is_learnt, run in groupby(learnt):
        stop += len(list(run))
        # From the start each time, since a token's text depends on those before it.
        earlier, text = text, _decoded(ids[:stop], reader)
        piece = text[len(commonprefix([earlier, text])) :]
        pieces.append(f"⟦{piece}⟧" if is_learnt else piece)
    return "".join(pieces)


def _decoded(ids: list[int], reader: PromptReader) -> str:
    if not reader.has_tokenizer:
        return " ".join(map(str, ids))
    return reader.tokenizer.backend.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def stop_list(value: int | Sequence[int] | None) -> list[int]:
    """A generation config's `eos_token_id`."""
    return [value] if isinstance(value, int) else list(value or ())
