"""Records as training samples: which tokens there are, and which of them are learnt."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.data.files.json_records import read_records
from zoo.data.labels.endings import Endings
from zoo.data.labels.turns import Turns
from zoo.data.records.messages import text_of
from zoo.data.records.omissions import Omissions, checked_ignore
from zoo.data.records.record import ChatRecord, Record, TextRecord, TokenRecord
from zoo.data.records.supervised import parse_record
from zoo.data.samples import SampleReader
from zoo.definition.blueprint import Blueprint
from zoo.text.prompts import CHARACTERS_IN_A_TOKEN, PromptReader, namer, one_row
from zoo.text.stop_texts import stop_list
from zoo.training.samples import MASKED

LabelledSample = dict[str, list[int]]  # `input_ids` and `labels`, as `forward_backward` takes them
# Takes a title and a total, and opens a progress bar: a function that is told how many items are done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@dataclass(frozen=True)
class LabelledRecords:
    """What `label_records` returns."""

    groups: list[list[LabelledSample]]  # the samples of each record
    # The generation config's new `eos_token_id`, if the answers end with a token at which the model does not
    # stop yet. Otherwise None.
    eos_token_id: list[int] | None

    @property
    def samples(self) -> list[LabelledSample]:
        return [sample for group in self.groups for sample in group]


def label_records(
    records: Iterable[Mapping[str, Any] | Record] | str | os.PathLike[str],
    *,
    names: Sequence[str] | None,
    ignore: Iterable[str],
    prompt_reader: PromptReader,
    blueprint: Blueprint,
    eos_token_id: int | Sequence[int] | None,
    progress: Progress,
) -> LabelledRecords:
    """Turn records, or a JSON file of them, into training samples. This is the work of `Model.samples`.

    Error messages call the records by `names`. A record that is parsed already has its own name and `ignore`.
    `eos_token_id` is that of the model's generation config.
    """
    if isinstance(records, str | os.PathLike):
        records_by_name = read_records(Path(records).expanduser())
        names = names or list(records_by_name)
        records = records_by_name.values()
    if isinstance(records, bytes | Mapping) or not isinstance(records, Iterable):
        raise ValueError(f"records must be a list of dicts, or a file, not {records!r:.80}")
    records = list(records)
    name_of = namer(names, len(records), "record")
    ignore = checked_ignore(ignore, records)

    configured_stop_ids = stop_list(eos_token_id)
    stop_ids = set(configured_stop_ids)
    if prompt_reader.has_tokenizer:
        stop_ids.update(prompt_reader.tokenizer.stop_ids)
    labeller = Labeller(prompt_reader, blueprint, stop_ids)

    groups = []
    with progress("Records", len(records)) as report:
        for index, record in enumerate(records):
            if not isinstance(record, Record):
                record = parse_record(record, name_of(index), ignore)
            groups.append(labeller.label(record))
            report(index + 1)
    if not labeller.new_stop_ids:
        return LabelledRecords(groups, eos_token_id=None)
    return LabelledRecords(groups, eos_token_id=[*configured_stop_ids, *sorted(labeller.new_stop_ids)])


class Labeller:
    """Tokenises parsed records for one model, and masks the labels of all that is not learnt.

    The model stops at `stop_ids`. `new_stop_ids` gathers the other tokens that the samples end answers with.
    """

    def __init__(self, prompt_reader: PromptReader, blueprint: Blueprint, stop_ids: Collection[int]) -> None:
        self.new_stop_ids: set[int] = set()
        self._prompt_reader = prompt_reader
        self._sample_reader = SampleReader(prompt_reader, blueprint, labelled=True)
        self._stop_ids = stop_ids
        self._endings: Endings | None = None  # probed at the first conversation

    def label(self, record: Record) -> list[LabelledSample]:
        name = record.name
        try:
            samples = self._samples_of(record)
            for sample in samples:
                self._prompt_reader.one(sample["input_ids"], name)  # checks the length and the ids
        except ValueError as error:
            message = str(error) if name in str(error) else f"{name}: {error}"
            raise ValueError(message) from None

        learnt_ids: set[int] = set()
        for sample in samples:
            learnt_ids.update(sample["labels"][1:])  # nothing predicts the first token
        learnt_ids.discard(MASKED)
        if not learnt_ids:
            raise ValueError(f"{name} has nothing to learn: every label is masked, or it is one token long")

        ending_ids = {self._eos_id}
        if self._endings is not None:
            ending_ids.update(self._endings.used_ids)
        self.new_stop_ids |= (learnt_ids & ending_ids).difference(self._stop_ids)
        return samples

    def _samples_of(self, record: Record) -> list[LabelledSample]:
        if isinstance(record, TextRecord):
            return [self._label_text(record)]
        if isinstance(record, TokenRecord):
            return self._label_tokens(record)
        assert isinstance(record, ChatRecord)
        return self._label_chat(record)

    def _label_text(self, record: TextRecord) -> LabelledSample:
        tokenizer = self._prompt_reader.tokenizer
        text = self._prompt_reader.text(record.prompt + record.completion, record.name)
        (ids,) = tokenizer.encode([text])
        prompt_ids: list[int] = []
        if record.prompt:
            (prompt_ids,) = tokenizer.encode([record.prompt])
            if prompt_ids[-1:] == ids[-1:] == [self._eos_id]:  # this tokenizer closes every text
                prompt_ids.pop()
            if ids[: len(prompt_ids)] != prompt_ids:  # the prompt's last token merged with the completion
                ids = prompt_ids + self._encode_after(record.prompt, record.completion)
        if self._eos_id is not None and ids[-1:] != [self._eos_id]:
            ids.append(self._eos_id)
        return {"input_ids": ids, "labels": [MASKED] * len(prompt_ids) + ids[len(prompt_ids) :]}

    def _label_tokens(self, record: TokenRecord) -> list[LabelledSample]:
        """A sample for each document that is packed into the record, without any padding."""
        name = record.name
        fields = dict(record.fields)
        fields.setdefault("labels", one_row(fields["input_ids"], name))
        image_keys = fields.keys() & self._prompt_reader.family.input_keys
        image_keys.discard("token_type_ids")
        if image_keys:
            raise ValueError(f"{name} has {min(image_keys)}; give such a sample to forward_backward as it is")
        omissions = Omissions(name, record.ignore)
        for key in self._sample_reader.unread_fields(fields):
            omissions.add(key, f'the default loss would leave out "{key}"')
        omissions.raise_if_any()

        samples = []
        for document in self._sample_reader.check(fields, name).documents:
            ids = document.prompt.ids
            sample = {"input_ids": ids, "labels": [MASKED, *document.targets[:-1].tolist()]}
            if document.prompt.reach:  # it begins with a prefix, whose tokens see each other
                prefix_length = len(document.prompt.reach)
                sample["token_type_ids"] = [0] * prefix_length + [1] * (len(ids) - prefix_length)
            samples.append(sample)
        return samples

    def _label_chat(self, record: ChatRecord) -> list[LabelledSample]:
        """One sample, unless the template rewrites earlier turns. Those then get samples of their own."""
        name = record.name
        reader = self._prompt_reader
        tokenizer = reader.tokenizer
        reader.text("".join(map(text_of, record.messages)), name)  # refuses a huge text before it is rendered

        # The last turn comes first, since its sample usually holds the earlier turns too.
        omissions = Omissions(name, record.ignore)
        turns = Turns(tokenizer, self._added_tokens, record, omissions)
        texts_by_turn = {turn: turns.prompt_and_answer(turn) for turn in reversed(record.learnt_turns)}
        omissions.raise_if_any()
        if self._endings is None:
            first_turn = record.learnt_turns[0]
            self._endings = Endings(tokenizer.backend, self._encode, self._stop_ids, turns, first_turn)

        samples: list[LabelledSample] = []
        for turn, (prompt_text, answer_text) in texts_by_turn.items():
            reader.text(prompt_text + answer_text, name)
            prompt_ids = reader.one(tokenizer.chat(turns.messages[:turn], **record.variables), name).ids
            answer_ids = self._encode_after(prompt_text, answer_text)
            answer_ids, learnt_length = self._endings.end_answer(answer_ids, turns, turn)
            ids = prompt_ids + answer_ids
            start = len(prompt_ids)
            end = start + learnt_length
            is_within_last_sample = samples and samples[-1]["input_ids"][:end] == ids[:end]
            if not is_within_last_sample:
                samples.append({"input_ids": ids, "labels": [MASKED] * len(ids)})
            samples[-1]["labels"][start:end] = ids[start:end]
        return samples

    def _encode_after(self, prompt: str, text: str) -> list[int]:
        """The tokens of `text` as they follow those of `prompt`, even where the two would merge at the seam.

        Tokenised on its own, a text may be given a leading space. So it is tokenised after the first lead
        that it does not merge with.
        """
        for lead in (prompt[-CHARACTERS_IN_A_TOKEN:], "\n", "0", "."):
            lead_ids = self._encode(lead)
            joined_ids = self._encode(lead + text)
            if joined_ids[: len(lead_ids)] == lead_ids:
                return joined_ids[len(lead_ids) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        backend = self._prompt_reader.tokenizer.backend
        return backend(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _added_tokens(self) -> list[str]:
        """The texts of the added tokens that the chat template writes."""
        tokenizer = self._prompt_reader.tokenizer
        template_text = tokenizer.template_text
        tokens = [entry.content for entry in tokenizer.backend.added_tokens_decoder.values()]
        return [token for token in tokens if token.strip() and token in template_text]

    @cached_property
    def _eos_id(self) -> int | None:
        if not self._prompt_reader.has_tokenizer:
            return None
        return self._prompt_reader.tokenizer.backend.eos_token_id
