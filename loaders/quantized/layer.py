"""One stored layer of a quantised checkpoint, read a slice at a time.

A layer's *parts* are its stored tensors, each known by what it adds to the layer's name, such as "qweight".
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.sources import CodedMatrix
from loaders.quantized.weight import Code, Quantized, ceil_div, unpack_fields
from loaders.tensors.sources import Source, Stored
from parallel.placement import Region, as_index

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # powers of two, stored as their exponents plus 127
INTEGERS = (torch.int32, torch.int64)
_WORD_BITS = 32


@dataclass(frozen=True)
class Scheme:
    """What a config tells of a layer's quantisation. A scale serves a block of `rows` x `columns`."""

    kind: type["QuantizedLayer"]  # the class that reads such a layer
    bits: int
    columns: int | None = None  # None for all
    rows: int = 1
    act_order: bool = False  # whether the columns of a group are scattered
    symmetric: bool = True
    known_code: Code | None = None

    @classmethod
    def of(cls, code: Code, group: int) -> "Scheme":
        """For a layer that no config describes, with groups of `group` columns."""
        return cls(QuantizedLayer, code.width or code.bits, group, known_code=code)  # type: ignore[type-abstract]

    @property
    def field_bits(self) -> int:
        """The bits that a code takes in memory."""
        return 4 if self.bits <= 4 else 8

    @property
    def code(self) -> Code:
        """The layer's code, unless its tensors turn out to tell more."""
        width = self.bits if self.bits in (5, 6) else None
        return self.known_code or self.kind.fixed_code or Code(self.field_bits, width=width)

    def usual_groups(self, inputs: int, columns: range) -> Tensor:
        """The group of each of `columns`, renumbered from 0, for a plan that cannot read the tensors."""
        group_size = self.kind.columns_per_scale(self.columns, inputs)
        column_numbers = torch.arange(columns.start, columns.stop)
        if self.act_order:
            groups = column_numbers % ceil_div(inputs, group_size)  # as scattered as they can be
        else:
            groups = column_numbers // group_size
        _, renumbered = groups.unique(return_inverse=True)
        return renumbered


