"""How blocks are joined into a layer."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from parallel.collectives import reduce_from_tp, with_one_gradient_sum
from parallel.layers import Summed, is_summed, term_of
from zoo.blocks.norms import RMSNorm
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch


class Steps(nn.Sequential):
    """Modules of one argument, in turn. None stands for a step that this config does without."""

    def __init__(self, *steps: nn.Module | None) -> None:
        super().__init__(*(step for step in steps if step is not None))


class _NextNorm(NamedTuple):
    """The norm that a residual's sum goes to next, and the modules whose hooks could come between the two."""

    norm: RMSNorm
    between: tuple[nn.Module, ...]

    def is_hooked(self) -> bool:
        return any(module._forward_hooks or module._forward_pre_hooks for module in self.between)


class Residual(nn.Module):
    """`around(x + scale * after(block(before(x))))`, where each of the three norms is optional."""

    def __init__(
        self,
        at: Scope,
        block: nn.Module,
        *,
        before: nn.Module | None = None,
        after: nn.Module | None = None,
        around: nn.Module | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.kernels, self.scale = at.kernels, scale
        self.before, self.block, self.after, self.around = before, block, after, around
        self.next_norm: _NextNorm | None = None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        summed, normed = batch.memo.pop(self.before, (None, None))
        if summed is not x:
            normed = x if self.before is None else self.before(x)
        y = self.block(normed, batch)
        if self.after is not None:
            y = self.after(y)
        if batch.dropout:
            y = batch.dropped(y)
        if self.next_norm is not None and not self.next_norm.is_hooked():
            norm = self.next_norm.norm
            batch.memo[norm] = self.kernels.add_and_rms_norm(
                x, y, self.scale, norm.weight, norm.eps, norm.offset
            )
            return batch.memo[norm][0]
        x = self.kernels.add(x, y, self.scale)
        return x if self.around is None else self.around(x)


class Normed(Summed):
    """`block(norm(x))`, for a block that has a norm of its own within `SideBySide`."""

    def __init__(self, at: Scope, norm: nn.Module, block: nn.Module) -> None:
        super().__init__()
        self.tp, self.norm, self.block = at.tp, norm, block

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.block(self.norm(x), batch)

    def term(self, x: Tensor, batch: Batch) -> Tensor:
        return term_of(self.block, self.tp, self.norm(x), batch)


class SideBySide(Summed):
    """The sum of two blocks on one input. They share one all-reduce in each direction."""

    def __init__(self, at: Scope, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.kernels, self.tp, self.first, self.second = at.kernels, at.tp, first, second
        self.exact = at.exact

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.exact and (is_summed(self.first, self.tp) or is_summed(self.second, self.tp)):
            return reduce_from_tp(self.term(x, batch), self.tp)
        return self.kernels.add(self.first(x, batch), self.second(x, batch))

    def term(self, x: Tensor, batch: Batch) -> Tensor:
        x = with_one_gradient_sum(x, self.tp)
        first, second = term_of(self.first, self.tp, x, batch), term_of(self.second, self.tp, x, batch)
        return self.kernels.add(first, second)


class Layer(nn.Module):
    """Blocks in turn, each under the name that it has in `model.module`."""

    def __init__(self, **blocks: nn.Module) -> None:
        super().__init__()
        for name, block in blocks.items():
            self.add_module(name, block)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for block in self.children():
            x = block(x, batch)
        return x


def fuse_adds_and_norms(layers: Iterable[nn.Module]) -> None:
    """Let each `Residual` of these consecutive layers make the next one's norm together with its own sum."""
    blocks = [
        (layer, block)
        for layer in layers
        for block in (layer.children() if type(layer) is Layer else [layer])
    ]
    for (layer, first), (next_layer, second) in pairwise(blocks):
        if (
            type(first) is type(second) is Residual
            and first.around is None
            and type(second.before) is RMSNorm
        ):
            first.next_norm = _NextNorm(second.before, (first, layer, next_layer, second, second.before))
