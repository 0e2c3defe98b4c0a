"""The named tensors that travel with the hidden states, from layer to layer and from stage to stage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

# The entry that draft layers read: the model's final hidden states at the tokens before theirs.
DRAFTED_FROM = "drafted_from"


class Bundle:
    """It is neither a dict nor a dataclass, because FSDP2 would hand each layer a copy of one."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}


@dataclass(frozen=True)
class Entry:
    """Declares a tensor of a bundle. It has a row for each token, or if `of_images` for each image state."""

    width: int
    of_images: bool = False
    # Whether it is int32. Its bits then cross between stages as `width` values of the model's dtype.
    integers: bool = False


@dataclass(frozen=True)
class Boundary:
    """What crosses from one stage to the next, packed as one tensor:

        a row for each token:        | hidden states | entries of tokens | padding |
        a row for each image state:  | entries of images | padding                 |

    Without entries, the tensor is the hidden states themselves.
    """

    width: int  # of the hidden states
    entries: Mapping[str, Entry] = field(default_factory=dict)

    @property
    def carries_shares(self) -> bool:
        """Whether a tp rank's share of the tokens can cross alone. The entries have rows for all tokens."""
        return not self.entries

    def shape(self, tokens: int, image_rows: int = 0) -> tuple[int, int]:
        rows = tokens + image_rows if self._image_widths else tokens
        return rows, self._packed_width

    def pack(self, hidden: Tensor, bundle: Bundle) -> Tensor:
        if not self.entries:
            return hidden
        tensors = {name: _as_floats(tensor, hidden.dtype) for name, tensor in bundle.tensors.items()}
        token_entries = [tensors[name] for name in self._token_widths]
        blocks = [torch.cat([hidden, *token_entries], 1)]
        has_images = any(name in tensors for name in self._image_widths)
        if has_images:
            blocks.append(torch.cat([tensors[name] for name in self._image_widths], 1))
        return torch.cat([F.pad(block, (0, self._packed_width - block.shape[1])) for block in blocks])

    def unpack(self, packed: Tensor, tokens: int, bundle: Bundle) -> Tensor:
        """Fill `bundle`, and return the hidden states."""
        if not self.entries:
            return packed
        self._unpack_entries(packed[:tokens, self.width :], self._token_widths, bundle)
        self._unpack_entries(packed[tokens:], self._image_widths, bundle)
        return packed[:tokens, : self.width].contiguous()

    def _unpack_entries(self, block: Tensor, widths: dict[str, int], bundle: Bundle) -> None:
        if not len(block) or not widths:
            return
        unpadded = block[:, : sum(widths.values())]
        for name, tensor in zip(widths, unpadded.split(list(widths.values()), 1), strict=True):
            bundle.tensors[name] = _as_integers(tensor) if self.entries[name].integers else tensor

    @cached_property
    def _token_widths(self) -> dict[str, int]:
        return {name: entry.width for name, entry in self.entries.items() if not entry.of_images}

    @cached_property
    def _image_widths(self) -> dict[str, int]:
        return {name: entry.width for name, entry in self.entries.items() if entry.of_images}

    @cached_property
    def _packed_width(self) -> int:
        return max(self.width + sum(self._token_widths.values()), sum(self._image_widths.values()))


def _as_floats(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.view(dtype) if tensor.dtype == torch.int32 else tensor


def _as_integers(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(torch.int32)
