"""Linear layers and embeddings split over tp. Each wraps one local `Matrix`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from parallel.collectives import as_term, copy_to_tp, gather_from_tp, reduce_from_tp
from parallel.communicator import Communicator
from parallel.matrix import Matrix
from parallel.partition import Heads, column_counts, shifted, split_columns
from parallel.placement import Placement, Region, Sharded, Site

# Some output rows of a stored linear layer: its site, its full number of rows, and the rows taken.
Rows = tuple[Site, int, range]


class Summed(nn.Module):
    """A module whose result is a sum over `tp`, so that several of them can share one all-reduce.

    Its method `term` takes the arguments of `forward`, and gives this rank's term of the result.
    """

    tp: Communicator
    has_term = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # An inherited `term` knows nothing of what a subclass's own `forward` does.
        nearest = next(vars(base) for base in cls.__mro__ if "forward" in vars(base) or "term" in vars(base))
        cls.has_term = "term" in nearest


def is_summed(module: nn.Module, tp: Communicator) -> bool:
    return isinstance(module, Summed) and module.has_term and module.tp is tp


def term_of(module: Any, tp: Communicator, *inputs: Any) -> Tensor:
    """This rank's term of `module(*inputs)`, for any module."""
    if tp.size > 1 and is_summed(module, tp):
        if module._forward_hooks or module._forward_pre_hooks:
            raise ValueError(
                f"a hook on this {type(module).__name__} cannot run at tp={tp.size}, where no rank has its "
                "whole result; put the hook on the block around it"
            )
        return module.term(*inputs)
    return as_term(module(*inputs), tp)


class Product(Sharded):
    """A weight to multiply by. Unless it is trainable, only the form that the kernels want is kept."""

    weight: Tensor
    bias: Tensor | None
    derived: tuple[tuple[int, ...], ...] = ()  # the shapes of other matrices that it makes of its weight
    stays_plain = False  # whether it is too small or too sensitive to be worth quantising

    def __init__(self, at: Site, weight: Placement, bias: Placement | None = None) -> None:
        super().__init__(at)
        self.packed: Matrix | None = None
        self.adapter: Any = None  # called with a matrix, it gives that matrix with its LoRAs
        self.declare("weight", weight)
        self.declare("bias", bias)

    @property
    def matrix(self) -> Matrix:
        base = self.packed or self.at.pack(self.weight)
        return base if self.adapter is None else self.adapter(base)

    def derived_factors(self, down: Tensor, up: Tensor) -> list[tuple[Tensor, Tensor]]:
        """What a LoRA of the weight means for each of the `derived` matrices."""
        return []

    def borrow(self, other: Self, wrap: Callable[[Matrix], Matrix]) -> None:
        """Use the matrices that `other` holds, and have no weight of its own."""
        assert other.packed is not None
        Product.hold(self, wrap(other.packed))

    def hold(self, matrix: Matrix) -> None:
        """Keep `matrix` in place of the parameter."""
        self.packed = matrix
        self.register_parameter("weight", None)

    def read(self, name: str) -> Tensor:
        return self.packed.dense() if name == "weight" and self.packed else super().read(name)

    def write(self, name: str, value: Tensor) -> None:
        if name != "weight" or self.at.trainable:
            super().write(name, value)
        elif self.packed:
            self.packed.assign(value)
        else:
            self.hold(self.at.pack(value))

    def forward(self, x: Tensor, precise: bool = False) -> Tensor:
        bias = self.bias
        return self.matrix.product(x, None if bias is None else bias.to(x.dtype), precise=precise)


class Linear(Product):
    """A small layer that every tp rank holds whole."""

    stays_plain = True

    def __init__(self, at: Site, inputs: int, outputs: int, bias: bool = False) -> None:
        weight = Placement.of(at.region("weight", outputs, inputs))
        super().__init__(at, weight, Placement.of(at.region("bias", outputs)) if bias else None)


class _Lookup(Product):
    """As in `nn.Embedding`, looking up `padding_id` gives its row no gradient."""

    padding_id: int | None = None

    def look_up(self, ids: Tensor, first: int) -> Tensor:
        rows = self.matrix.rows(ids, first).to(self.at.dtype)
        if self.padding_id is None or not rows.requires_grad:
            return rows
        return torch.where(ids[:, None] == self.padding_id, rows.detach(), rows)


class Table(_Lookup):
    """A small embedding that every tp rank holds whole. Id i reads row `i + offset`."""

    stays_plain = True

    def __init__(self, at: Site, rows: int, width: int, offset: int = 0) -> None:
        super().__init__(at, Placement.of(at.region("weight", rows, width)))
        self.offset = offset

    def forward(self, ids: Tensor) -> Tensor:  # type: ignore[override]
        return self.look_up(ids, -self.offset)


class StackedLinear(Product):
    """This rank's output rows of one or several stored layers, computed in one product."""

    def __init__(self, at: Site, inputs: int, parts: Sequence[Rows], bias: bool = False) -> None:
        def stack(name: str, *columns: int) -> Placement:
            regions = [site.region(name, total, *columns).narrow(0, rows) for site, total, rows in parts]
            return Placement.stacked(regions, partial=True)

        super().__init__(at, stack("weight", inputs), stack("bias") if bias else None)

    def forward(self, x: Tensor, precise: bool = False) -> Tensor:
        return super().forward(copy_to_tp(x, self.at.tp), precise)


