"""Checking the samples that a caller gives to `forward_backward`, and turning them into what ranks take."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from zoo.blocks.vision.inputs import ImagePrompt
from zoo.core.prompt import Prompt
from zoo.data.documents import DOCUMENT_FIELDS, PaddedSample
from zoo.data.prefixes import prefix_token_types, require_prediction, require_unseen_targets
from zoo.data.targets import LABEL_FIELDS, checked_target_ids, labelled_targets, next_token_targets
from zoo.definition.blueprint import Blueprint
from zoo.text.prompts import PromptReader, one_row
from zoo.training.samples import Group, LossInput, Sample

_PROMPT_FIELDS = ("input_ids", "token_type_ids", "inputs_embeds")
# Fields that tokenizers, processors and collators add, and that say nothing new.
_HARMLESS_FIELD = re.compile(
    r"id|idx|index|length|special_tokens_mask|offset_mapping|overflow_to_sample_mapping|max_length_[qk]"
    r"|use_cache|mm_token_type_ids|image_sizes|num_crops|num_tiles|num_tokens|num_soft_tokens_per_\w+"
    r"|__index_level_\d+__"
)
# Such a field is harmless as one number. With a number for each token, it might mark documents.
_IDENTIFIER_FIELD = re.compile(r"\w+_id")
# The inputs of some models. A model that does not take one would read the tokens as something else.
_MODEL_INPUT_FIELD = re.compile(
    r"pixel_values\w*|(image|video)_(grid_thw|embeds)|input_(features|values)|past_key_values|decoder_input_ids"
)


@dataclass(frozen=True)
class CheckedSample:
    """One of the caller's samples, after `SampleReader.check`.

    It may stand for that sample in `forward_backward`, with the same model and the same kind of loss, and is
    then not checked again.
    """

    documents: list[Sample]
    loss_input: LossInput


class SampleReader:
    """Checks samples for one model. Each field of a sample is followed, known to be harmless, or refused.

    If `labelled`, the samples are for the default loss, and their labels say which tokens are predicted.
    Otherwise they are for a loss function, which gets their fields and the log-probs of all their tokens.
    """

    def __init__(self, prompt_reader: PromptReader, blueprint: Blueprint, labelled: bool) -> None:
        self._prompt_reader = prompt_reader
        self._blueprint = blueprint
        self._family = blueprint.family
        self._is_labelled = labelled
        self._predicts_tokens = blueprint.task.name == "generate"
        self._prompt_fields = (*_PROMPT_FIELDS, *self._family.input_keys)
        self._read_fields = (*self._prompt_fields, *DOCUMENT_FIELDS, *LABEL_FIELDS)

    def read(self, items: Iterable[Any]) -> list[Group]:
        """The groups to pack into micro-batches. Each item is a sample, or a list to keep together."""
        return [group for index, item in enumerate(items) for group in self.groups_of(item, index)]

    def group_sizes(self, item: Any) -> list[int]:
        """The tokens in each of an item's groups. This reads only what tells that, and refuses nothing."""
        try:
            if isinstance(item, list | tuple):
                return [sum(sum(_document_lengths(member)) for member in item)]
            lengths = _document_lengths(item)
        except Exception:  # `groups_of` says what is wrong with it
            return [1]
        return lengths if self._is_labelled else [sum(lengths)]

    def followed_part(self, item: Any) -> Any:
        """An unchecked item without the fields that can make no difference to the step."""
        if isinstance(item, list | tuple):
            return [self.followed_part(member) for member in item]
        if not isinstance(item, Mapping) or not self._is_labelled:
            return item
        return {key: item.get(key) for key in self._read_fields}

    def groups_of(self, item: Any, index: int) -> list[Group]:
        name = f"sample {index}"
        if not isinstance(item, list | tuple):
            sample = self.check(item, name)
            if self._is_labelled:  # the default loss does not need a sample's documents in one micro-batch
                return [Group(name, [document], index=index) for document in sample.documents]
            return [Group(name, sample.documents, inputs=[sample.loss_input], index=index)]

        if not item:
            raise ValueError(f"{name} is an empty group")
        documents = []
        loss_inputs = []
        for position, member in enumerate(item):
            sample = self.check(member, f"{name}[{position}]")
            documents += sample.documents
            loss_inputs.append(sample.loss_input)
        return [Group(name, documents, listed=True, inputs=loss_inputs, index=index)]

    def check(self, item: Any, name: str) -> CheckedSample:
        """Check one sample, and divide it into its documents. Error messages call it by `name`."""
        if isinstance(item, CheckedSample):
            return item
        if not isinstance(item, Mapping) or item.get("input_ids") is None:
            raise ValueError(f"{name} must be a dict with input_ids, not {item!r:.80}")
        fields = {key: value for key, value in item.items() if value is not None}
        self._refuse_unfollowed_fields(fields, name)
        sample = PaddedSample(fields, name, padded_length=len(one_row(fields["input_ids"], name)))

        prompts = self._prompts(sample)
        if self._predicts_tokens and any(prompt.reach for prompt in prompts):
            prompts = self._with_unseen_targets(sample, prompts)
        if "position_ids" in fields:
            self._check_positions(sample, prompts)

        if self._is_labelled:
            targets = labelled_targets(sample, self._family.vocabulary)
            loss_input = LossInput(len(targets), {})
        else:
            targets = next_token_targets(sample, self._family.vocabulary)
            loss_input = self._loss_input(item, sample)
        documents = [
            Sample(prompt, targets[span]) for prompt, span in zip(prompts, sample.spans, strict=True)
        ]
        return CheckedSample(documents, loss_input)

    def unread_fields(self, fields: Mapping[str, Any]) -> list[str]:
        """The names of the fields that hold numbers, and that only a loss function could follow."""
        unread = []
        for key, value in fields.items():
            if key in self._read_fields or not _holds_numbers(value):
                continue
            is_identifier = _IDENTIFIER_FIELD.fullmatch(str(key)) and isinstance(value, Real)
            if not is_identifier and not _HARMLESS_FIELD.fullmatch(str(key)):
                unread.append(str(key))
        return sorted(unread)

    def _refuse_unfollowed_fields(self, fields: Mapping[str, Any], name: str) -> None:
        for key in fields.keys() - self._prompt_fields:
            if _MODEL_INPUT_FIELD.fullmatch(str(key)):
                raise ValueError(f"{name} has {key}, which {self._family.architectures[0]} does not take")
        if not self._is_labelled:  # a loss function may follow any other field
            return
        unread = self.unread_fields(fields)
        if unread:
            raise ValueError(
                f"{name} has {', '.join(unread)}, which the default loss does not read; follow such fields "
                "in a loss=, or remove them"
            )

    def _prompts(self, sample: PaddedSample) -> list[Prompt]:
        """The prompt of each document."""
        name = sample.name
        inputs = {key: sample.fields[key] for key in self._prompt_fields if key in sample.fields}
        if len(sample.spans) == 1:
            inputs["attention_mask"] = sample.fields.get("attention_mask")
            return [self._prompt_reader.one(inputs, name)]

        indivisible = inputs.keys() - {"input_ids", "token_type_ids"}
        if indivisible:
            key = min(indivisible)
            raise ValueError(f"{name} has several documents and {key}; give each as its own sample")
        rows = {key: sample.row(key) for key in inputs}
        prompts = []
        for span in sample.spans:
            document_inputs = {key: row[span] for key, row in rows.items()}
            prompts.append(self._prompt_reader.one(document_inputs, name))
        return prompts

    def _with_unseen_targets(self, sample: PaddedSample, prompts: list[Prompt]) -> list[Prompt]:
        """For prompts in which some tokens see ahead, make sure that none sees what it is to predict."""
        targets = None
        if self._is_labelled:
            targets = labelled_targets(sample, self._family.vocabulary)
        else:
            with suppress(ValueError):  # a loss function's samples need no labels, or may have other kinds
                targets = labelled_targets(sample, self._family.vocabulary)

        if targets is not None:
            if "token_type_ids" not in sample.fields and getattr(self._family, "has_prefix", False):
                (prompt,) = prompts  # a sample with images is one document
                prompts = self._with_prefix_before_labels(sample, prompt, targets)
            for prompt, span in zip(prompts, sample.spans, strict=True):
                require_unseen_targets(prompt, targets[span], sample.name)
        if not self._is_labelled:
            for prompt in prompts:
                require_prediction(prompt, sample.name)
        return prompts

    def _with_prefix_before_labels(
        self, sample: PaddedSample, prompt: Prompt, targets: Tensor
    ) -> list[Prompt]:
        """The prompts of a sample that does not say where its prefix ends, with it ending at the labels."""
        assert isinstance(prompt, ImagePrompt)
        token_types = torch.ones(sample.padded_length, dtype=torch.int64, device="cpu")
        token_types[sample.kept] = token_types.new_tensor(prefix_token_types(prompt, targets))
        fields = {**sample.fields, "token_type_ids": token_types}
        return self._prompts(PaddedSample(fields, sample.name, sample.padded_length))

    def _check_positions(self, sample: PaddedSample, prompts: Sequence[Prompt]) -> None:
        """The model numbers the tokens itself, so a sample's `position_ids` must come to the same."""
        if sample.has_position_axes or any(prompt.axes for prompt in prompts):
            _check_position_axes(sample, prompts)
            return

        padding_id = getattr(self._family, "padding_id", None)  # RoBERTa counts on from this
        first_position = 0 if padding_id is None else padding_id + 1
        # Plain rotary positions matter only by their differences.
        rotaries = self._blueprint.rotaries
        may_start_anywhere = bool(rotaries) and not any(rotary.stable_length for rotary in rotaries)
        all_positions = sample.row("position_ids")
        for span in sample.spans:
            positions = all_positions[span]
            starts_rightly = may_start_anywhere or positions[0] == first_position
            if not starts_rightly or (positions.diff() != 1).any():
                raise ValueError(
                    f"the position_ids of {sample.name} must count up from {first_position} in each document"
                )

    def _loss_input(self, item: Mapping[str, Any], sample: PaddedSample) -> LossInput:
        """What a loss function gets of a sample. Its fields lose their padding, as the model's output has."""
        image_keys = set(self._family.input_keys) - {"token_type_ids", "cross_attention_mask"}
        fields = dict(item)
        for key in fields.keys() - image_keys:
            fields[key] = sample.without_padding(fields[key], may_be_per_prediction=self._predicts_tokens)

        token_count = len(sample.kept)
        target_ids = None
        if self._predicts_tokens and fields.get("target_ids") is not None:
            target_ids = checked_target_ids(
                fields["target_ids"], sample.name, token_count, self._family.vocabulary
            )
        return LossInput(token_count, fields, target_ids)


