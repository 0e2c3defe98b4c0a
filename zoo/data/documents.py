"""Where a sample's padding lies, and where the documents that are packed into it begin."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

FIELDS = (
    *("attention_mask", "position_ids", "seq_idx", "seq_lengths"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"),
)


def numbers(item: Mapping[str, Any], key: str, name: str) -> Tensor:
    """A field as a tensor on the CPU."""
    try:
        return torch.as_tensor(item[key], device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the {key} of {name} must be whole numbers, not {item[key]!r:.80}") from None


def per_token(item: Mapping[str, Any], key: str, name: str, length: int) -> Tensor:
    """A field with a whole number for each of the `length` tokens, padding included."""
    values = numbers(item, key, name)
    if values.shape not in ((length,), (1, length)):
        raise ValueError(f"{name} has {length} tokens, but {key} of shape {list(values.shape)}")
    if (values != values.long()).any():
        raise ValueError(f"the {key} of {name} must be whole numbers, not {item[key]!r:.80}")
    return values.flatten().long()


class Documents:
    """Of a sample of `length` tokens. `kept` are the places that are no padding; `spans` divide them."""

    def __init__(self, item: Mapping[str, Any], name: str, length: int) -> None:
        self.item, self.name, self.length = item, name, length
        self.kept = torch.arange(length, device="cpu")
        if "attention_mask" in item:
            self.kept = self.kept[per_token(item, "attention_mask", name, length) != 0]
        stated = {key: starts for key in FIELDS if key in item and (starts := self._starts(key))}
        for (key, starts), (other, others) in pairwise(stated.items()):
            if starts != others:
                raise ValueError(f"the {key} and the {other} of {name} divide it into different documents")
        edges = [0, *next(iter(stated.values()), []), len(self.kept)]
        self.spans = [slice(start, stop) for start, stop in pairwise(edges)]

    @property
    def has_axes(self) -> bool:
        """Whether `position_ids` has several rows, as for a model that places images in time and space."""
        return numbers(self.item, "position_ids", self.name).numel() in (3 * self.length, 4 * self.length)

    def field(self, key: str) -> Tensor:
        """A field with a number for each token, without the padding."""
        return per_token(self.item, key, self.name, self.length)[self.kept]

    def _starts(self, key: str) -> list[int]:
        """Where, among the kept tokens, each document after the first begins according to one field."""
        if key == "position_ids":
            starts = torch.zeros(0, device="cpu") if self.has_axes else self.field(key).diff() <= 0
        elif key in ("attention_mask", "seq_idx"):  # LLaMA-Factory numbers the documents in its mask
            starts = self.field(key).diff() != 0
        else:
            edges = numbers(self.item, key, self.name).flatten()
            edges = edges.cumsum(0) if key == "seq_lengths" else edges
            if (
                not len(edges)
                or (edges.diff() < 0).any()
                or int(edges[-1]) not in (self.length, len(self.kept))
            ):
                raise ValueError(f"the {key} of {self.name} do not add up to its {self.length} tokens")
            places = self.kept if edges[-1] == self.length else torch.arange(len(self.kept), device="cpu")
            starts = torch.bucketize(places, edges, right=True).diff() != 0
        return (starts.nonzero().flatten() + 1).tolist()

    def unpadded(self, value: Any, predictions: bool) -> Any:
        """A value without its padding, if it has an entry for each token or for each of the `predictions`."""
        if len(self.kept) == self.length:
            return value
        places = {self.length: self.kept.tolist()}
        if predictions:
            places[self.length - 1] = (self.kept[1:] - 1).tolist()
        return _selected(value, places)


def _selected(value: Any, places: Mapping[int, list[int]]) -> Any:
    """`places` tells which entries to keep of a sequence of each length. A batch of one stays one."""
    if isinstance(value, list | tuple):
        kind = list if isinstance(value, list) else tuple
        if len(value) == 1 and isinstance(value[0], list | tuple):
            return kind([_selected(value[0], places)])
        return kind(value[place] for place in places[len(value)]) if len(value) in places else value
    shape: Sequence[int] = getattr(value, "shape", ())
    if len(shape) > 1 and shape[0] == 1 and shape[1] in places:
        return value[:, places[shape[1]]]
    return value[places[shape[0]]] if shape and shape[0] in places else value
