"""Records as training samples: which tokens there are, and which of them are learnt."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.data.labels.endings import Endings
from zoo.data.labels.turns import Turns
from zoo.data.records.omissions import Omissions, checked_names
from zoo.data.records.supervised import ChatRecord, TextRecord, TokenRecord, parse_record, read_records
from zoo.data.samples import SampleReader
from zoo.definition.blueprint import Blueprint
from zoo.text.prompts import CHARACTERS_IN_A_TOKEN, PromptReader, namer, one_row
from zoo.training.samples import MASKED

Labelled = dict[str, list[int]]
# Takes a title and a total, and opens a progress bar: a function that is told how many items are done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@dataclass(frozen=True)
class LabelledRecords:
    """What `label_records` returns."""

    groups: list[list[Labelled]]  # the samples of each record
    # The generation config's new `eos_token_id`, if the answers end with a token at which the model does not
    # stop yet. Otherwise None.
    eos_token_id: list[int] | None

    @property
    def samples(self) -> list[Labelled]:
        return [sample for group in self.groups for sample in group]


def label_records(
    records: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
    *,
    names: Sequence[str] | None,
    ignore: Iterable[str],
    prompt_reader: PromptReader,
    blueprint: Blueprint,
    eos_token_id: int | Sequence[int] | None,
    progress: Progress,
) -> LabelledRecords:
    """Turn records, or a JSON file of them, into training samples. This is the work of `Model.samples`.

    Error messages call the records by `names`. `eos_token_id` is that of the model's generation config.
    """
    if isinstance(records, str | os.PathLike):
        records_by_name = read_records(Path(records).expanduser())
        names = names or list(records_by_name)
        records = records_by_name.values()
    if isinstance(records, bytes | Mapping) or not isinstance(records, Iterable):
        raise ValueError(f"records must be a list of dicts, or a file, not {records!r:.80}")
    records = list(records)
    name_of = namer(names, len(records), "record")

    configured_stop_ids = [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())
    stop_ids = set(configured_stop_ids)
    if prompt_reader.has_tokenizer:
        stop_ids.update(prompt_reader.tokenizer.stop_ids)
    sample_reader = SampleReader(prompt_reader, blueprint, labelled=True)
    labeller = Labeller(prompt_reader, sample_reader, stop_ids, checked_names(ignore, records))

    groups = []
    with progress("Records", len(records)) as report:
        for index, record in enumerate(records):
            groups.append(labeller.samples(record, name_of(index)))
            report(index + 1)
    if not labeller.taught_stops:
        return LabelledRecords(groups, eos_token_id=None)
    return LabelledRecords(groups, eos_token_id=[*configured_stop_ids, *sorted(labeller.taught_stops)])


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
