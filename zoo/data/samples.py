"""Checking the caller's samples."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from zoo.blocks.vision.inputs import ImagePrompt
from zoo.core.prompt import Prompt
from zoo.data import documents
from zoo.data.documents import Documents, numbers
from zoo.data.prefixes import prefix_types, require_prediction, require_unseen_targets
from zoo.definition.blueprint import Blueprint
from zoo.text.prompts import PromptReader, one_row
from zoo.training.samples import MASKED, Group, LossInput, Sample

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_PROMPT_FIELDS = ("input_ids", "token_type_ids", "inputs_embeds")
_LABEL_FIELDS = ("labels", "shift_labels", *LOSS_MASKS)
# What tokenizers, processors and collators add, and that says nothing new.
_HARMLESS = re.compile(
    r"id|idx|index|length|special_tokens_mask|offset_mapping|overflow_to_sample_mapping|max_length_[qk]"
    r"|use_cache|mm_token_type_ids|image_sizes|num_crops|num_tiles|num_tokens|num_soft_tokens_per_\w+"
    r"|__index_level_\d+__"
)
_IDENTIFIER = re.compile(r"\w+_id")  # harmless as one number; one for each token might mark documents
# Inputs of other models. Without them the tokens would mean something else.
_MODEL_INPUTS = re.compile(
    r"pixel_values\w*|(image|video)_(grid_thw|embeds)|input_(features|values)|past_key_values|decoder_input_ids"
)


class SampleReader:
    """The targets are the samples' labels if `labelled`, and else all tokens but the first."""

    def __init__(self, reader: PromptReader, blueprint: Blueprint, labelled: bool) -> None:
        self.reader, self.family, self.blueprint, self.labelled = (
            reader,
            blueprint.family,
            blueprint,
            labelled,
        )
        self.prompt_fields = (*_PROMPT_FIELDS, *self.family.input_keys)

    def read(self, items: Any, may_be_empty: bool = False) -> list[Group]:
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise ValueError(f"samples must be a list of dicts with input_ids, not {items!r:.80}")
        groups = [
            replace(group, index=index)
            for index, item in enumerate(items)
            for group in self._groups(item, f"sample {index}")
        ]
        if not groups and not may_be_empty:
            raise ValueError("samples is empty")
        return groups

    def one(self, item: Any, name: str) -> tuple[list[Sample], LossInput]:
        """One of the caller's samples, as its documents and as a loss function gets it."""
        if not isinstance(item, Mapping) or item.get("input_ids") is None:
            raise ValueError(f"{name} must be a dict with input_ids, not {item!r:.80}")
        given = {key: value for key, value in item.items() if value is not None}
        self._review(given, name)
        parts = Documents(given, name, len(one_row(given["input_ids"], name)))
        prompts = self._prompts(given, name, parts)
        if any(prompt.reach for prompt in prompts) and self.blueprint.task.name == "generate":
            prompts = self._with_unseen_targets(given, name, parts, prompts)
        if "position_ids" in given:
            self._check_positions(given, name, parts, prompts)
        targets = self._targets(given, name, parts)
        samples = [Sample(prompt, targets[span]) for prompt, span in zip(prompts, parts.spans, strict=True)]
        if self.labelled:
            return samples, LossInput(len(targets), {})
        own = self._loss_fields(item, parts)
        return samples, LossInput(len(targets), own, self._target_ids(own, name, len(targets)))

    def _groups(self, item: Any, name: str) -> list[Group]:
        if not isinstance(item, list | tuple):
            samples, given = self.one(item, name)
            if self.labelled:  # nothing then keeps the documents together
                return [Group(name, [sample]) for sample in samples]
            return [Group(name, samples, inputs=[given])]
        if not item:
            raise ValueError(f"{name} is an empty group")
        read = [self.one(member, f"{name}[{place}]") for place, member in enumerate(item)]
        samples = [sample for own, _ in read for sample in own]
        return [Group(name, samples, listed=True, inputs=[given for _, given in read])]

    def unread(self, item: Mapping[str, Any]) -> list[str]:
        """The fields that hold numbers, and that only a loss function could follow."""
        unread = []
        for key, value in item.items():
            if key in (*self.prompt_fields, *documents.FIELDS, *_LABEL_FIELDS) or not _holds_numbers(value):
                continue
            is_identifier = _IDENTIFIER.fullmatch(str(key)) and isinstance(value, Real)
            if not is_identifier and not _HARMLESS.fullmatch(str(key)):
                unread.append(str(key))
        return sorted(unread)

    def _review(self, item: Mapping[str, Any], name: str) -> None:
        """Refuse each field that is neither followed, harmless, nor a loss function's own."""
        for key in item.keys() - {*self.prompt_fields}:
            if _MODEL_INPUTS.fullmatch(str(key)):
                raise ValueError(f"{name} has {key}, which {self.family.architectures[0]} does not take")
        if self.labelled and (unread := self.unread(item)):
            raise ValueError(
                f"{name} has {', '.join(unread)}, which the default loss does not read; follow such fields "
                "in a loss=, or remove them"
            )

    def _prompts(self, item: Mapping[str, Any], name: str, parts: Documents) -> list[Prompt]:
        inputs = {key: item[key] for key in self.prompt_fields if key in item}
        if len(parts.spans) == 1:
            return [self.reader.one(inputs | {"attention_mask": item.get("attention_mask")}, name)]
        if others := inputs.keys() - {"input_ids", "token_type_ids"}:
            raise ValueError(f"{name} has several documents and {min(others)}; give each as its own sample")
        rows = {key: parts.field(key) for key in inputs}
        return [self.reader.one({key: row[span] for key, row in rows.items()}, name) for span in parts.spans]

    def _with_unseen_targets(
        self, item: Mapping[str, Any], name: str, parts: Documents, prompts: list[Prompt]
    ) -> list[Prompt]:
        """Prompts in which some tokens see ahead, but none sees a label that it is to predict."""
        targets = self._stated_targets(item, name, parts)
        if targets is not None:
            if "token_type_ids" not in item and getattr(self.family, "has_prefix", False):
                (prompt,) = prompts  # it has images, and so is one document
                assert isinstance(prompt, ImagePrompt)
                types = torch.ones(parts.length, dtype=torch.int64, device="cpu")
                types[parts.kept] = types.new_tensor(prefix_types(prompt, targets))
                prompts = self._prompts({**item, "token_type_ids": types}, name, parts)
            for document, span in zip(prompts, parts.spans, strict=True):
                require_unseen_targets(document, targets[span], name)
        if not self.labelled:
            for document in prompts:
                require_prediction(document, name)
        return prompts

    def _check_positions(
        self, item: Mapping[str, Any], name: str, parts: Documents, prompts: Sequence[Prompt]
    ) -> None:
        """We number the tokens ourselves, so `position_ids` must come to the same."""
        if parts.has_axes or any(prompt.axes for prompt in prompts):
            if parts.has_axes:
                given = numbers(item, "position_ids", name).reshape(-1, parts.length)[-3:, parts.kept]
            else:
                given = parts.field("position_ids").expand(3, -1)
            own = [prompt.axes_at(place) for prompt in prompts for place in range(len(prompt.ids))]
            if given.T.tolist() != own:
                raise ValueError(f"the position_ids of {name} are not those that its tokens and images have")
            return
        # RoBERTa counts on from its padding id. Plain rotary positions matter only by their differences.
        padding_id, rotaries = getattr(self.family, "padding_id", None), self.blueprint.rotaries
        first = 0 if padding_id is None else padding_id + 1
        relative = bool(rotaries) and not any(rotary.stable_length for rotary in rotaries)
        positions = parts.field("position_ids")
        for run in (positions[span] for span in parts.spans):
            if (run.diff() != 1).any() or (run[0] != first and not relative):
                raise ValueError(f"the position_ids of {name} must count up from {first} in each document")

    def _targets(self, item: Mapping[str, Any], name: str, parts: Documents) -> Tensor:
        """As in transformers, a document's last token predicts the next one's first, unless masked."""
        if not self.labelled:
            labels = parts.field("input_ids")
            labels[labels >= self.family.vocabulary] = (
                MASKED  # an image's placeholder, which no head predicts
            )
            return _shifted(labels)
        return self._labelled_targets(item, name, parts)

    def _stated_targets(self, item: Mapping[str, Any], name: str, parts: Documents) -> Tensor | None:
        """What the labels say is predicted. Under a loss function they may be absent, or no token ids."""
        try:
            return self._labelled_targets(item, name, parts)
        except ValueError:
            if self.labelled:
                raise
            return None

    def _labelled_targets(self, item: Mapping[str, Any], name: str, parts: Documents) -> Tensor:
        if "shift_labels" in item:
            targets = self._labels(item, "shift_labels", name, parts)
        elif "labels" in item:
            targets = _shifted(self._labels(item, "labels", name, parts))
        else:
            raise ValueError(f"{name} has no labels, which the default loss needs")
        for key in item.keys() & LOSS_MASKS:
            mask = parts.field(key)
            if ((mask != 0) & (mask != 1)).any():
                raise ValueError(f"the {key} of {name} must be 0 or 1; weights need a loss=")
            targets[:-1][mask[1:] == 0] = MASKED
        return targets

    def _labels(self, item: Mapping[str, Any], key: str, name: str, parts: Documents) -> Tensor:
        try:
            given = numbers(item, key, name)
        except ValueError:
            given = None
        if given is None or given.numel() and (given.is_floating_point() or given.dtype == torch.bool):
            raise ValueError(f"the {key} of {name} must be token ids or {MASKED}, not {item[key]!r:.80}")
        labels, vocabulary = parts.field(key), self.family.vocabulary
        if len(wrong := labels[(labels != MASKED) & ((labels < 0) | (labels >= vocabulary))]):
            raise ValueError(
                f"{name} has the label {int(wrong[0])}, outside the vocabulary of {vocabulary}; "
                f"{MASKED} masks"
            )
        return labels

    def _target_ids(self, item: Mapping[str, Any], name: str, tokens: int) -> Tensor | None:
        if item.get("target_ids") is None or self.blueprint.task.name != "generate":
            return None
        ids, vocabulary = numbers(item, "target_ids", name), self.family.vocabulary
        ids = ids.reshape(0, 0) if ids.shape == (0,) else ids
        if ids.dim() != 2 or len(ids) != tokens - 1 or (ids.numel() and ids.is_floating_point()):
            raise ValueError(
                f"the target_ids of {name} must be token ids of shape [{tokens - 1}, k], a row for each "
                f"predicted token, not {ids.dtype} of shape {list(ids.shape)}"
            )
        if len(wrong := ids[(ids < 0) | (ids >= vocabulary)]):
            raise ValueError(
                f"{name} has the target id {int(wrong[0])}, outside the vocabulary of {vocabulary}"
            )
        return ids.long()

    def _loss_fields(self, item: Mapping[str, Any], parts: Documents) -> dict[str, Any]:
        """The sample's fields, in line with the `out` that has no padding."""
        images = set(self.family.input_keys) - {"token_type_ids", "cross_attention_mask"}
        predictions = self.blueprint.task.name == "generate"
        return {
            key: value if key in images else parts.unpadded(value, predictions) for key, value in item.items()
        }


def _shifted(labels: Tensor) -> Tensor:
    return torch.cat([labels[1:], labels.new_tensor([MASKED])])


def _holds_numbers(value: Any) -> bool:
    """Texts, such as a record's source or its messages, cannot be meant for the loss."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return not isinstance(value, str | bytes | Mapping | list | tuple)
