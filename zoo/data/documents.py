"""Where a sample's padding lies, and where the documents that are packed into it begin."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

# The fields with which collators and other trainers mark padding and documents.
DOCUMENT_FIELDS = (
    "attention_mask",
    "position_ids",
    "seq_idx",
    "seq_lengths",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "cu_seqlens",
)


def field_tensor(value: Any, key: str, name: str) -> Tensor:
    """The `value` of the field `key` of the sample `name`, as a tensor on the CPU."""
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the {key} of {name} must be whole numbers, not {value!r:.80}") from None


class PaddedSample:
    """One of the caller's samples, which may have padding and may hold several documents.

    `fields` are those of the caller's dict, and `name` is what error messages call it.
    """

    def __init__(self, fields: Mapping[str, Any], name: str, padded_length: int) -> None:
        self.fields = fields
        self.name = name
        self.padded_length = padded_length
        self.kept = torch.arange(padded_length, device="cpu")  # the positions that are not padding
        if "attention_mask" in fields:
            self.kept = self.kept[self._padded_row("attention_mask") != 0]
        edges = [0, *self._document_starts(), len(self.kept)]
        self.spans = [slice(start, stop) for start, stop in pairwise(edges)]  # each document's kept tokens

    def tensor(self, key: str) -> Tensor:
        return field_tensor(self.fields[key], key, self.name)

    def row(self, key: str) -> Tensor:
        """A copy of a field that has a whole number for each token, without the padding."""
        return self._padded_row(key)[self.kept]

    def _padded_row(self, key: str) -> Tensor:
        values = self.tensor(key)
        length = self.padded_length
        if values.shape not in ((length,), (1, length)):
            raise ValueError(f"{self.name} has {length} tokens, but {key} of shape {list(values.shape)}")
        if (values != values.long()).any():
            raise ValueError(f"the {key} of {self.name} must be whole numbers, not {self.fields[key]!r:.80}")
        return values.flatten().long()

    @property
    def has_position_axes(self) -> bool:
        """Whether `position_ids` has several rows, as for a model that places images in time and space."""
        return self.tensor("position_ids").numel() in (3 * self.padded_length, 4 * self.padded_length)

    def _document_starts(self) -> list[int]:
        """Where each document after the first begins, among the kept tokens.

        Several fields can tell that. All of those that show more than one document must agree.
        """
        starts_by_key = {}
        for key in DOCUMENT_FIELDS:
            if key in self.fields:
                starts = self._starts_according_to(key)
                if starts:
                    starts_by_key[key] = starts
        for key, other in pairwise(starts_by_key):
            if starts_by_key[key] != starts_by_key[other]:
                raise ValueError(
                    f"the {key} and the {other} of {self.name} divide it into different documents"
                )
        return next(iter(starts_by_key.values()), [])

    def _starts_according_to(self, key: str) -> list[int]:
        if key == "position_ids":
            if self.has_position_axes:
                return []
            is_last_of_document = self.row(key).diff() <= 0
        elif key in ("attention_mask", "seq_idx"):  # LLaMA-Factory numbers the documents in its mask
            is_last_of_document = self.row(key).diff() != 0
        else:
            is_last_of_document = self._document_numbers(key).diff() != 0
        return (is_last_of_document.nonzero().flatten() + 1).tolist()

    def _document_numbers(self, key: str) -> Tensor:
        """Each kept token's document, from a field of lengths or of their running sums.

        The lengths may count the padding, or not.
        """
        ends = self.tensor(key).flatten()
        if key == "seq_lengths":
            ends = ends.cumsum(0)
        is_ascending = len(ends) > 0 and not (ends.diff() < 0).any()
        if not is_ascending or int(ends[-1]) not in (self.padded_length, len(self.kept)):
            raise ValueError(f"the {key} of {self.name} do not add up to its {self.padded_length} tokens")
        counts_padding = ends[-1] == self.padded_length
        positions = self.kept if counts_padding else torch.arange(len(self.kept), device="cpu")
        return torch.bucketize(positions, ends, right=True)

    def without_padding(self, value: Any, may_be_per_prediction: bool) -> Any:
        """A value of any type without its padding, if it has an entry for each token. Others stay the same.

        If `may_be_per_prediction`, a value with an entry for each token but the first loses its padding too.
        """
        if len(self.kept) == self.padded_length:
            return value
        kept_by_length = {self.padded_length: self.kept.tolist()}
        if may_be_per_prediction:
            kept_by_length[self.padded_length - 1] = (self.kept[1:] - 1).tolist()
        return _select(value, kept_by_length)


def _select(value: Any, kept_by_length: Mapping[int, list[int]]) -> Any:
    """The entries that are kept of a list, tuple, array or tensor of its length. A batch of one stays one."""
    if isinstance(value, list | tuple):
        sequence_type = list if isinstance(value, list) else tuple
        if len(value) == 1 and isinstance(value[0], list | tuple):
            return sequence_type([_select(value[0], kept_by_length)])
        if len(value) in kept_by_length:
            return sequence_type(value[index] for index in kept_by_length[len(value)])
        return value

    shape: Sequence[int] = getattr(value, "shape", ())
    if len(shape) > 1 and shape[0] == 1 and shape[1] in kept_by_length:
        return value[:, kept_by_length[shape[1]]]
    if shape and shape[0] in kept_by_length:
        return value[kept_by_length[shape[0]]]
    return value