def listed_samples(samples: Any) -> list[Any]:
    if isinstance(samples, str | bytes | Mapping) or not isinstance(samples, Iterable):
        raise ValueError(f"samples must be a list of dicts with input_ids, not {samples!r:.80}")
    return list(samples)


def _document_lengths(sample: Any) -> list[int]:
    if isinstance(sample, CheckedSample):
        return [len(document.prompt.ids) for document in sample.documents]
    ids = sample["input_ids"]
    padded_length = ids.shape[-1] if hasattr(ids, "shape") else len(one_row(ids, ""))
    fields = {key: sample[key] for key in DOCUMENT_FIELDS if sample.get(key) is not None}
    if not fields:
        return [padded_length]
    if fields.keys() == {"attention_mask"}:  # as a tokenizer gives it, which is far quicker to count
        mask = one_row(fields["attention_mask"], "")
        token_count = mask.count(1)
        if token_count + mask.count(0) == padded_length:
            return [token_count]
    return [span.stop - span.start for span in PaddedSample(fields, "", padded_length).spans]


def _check_position_axes(sample: PaddedSample, prompts: Sequence[Prompt]) -> None:
    """Check `position_ids` against the time, height and width that each token has by the sample's images."""
    if sample.has_position_axes:
        rows = sample.tensor("position_ids").reshape(-1, sample.padded_length)
        stated = rows[-3:, sample.kept]  # of four rows, the first has the plain positions
    else:
        stated = sample.row("position_ids").expand(3, -1)
    expected = []
    for prompt in prompts:
        expected += [prompt.axes_at(position) for position in range(len(prompt.ids))]
    if stated.T.tolist() != expected:
        raise ValueError(f"the position_ids of {sample.name} are not those that its tokens and images have")


def _holds_numbers(value: Any) -> bool:
    """Whether a field could be meant for the loss. Texts, such as a record's source or messages, cannot."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return not isinstance(value, str | bytes | Mapping | list | tuple)