class QuantizedLayer(CodedMatrix):
    """The stored tensors under `name`, seen as the one tensor "weight". Each format has a subclass.

    An expert of a stack is also given the names of its parts, and how many layers its rows fuse: two, for a
    gate above an up projection.
    """

    fixed_code: Code | None = None  # set by a subclass whose layers all have the same code

    def __init__(
        self,
        source: Source,
        name: str,
        scheme: Scheme,
        region: Region,
        part_names: Mapping[str, str] | None = None,
        fused_layers: int = 1,
    ) -> None:
        self.source = source
        self.name = name
        self.scheme = scheme
        self.part_names = part_names or {}
        self.fused_layers = fused_layers
        self.is_transposed = region.transposed
        # Quantising tools store `[out, in]` even where the plain checkpoint has the transpose.
        shape = region.stored_shape
        self.outputs, self.inputs = reversed(shape) if region.transposed else shape
        self.tensors = {"weight": Stored(shape, torch.float32)}
        self.code = scheme.code
        self.group_size = self.columns_per_scale(scheme.columns, self.inputs)
        self.group_index_part: str | None = None  # the part that lists each column's group, if one does
        self.check()

    @staticmethod
    def columns_per_scale(block: int | None, inputs: int) -> int:
        return block or inputs

    @abstractmethod
    def check(self) -> None:
        """Refuse tensors that do not fit the config, and note what only they can tell."""

    @abstractmethod
    def codes(self, rows: range, columns: range) -> Tensor:
        """The codes, as uint8 `[rows, columns]`."""

    @abstractmethod
    def scales(self, rows: range) -> Tensor:
        """The scales, as `[rows, groups]`."""

    @abstractmethod
    def zeros(self, rows: range) -> Tensor | int:
        """The zero points, as `[rows, groups]` or as one number for them all."""

    @property
    def group_count(self) -> int:
        return ceil_div(self.inputs, self.group_size)

    def quantized(self, rows: range, columns: range) -> Quantized:
        used_groups, groups = self._column_groups()[columns.start : columns.stop].unique(return_inverse=True)
        scales = self.scales(rows)
        zeros = torch.as_tensor(self.zeros(rows), dtype=torch.uint8).expand(scales.shape)
        return Quantized(
            code=self.code,
            codes=self.codes(rows, columns),
            groups=groups,
            scales=scales[:, used_groups].float(),
            zeros=zeros[:, used_groups],
        )

    def tensor_name(self, part: str) -> str:
        return self.part_names.get(part, f"{self.name}.{part}")

    def stored(self, part: str) -> Stored | None:
        return self.source.tensors.get(self.tensor_name(part))

    def stored_spelling(self, *spellings: str) -> str:
        """Which of several spellings of one part is stored. If none is, the first."""
        present = [part for part in spellings if self.stored(part)]
        if len(present) > 1:
            first, second = map(self.tensor_name, present[:2])
            raise CheckpointError(f"the checkpoint has both {first} and {second}")
        return present[0] if present else spellings[0]

    def expect(self, part: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Stored:
        """Refuse a part that is absent, or has none of `dtypes`, or none of `shapes` if any are given."""
        name = self.tensor_name(part)
        stored = self.stored(part)
        if stored is None:
            raise CheckpointError(f"the checkpoint lacks {name}")
        if stored.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise CheckpointError(f"{name} is {stored.dtype}, but its quantisation needs {wanted}")
        if shapes and stored.shape not in shapes:
            raise CheckpointError(
                f"{name} has shape {list(stored.shape)}, but the config gives {list(shapes[0])}"
            )
        return stored

    def expect_group_index(self, part: str) -> None:
        """Take each column's group from `part` if it is stored. With act-order it must be."""
        if self.scheme.act_order or self.stored(part):
            self.expect(part, INTEGERS, (self.inputs,))
            self.group_index_part = part

    def read_part(self, part: str, *box: range) -> Tensor:
        return self.source.read(self.tensor_name(part), as_index(box))

    def read_fields(self, part: str, box: Sequence[range], axis: int, order: Sequence[int] = ()) -> Tensor:
        """A box of the bit fields that a matrix of int32 words has packed along `axis`.

        If each word's fields are shuffled, `order` gives where each lies.
        """
        wanted = box[axis]
        skipped = wanted.start % _WORD_BITS  # every 32nd field starts a word, whatever the fields' size
        word_box = list(box)
        word_box[axis] = range(self.word_count(wanted.start - skipped), self.word_count(wanted.stop))
        words = self.read_part(part, *word_box).movedim(axis, -1)
        fields = unpack_fields(words, self.scheme.bits)
        if order:
            by_word = fields.unflatten(-1, (-1, len(order)))
            fields = by_word[..., list(order)].flatten(-2)
        return fields[:, skipped : skipped + len(wanted)].movedim(-1, axis)

    def word_count(self, field_count: int) -> int:
        """How many int32 words hold that many fields."""
        return ceil_div(field_count * self.scheme.bits, _WORD_BITS)

    def decode_scales(self, part: str, scales: Tensor) -> Tensor:
        """Scales that were read from `part`, in float32."""
        if scales.dtype in E8M0:
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float()
        if scales.isnan().any():
            raise CheckpointError(f"{self.tensor_name(part)} holds NaN")
        return scales

    def _column_groups(self) -> Tensor:
        if self.group_index_part is None:
            return torch.arange(self.inputs) // self.group_size
        groups = self.read_part(self.group_index_part).long()
        out_of_range = groups[(groups < 0) | (groups >= self.group_count)]
        if len(out_of_range):
            raise CheckpointError(
                f"{self.name}.{self.group_index_part} names group {int(out_of_range[0])}, "
                f"but there are {self.group_count} groups"
            )
        return groups