class ColumnLinear(StackedLinear):
    """Split by outputs: evenly, unless this rank's `columns` are given."""

    def __init__(
        self, at: Site, inputs: int, outputs: int, bias: bool = False, columns: range | None = None
    ) -> None:
        columns = columns or split_columns(outputs, at.tp.size, at.tp.rank)
        super().__init__(at, inputs, [(at, outputs, columns)], bias)


def _parts(at: Site, keys: str | Sequence[str], sizes: Sequence[int], taken: Sequence[range]) -> list[Rows]:
    """The rows `taken` of each of several layers, which have a key each, or lie end to end under one."""
    if isinstance(keys, str):
        starts = accumulate(sizes[:-1], initial=0)
        return [(at / keys, sum(sizes), shifted(*pair)) for pair in zip(taken, starts, strict=True)]
    return [(at / key, size, rows) for key, size, rows in zip(keys, sizes, taken, strict=True)]


class StackedGateUp(StackedLinear):
    """This rank's gate columns, then the same columns of up."""

    def __init__(
        self, at: Site, keys: str | Sequence[str], inputs: int, width: int, bias: bool = False
    ) -> None:
        columns = split_columns(width, at.tp.size, at.tp.rank)
        super().__init__(at, inputs, _parts(at, keys, [width] * 2, [columns] * 2), bias)


class StackedQKV(StackedLinear):
    """This rank's query heads, then its key heads, then its value heads.

    Fewer than three `keys` leave out the last of these. If `grouped`, the one stored layer holds each KV
    head's queries, key and value together.
    """

    def __init__(
        self,
        at: Site,
        keys: str | Sequence[str],
        inputs: int,
        heads: Heads,
        bias: bool = False,
        grouped: bool = False,
    ) -> None:
        query, kv = heads.shard(at.tp.size, at.tp.rank)
        layers = 3 if isinstance(keys, str) else len(keys)
        if not 1 <= layers <= 3:
            raise ValueError(f"{at.key} needs the keys of q, of q and k, or of q, k and v, not {keys!r}")
        spans = (query, kv, kv)[:layers]
        sizes = [count * heads.size for count in (heads.query, heads.kv, heads.kv)[:layers]]
        if grouped:
            group = heads.query // heads.kv
            stored = [head + 2 * (head // group) for head in query]
            stored += [head * (group + 2) + group + offset for offset in (0, 1) for head in kv]
            parts = [(at / str(keys), sum(sizes), heads.columns(range(head, head + 1))) for head in stored]
        else:
            parts = _parts(at, keys, sizes, [heads.columns(span) for span in spans])
        super().__init__(at, inputs, parts, bias)
        self.counts = tuple(len(span) for span in spans)  # of heads


class RowLinear(Product, Summed):
    """Split by inputs: evenly, unless this rank's `columns` are given. The ranks' results are summed.

    At an exact site it gathers the inputs instead, computes some of the outputs, and gathers those.
    """

    def __init__(
        self, at: Site, inputs: int, outputs: int, bias: bool = False, columns: range | None = None
    ) -> None:
        self.columns = columns or split_columns(inputs, at.tp.size, at.tp.rank)
        weight, offsets = at.region("weight", outputs, inputs), at.region("bias", outputs)
        if at.splits_exactly:
            own = split_columns(outputs, at.tp.size, at.tp.rank)
            weight, offsets = weight.narrow(0, own), offsets.narrow(0, own)
        else:
            weight = weight.narrow(1, self.columns)
        super().__init__(at, Placement.of(weight), Placement.of(offsets) if bias else None)
        self.tp, self.inputs, self.outputs = at.tp, inputs, outputs

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not self.at.splits_exactly:
            return reduce_from_tp(self.term(x), self.tp)
        whole = copy_to_tp(gather_from_tp(x, self.tp, self._input_sizes), self.tp)
        return gather_from_tp(super().forward(whole), self.tp, column_counts(self.outputs, self.tp.size))

    def term(self, x: Tensor) -> Tensor:
        if self.at.splits_exactly:
            return as_term(self(x), self.tp)
        bias = self.bias
        if bias is None or (self.tp.rank > 0 and not bias.requires_grad):
            return self.matrix.product(x)
        return self.matrix.product(x, as_term(bias, self.tp).to(x.dtype))

    @cached_property
    def _input_sizes(self) -> list[int]:
        spans = self.tp.all_gather_objects(self.columns)
        if [column for span in spans for column in span] != list(range(self.inputs)):
            raise ValueError(f"exact=True needs the ranks' inputs of {self.at.key} in order, not as {spans}")
        return [len(span) for span in spans]


class VocabularyTable(_Lookup):
    """An embedding or an output head, split by vocabulary rows. A tied one may be stored under `alias`."""

    def __init__(self, at: Site, rows: int, width: int, alias: Site | None = None) -> None:
        own = split_columns(rows, at.tp.size, at.tp.rank)
        keys = [(site / "weight").key for site in (at, alias) if site]
        super().__init__(at, Placement.of(*(Region.whole(key, (rows, width)).narrow(0, own) for key in keys)))
        self.first_row = own.start
        self.sizes = column_counts(rows, at.tp.size)

    def forward(self, ids: Tensor) -> Tensor:  # type: ignore[override]
        return reduce_from_tp(self.look_up(ids, self.first_row), self.at.tp)

    def logits(self, x: Tensor) -> Tensor:
        """Float32 products with every row of the vocabulary."""
        tp = self.at.tp
        return gather_from_tp(self.matrix.product(copy_to_tp(x, tp), precise=True), tp, self.sizes)
