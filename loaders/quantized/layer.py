"""One stored layer of a quantised checkpoint, read a slice at a time."""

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
E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # powers of two, by their exponents plus 127
INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Scheme:
    """What a config says of a layer. A scale serves a block of `rows` x `columns` (None: all)."""

    kind: type["QuantizedLayer"]
    bits: int
    columns: int | None = None
    rows: int = 1
    act_order: bool = False  # the columns of a group are scattered
    symmetric: bool = True
    known_code: Code | None = None

    @classmethod
    def of(cls, code: Code, group: int) -> "Scheme":
        """For a layer that no config describes."""
        return cls(QuantizedLayer, code.width or code.bits, group, known_code=code)  # type: ignore[type-abstract]

    @property
    def field_bits(self) -> int:
        """The bits that a code takes in memory."""
        return 4 if self.bits <= 4 else 8

    @property
    def code(self) -> Code:
        """As far as the config tells it."""
        width = self.bits if self.bits in (5, 6) else None
        return self.known_code or self.kind.fixed_code or Code(self.field_bits, width=width)

    def usual_groups(self, inputs: int, columns: range) -> Tensor:
        """The groups of `columns`, numbered from 0, as far as the config tells them."""
        size = self.kind.columns_per_scale(self.columns, inputs)
        own = torch.arange(columns.start, columns.stop)
        groups = own % ceil_div(inputs, size) if self.act_order else own // size
        return groups.unique(return_inverse=True)[1]


class QuantizedLayer(CodedMatrix):
    """The stored tensors under `name`, seen as the one tensor "weight".

    An expert of a stack also gets its parts' `names`, and how many layers lie in `bands` of its rows.
    """

    fixed_code: Code | None = None  # if the config alone tells it

    def __init__(
        self,
        source: Source,
        name: str,
        scheme: Scheme,
        region: Region,
        names: Mapping[str, str] | None = None,
        bands: int = 1,
    ) -> None:
        self.names, self.bands = names or {}, bands
        self.source, self.name, self.scheme, self.transposed = source, name, scheme, region.transposed
        # Quantising tools store `[out, in]` even where the plain checkpoint has the transpose.
        self.outputs, self.inputs = region.stored_shape[:: -1 if region.transposed else 1]
        self.tensors = {"weight": Stored(region.stored_shape, torch.float32)}
        self.code = scheme.code
        self.group_size = self.columns_per_scale(scheme.columns, self.inputs)
        self.group_index: str | None = None  # the part that lists each column's group
        self.check()

    @staticmethod
    def columns_per_scale(block: int | None, inputs: int) -> int:
        return block or inputs

    @abstractmethod
    def check(self) -> None:
        """Refuse tensors that do not fit the config, and note what only they can tell."""

    @abstractmethod
    def codes(self, rows: range, columns: range) -> Tensor:
        """Uint8 `[rows, columns]`."""

    @abstractmethod
    def scales(self, rows: range) -> Tensor:
        """`[rows, groups]`."""

    @abstractmethod
    def zeros(self, rows: range) -> Tensor | int:
        """`[rows, groups]`, or the one zero point of them all."""

    @property
    def group_count(self) -> int:
        return ceil_div(self.inputs, self.group_size)

    def quantized(self, rows: range, columns: range) -> Quantized:
        used, groups = self._groups()[columns.start : columns.stop].unique(return_inverse=True)
        scales = self.scales(rows)
        zeros = torch.as_tensor(self.zeros(rows), dtype=torch.uint8).expand(scales.shape)
        return Quantized(
            self.code, self.codes(rows, columns), groups, scales[:, used].float(), zeros[:, used]
        )

    def tensor_name(self, part: str) -> str:
        return self.names.get(part, f"{self.name}.{part}")

    def stored(self, part: str) -> Stored | None:
        return self.source.tensors.get(self.tensor_name(part))

    def first_stored(self, *parts: str) -> str:
        """The one of several spellings that is stored, or else the first."""
        found = list(filter(self.stored, parts))
        if len(found) > 1:
            raise CheckpointError(f"the checkpoint has both {' and '.join(map(self.tensor_name, found[:2]))}")
        return (found or parts)[0]

    def numbers(self, part: str, scales: Tensor) -> Tensor:
        """Scales that were read from `part`, in float32."""
        numbers = (scales.view(torch.float8_e8m0fnu) if scales.dtype in E8M0 else scales).float()
        if numbers.isnan().any():
            raise CheckpointError(f"{self.tensor_name(part)} holds NaN")
        return numbers

    def expect(self, part: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Stored:
        """Refuse a part that is absent, or has none of `dtypes`, or none of `shapes` if any are given."""
        name = self.tensor_name(part)
        if (stored := self.stored(part)) is None:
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
        if self.scheme.act_order or self.stored(part):
            self.expect(part, INTEGERS, (self.inputs,))
            self.group_index = part

    def part(self, part: str, *box: range) -> Tensor:
        return self.source.read(self.tensor_name(part), as_index(box))

    def words(self, fields: int) -> int:
        return ceil_div(fields * self.scheme.bits, 32)

    def fields(self, part: str, box: Sequence[range], axis: int, order: Sequence[int] = ()) -> Tensor:
        """A box of the fields that a matrix of int32 holds along `axis`. `order` unshuffles a word."""
        span, sides = box[axis], list(box)
        skipped = span.start % 32  # every 32nd field starts a word, whatever their size
        sides[axis] = range(self.words(span.start - skipped), self.words(span.stop))
        fields = unpack_fields(self.part(part, *sides).movedim(axis, -1), self.scheme.bits)
        if order:
            fields = fields.unflatten(-1, (-1, len(order)))[..., list(order)].flatten(-2)
        return fields[:, skipped : skipped + len(span)].movedim(-1, axis)

    def _groups(self) -> Tensor:
        if self.group_index is None:
            return torch.arange(self.inputs) // self.group_size
        groups = self.part(self.group_index).long()
        if len(wrong := groups[(groups < 0) | (groups >= self.group_count)]):
            raise CheckpointError(
                f"{self.name}.{self.group_index} names group {int(wrong[0])}, "
                f"but there are {self.group_count} groups"
            )
        return groups
