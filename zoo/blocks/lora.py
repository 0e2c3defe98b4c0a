"""Low-rank adapters of a `Product`. Their factors take their placements from its weight's."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loaders.formats.peft.lora import Lora
from loaders.quantized.local import used_sides
from loaders.tensors.sources import Source
from parallel.layers import Product
from parallel.matrix import Matrix
from parallel.partition import shifted
from parallel.placement import Box, Piece, Placement, Region, Sharded, as_index
from zoo.blocks.scope import Scope
from zoo.core.adapters import NO_ADAPTER

# From an input, and its experts if the product is routed, to what the adapter adds.
Change = Callable[[Tensor, Tensor | None], Tensor]


class Factors(Sharded):
    """A rank's A and B for all the layers that `product` stacks: the As one below another, B by blocks."""

    at: Scope
    down: Tensor
    up: Tensor

    def __init__(self, product: Product, lora: Lora) -> None:
        super().__init__(product.at.in_float32())
        self.derive, self.dtype, self.dropout = product.derived_factors, product.at.dtype, lora.dropout
        base = product.placements["weight"]
        *experts, outputs, inputs = base.shape
        spans: dict[Box, dict[str, range]] = defaultdict(dict)  # each expert's ranks, by the key they are for
        downs, ups, scales, rows_split, columns_split = [], [], [], False, False
        for piece, form in _adapted_forms(base, lora):
            pair = lora.pairs[form.key]
            rows, columns = used_sides(form)
            place = piece.target[: len(experts)]
            a, b = (Region.whole(key, lora.source.tensors[key].shape) for key in (pair.a, pair.b))
            expert = form.box[0] if isinstance(form.box[0], int) else None
            if form.key not in (own := spans[place]):
                own[form.key] = shifted(range(pair.rank), sum(map(len, own.values())))
                ranks = shifted(range(pair.rank), (expert or 0) * pair.rank)
                downs.append(Piece((a.narrow(0, ranks).narrow(1, columns),), (*place, own[form.key])))
                scales.append(pair.scale)
            b = b if expert is None else Region(b.key, b.stored_shape, (*b.box[:2], expert))
            target = (*piece.target[len(experts) :], range(outputs))[0]
            ups.append(Piece((b.narrow(0, rows),), (*place, target, own[form.key])))
            rows_split |= len(rows) < b.stored_shape[0]
            columns_split |= len(columns) < a.stored_shape[1]
        rank = max(sum(map(len, own.values())) for own in spans.values())
        self.declare(
            "down",
            Placement((*experts, rank, inputs), tuple(downs), base.partial or rows_split, base.trained),
        )
        self.declare(
            "up",
            Placement((*experts, outputs, rank), tuple(ups), base.partial or columns_split, base.trained),
        )
        self.scales = torch.zeros(*experts, rank, 1, dtype=torch.float32, device="cpu")
        for piece, scale in zip(downs, scales, strict=True):
            piece.view(self.scales).fill_(scale)

    def load(self, source: Source, device: torch.device) -> None:
        self.scales = self.scales.to(device)
        for name, placement in self.placements.items():
            local = torch.zeros(placement.shape, dtype=torch.float32, device=device)
            for piece in placement.pieces:
                piece.view(local).copy_(source.read(piece.forms[0].key, as_index(piece.forms[0].box)))
            self.write(name, local)

    def scaled(self, down: Tensor, up: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The pair to multiply by, and then one for each matrix that the product derives."""
        down = down * self.scales.to(down.device)
        return [(down, up), *self.derive(down, up)]

    def forward(self, base: Matrix, part: int = 0) -> Matrix:
        """In training, where all rows take this adapter or none does."""
        at = self.at
        if at.adapters.slots == NO_ADAPTER:
            return base
        down, up = map(at.kernels.pack, self.scaled(self.down, self.up)[part])

        def change(x: Tensor, experts: Tensor | None) -> Tensor:
            if experts is None:
                return up.product(down.product(self._dropped(x)))
            return up.routed_product(down.routed_product(x, experts), experts)

        return _Adapted(at, base, change)

    def _dropped(self, x: Tensor) -> Tensor:
        """Ranks with the same inputs draw the same mask, and so does a layer that is computed again."""
        if not self.dropout or (seed := self.at.adapters.dropout_seed) is None:
            return x
        digest = hashlib.sha256(repr((seed, self.placements["down"].pieces[0].forms)).encode()).digest()
        generator = torch.Generator(x.device).manual_seed(int.from_bytes(digest[:7]))
        kept = torch.empty_like(x).bernoulli_(1 - self.dropout, generator=generator)
        return x * kept / (1 - self.dropout)


class LiveAdapters:
    """A product's adapters in inference. They are stacked as experts are, so rows with any share a batch."""

    def __init__(self, at: Scope) -> None:
        self.at = at
        self.factors: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by slot, as `Factors.scaled` gives them
        self._stacks: list[tuple[Matrix, ...]] = []
        self._shapes: list[tuple[int, int]] = []  # of each A stack: the experts in a slot, and the rank
        self._slots = 0

    def restack(self, slots: int) -> None:
        """Follow a change to `factors`. Captured steps see the new values if no shape has changed."""
        stacks, shapes = [], []
        for pairs in zip(*self.factors.values(), strict=True):
            rank = max(down.shape[-2] for down, _ in pairs)
            (experts, _, inputs), outputs = (1, *pairs[0][0].shape)[-3:], pairs[0][1].shape[-2]
            downs, ups = (
                pairs[0][0].new_zeros(slots, experts, *sides) for sides in ((rank, inputs), (outputs, rank))
            )
            for slot, (down, up) in zip(self.factors, pairs, strict=True):
                downs[slot] = F.pad(down, (0, 0, 0, rank - down.shape[-2]))
                ups[slot] = F.pad(up, (0, rank - up.shape[-1]))
            stacks.append((downs.flatten(0, 1), ups.flatten(0, 1)))
            shapes.append((experts, rank))
        if (slots, shapes) != (self._slots, self._shapes):
            self._slots, self._shapes = slots, shapes
            self._stacks = [tuple(map(self.at.kernels.pack, pair)) for pair in stacks]
            return
        for matrices, pair in zip(self._stacks, stacks, strict=True):
            for matrix, values in zip(matrices, pair, strict=True):
                matrix.assign(values)

    def __call__(self, base: Matrix, part: int = 0) -> Matrix:
        choice = self.at.adapters
        if isinstance(choice.slots, int) and choice.slots not in self.factors:
            return base
        (down, up), (count, _) = self._stacks[part], self._shapes[part]

        def change(x: Tensor, experts: Tensor | None) -> Tensor:
            chosen = slots = choice.for_rows(x)
            if experts is not None:
                chosen = torch.where((slots >= 0) & (experts >= 0), slots * count + experts, -1)
            added = up.routed_product(down.routed_product(x, chosen), chosen)
            return added[:, 0] if experts is None else added

        return _Adapted(self.at, base, change)


class _Adapted(Matrix):
    def __init__(self, at: Scope, base: Matrix, change: Change) -> None:
        self.kernels, self.base, self.change = at.kernels, base, change

    @property
    def nbytes(self) -> int:
        return self.base.nbytes

    def dense(self) -> Tensor:
        raise ValueError("a block reads the values of an adapted weight, which would leave its LoRA out")

    def assign(self, weight: Tensor) -> None:
        self.base.assign(weight)

    def product(self, x: Tensor, bias: Tensor | None = None, *, precise: bool = False) -> Tensor:
        return self.kernels.add(self.base.product(x, bias, precise=precise), self.change(x, None))

    def routed_product(self, x: Tensor, experts: Tensor) -> Tensor:
        return self.kernels.add(self.base.routed_product(x, experts), self.change(x, experts))


def _adapted_forms(placement: Placement, lora: Lora) -> Iterator[tuple[Piece, Region]]:
    return ((piece, form) for piece in placement.pieces for form in piece.forms if form.key in lora.pairs)


def adapted_products(network: nn.Module, lora: Lora) -> list[Product]:
    """Those that `lora` has factors for."""
    products = (module for module in network.modules() if isinstance(module, Product))
    return [
        own
        for own in products
        if "weight" in own.placements and any(_adapted_forms(own.placements["weight"], lora))
    ]


def attach_factors(network: nn.Module, lora: Lora) -> None:
    for product in adapted_products(network, lora):
        product.adapter = Factors(product, lora)
