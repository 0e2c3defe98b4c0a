"""Quantised weights as every back end holds them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from loaders.quantized import Quantized
from loaders.quantized.weight import ceil_div, unpack_fields
from parallel.matrix import Matrix

PANEL = 32  # outputs, unless the back end wants another number


@dataclass(frozen=True)
class Slots:
    """Where a weight's columns lie in its words: sorted by group, with each group in words of its own.

    So a kernel needs one scale for a word, however the columns were scattered or cut.
    """

    groups: Tensor  # int32 [experts, words]
    order: Tensor | None  # int32 [experts, slots]: the column in each, or `inputs`. None if unpermuted
    group_count: int

    @classmethod
    def arrange(cls, groups: Tensor, fields: int, multiple: int = 1) -> "Slots":
        """For each column's group, `[experts, inputs]`, in a `multiple` of words that have `fields` slots."""
        experts, inputs = groups.shape
        count = int(groups.max()) + 1
        sizes = groups.new_zeros(experts, count).scatter_add(1, groups, torch.ones_like(groups))
        padding = -sizes % fields
        ranked, columns = groups.sort(stable=True)
        slots = torch.arange(inputs) + (padding.cumsum(1) - padding).gather(1, ranked)
        words = ceil_div(int(slots.max()) + 1, fields * multiple) * multiple
        order = groups.new_full((experts, words * fields), inputs).scatter(1, slots, columns)
        is_in_order = bool((order[:, :inputs] == torch.arange(inputs)).all())
        word_groups = groups.new_zeros(experts, words).scatter(1, slots // fields, ranked)
        return cls(word_groups.int(), None if is_in_order else order.int(), count)

    def filled(self, codes: Tensor, expert: int, fields: int) -> Tensor:
        """An expert's `[outputs, inputs]` as `[outputs, slots]`."""
        if self.order is None:
            return F.pad(codes, (0, self.groups.shape[1] * fields - codes.shape[1])).contiguous()
        return F.pad(codes, (0, 1)).index_select(1, self.order[expert])

    def matrix_bytes(self, outputs: int, panel: int, group_bytes: int) -> int:
        """What a `QuantizedMatrix` with these slots holds."""
        experts, words = self.groups.shape
        rows = experts * ceil_div(outputs, panel) * panel
        indices = self.groups.nbytes + (0 if self.order is None else self.order.nbytes)
        return rows * (4 * words + group_bytes * self.group_count) + indices


def in_panels(parts: Sequence[Tensor], width: int, panel: int) -> Tensor:
    """Each expert's `[outputs, up to width]` as `[experts, panels, width, outputs of a panel]`."""
    padded = (F.pad(part, (0, width - part.shape[1], 0, -len(part) % panel)) for part in parts)
    return torch.stack([part.reshape(-1, panel, width).mT for part in padded]).contiguous()


def _offsets(weight: Quantized) -> Tensor:
    """The groups' minimums if the code has those, and otherwise their zero points."""
    mins = weight.mins
    return weight.zeros if mins is None else mins


class QuantizedMatrix(Matrix):
    """`words`, `scales` and `zeros` are `[experts, panels, words or groups, outputs of a panel]`.

    FP4 has no `zeros`, and a code with minimums has those, in float32, in their place. On plain torch it
    is dequantised for each product.
    """

    def __init__(
        self,
        experts: Sequence[Quantized],
        routed: bool,
        dtype: torch.dtype,
        device: torch.device,
        panel: int = PANEL,
    ) -> None:
        self.code = experts[0].code
        self.dtype = dtype
        self.routed = routed
        self.outputs, self.inputs = experts[0].codes.shape
        slots = Slots.arrange(torch.stack([expert.groups for expert in experts]), 32 // self.code.bits)
        self.groups = slots.groups.to(device)
        self.order = None if slots.order is None else slots.order.to(device)

        def panels(parts: list[Tensor], width: int) -> Tensor:
            return in_panels(parts, width, panel).to(device)

        words = [self._words(expert.codes, slots, index) for index, expert in enumerate(experts)]
        self.words = panels(words, slots.groups.shape[1])
        self.scales = panels(
            [expert.scales.to(self.code.flat_dtype) for expert in experts], slots.group_count
        )
        zeros = [_offsets(expert) for expert in experts]
        self.zeros = None if self.code.fp4 else panels(zeros, slots.group_count)

    def _words(self, codes: Tensor, slots: Slots, expert: int) -> Tensor:
        codes = slots.filled(codes, expert, 32 // self.code.bits)
        octets = codes[:, ::2] | codes[:, 1::2] << 4 if self.code.bits == 4 else codes
        return octets.flatten().view(torch.int32).view(self.outputs, -1)

    @property
    def nbytes(self) -> int:
        tensors = (self.words, self.scales, self.zeros, self.groups, self.order)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def dense(self) -> Tensor:
        all_rows = torch.arange(self.outputs, device=self.words.device)
        experts = [self._dequantized(expert, all_rows) for expert in range(len(self.words))]
        return torch.stack(experts) if self.routed else experts[0]

    def assign(self, weight: Tensor) -> None:
        raise ValueError("a quantised weight cannot be changed")

    def rows(self, ids: Tensor, first: int = 0) -> Tensor:
        local = (ids - first).clamp(0, self.outputs - 1)
        return self._dequantized(0, local).masked_fill((local != ids - first)[:, None], 0)

    def _dequantized(self, expert: int, rows: Tensor) -> Tensor:
        panel = self.words.shape[-1]
        groups = self.groups[expert]
        where = (rows // panel, slice(None), rows % panel)
        words = self.words[expert][where]
        scales = self.scales[expert][where]
        levels = self.code.levels(unpack_fields(words, self.code.bits)).unflatten(1, (len(groups), -1))
        zeros = 0 if self.zeros is None else self.zeros[expert][where][:, groups, None]
        scales = scales[:, groups, None]
        values = levels * scales - zeros if self.code.has_mins else (levels - zeros) * scales
        values = values.flatten(1).to(self.dtype)
        if self.order is not None:
            values = values[:, self.order[expert].argsort()]
        return values[:, : self.inputs]


class BandedMatrix(Matrix):
    """Quantised matrices one below another, which could not be held as one."""

    def __init__(self, bands: Sequence[Matrix], sizes: Sequence[int], join: Callable[..., Tensor]) -> None:
        self.bands = bands
        self.sizes = sizes
        self._join = join  # `kernels.latent.join`, which unlike torch's does not interrupt a captured step

    @property
    def nbytes(self) -> int:
        return sum(band.nbytes for band in self.bands)

    def dense(self) -> Tensor:
        return torch.cat([band.dense() for band in self.bands], -2)

    def assign(self, weight: Tensor) -> None:
        self.bands[0].assign(weight)

    def product(self, x: Tensor, bias: Tensor | None = None, *, precise: bool = False) -> Tensor:
        biases = [None] * len(self.sizes) if bias is None else bias.split(list(self.sizes))
        pairs = zip(self.bands, biases, strict=True)
        # The join takes `[tokens, heads, width]`.
        parts = [band.product(x, band_bias, precise=precise)[:, None] for band, band_bias in pairs]
        return reduce(self._join, parts)[:, 0]

    def routed_product(self, x: Tensor, experts: Tensor) -> Tensor:
        return reduce(self._join, [band.routed_product(x, experts) for band in self.bands])
