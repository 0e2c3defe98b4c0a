"""The token that each position of a sample is to predict.

As in transformers, the last token of a document predicts the first of the next, unless that label is masked.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.data.documents import PaddedSample, field_tensor
from zoo.training.samples import MASKED

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
LABEL_FIELDS = ("labels", "shift_labels", *_LOSS_MASKS)


def next_token_targets(sample: PaddedSample, vocabulary: int) -> Tensor:
    """The targets for a loss function: each token predicts the next one."""
    labels = sample.row("input_ids")
    labels[labels >= vocabulary] = MASKED  # an image's placeholder, which no head predicts
    return _shift_left(labels)


def labelled_targets(sample: PaddedSample, vocabulary: int) -> Tensor:
    """The targets for the default loss, from the sample's labels and loss masks."""
    if "shift_labels" in sample.fields:
        targets = _checked_labels(sample, "shift_labels", vocabulary)
    elif "labels" in sample.fields:
        targets = _shift_left(_checked_labels(sample, "labels", vocabulary))
    else:
        raise ValueError(f"{sample.name} has no labels, which the default loss needs")
    for key in sample.fields.keys() & _LOSS_MASKS:
        mask = sample.row(key)
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError(f"the {key} of {sample.name} must be 0 or 1; weights need a loss=")
        targets[:-1][mask[1:] == 0] = MASKED  # a mask is on the predicted token, so it is shifted too
    return targets


def checked_target_ids(value: Any, name: str, token_count: int, vocabulary: int) -> Tensor:
    """A sample's `target_ids`: for each predicted token, the ids whose log-probs a loss function wants."""
    ids = field_tensor(value, "target_ids", name)
    if ids.shape == (0,):  # a sample of one token predicts nothing
        ids = ids.reshape(0, 0)
    has_right_shape = ids.dim() == 2 and len(ids) == token_count - 1
    if not has_right_shape or (ids.numel() and ids.is_floating_point()):
        raise ValueError(
            f"the target_ids of {name} must be token ids of shape [{token_count - 1}, k], a row for each "
            f"predicted token, not {ids.dtype} of shape {list(ids.shape)}"
        )
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise ValueError(
            f"{name} has the target id {int(outside[0])}, outside the vocabulary of {vocabulary}"
        )
    return ids.long()


def _checked_labels(sample: PaddedSample, key: str, vocabulary: int) -> Tensor:
    if not _holds_integers(sample, key):
        raise ValueError(
            f"the {key} of {sample.name} must be token ids or {MASKED}, not {sample.fields[key]!r:.80}"
        )
    labels = sample.row(key)
    outside = labels[(labels != MASKED) & ((labels < 0) | (labels >= vocabulary))]
    if len(outside):
        raise ValueError(
            f"{sample.name} has the label {int(outside[0])}, outside the vocabulary of {vocabulary}; "
            f"{MASKED} masks"
        )
    return labels


def _holds_integers(sample: PaddedSample, key: str) -> bool:
    try:
        values = sample.tensor(key)
    except ValueError:
        return False
    if values.numel() == 0:  # torch gives an empty list a float dtype
        return True
    return not values.is_floating_point() and values.dtype != torch.bool


def _shift_left(labels: Tensor) -> Tensor:
    return torch.cat([labels[1:], labels.new_tensor([MASKED])])
