"""Sequence parallelism: between blocks, each tp rank keeps only its share of the tokens.

A block still works on all tokens. So where the ranks would all-reduce its result, they all-gather its input
and reduce-scatter its result, which moves the same number of bytes.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from parallel.collectives import copy_to_tp, with_copy
from parallel.communicator import Communicator
from parallel.layers import Summed, is_summed
from parallel.partition import split
from parallel.rows import divide_rows, linear_map, rows_of_rank, sum_rows


class TokenShares:
    """`tokens` divided among the `tp` ranks, in order.

    With `gathers_again`, a block's backward pass gathers the block's input again, so that nothing keeps it.
    """

    def __init__(self, tp: Communicator, tokens: int, gathers_again: bool) -> None:
        self.tp = tp
        self.tokens = tokens
        self.counts = [len(split(tokens, tp.size, rank)) for rank in range(tp.size)]
        self.count = self.counts[tp.rank]
        self._gathers_again = gathers_again

    @classmethod
    def of(cls, tp: Communicator, tokens: int, gathers_again: bool = False) -> Self | None:
        """None unless there are several ranks, and a token for each."""
        return cls(tp, tokens, gathers_again) if 1 < tp.size <= tokens else None

    def take(self, whole: Tensor) -> Tensor:
        """This rank's rows, as a tensor that does not keep the others alive."""
        return rows_of_rank(whole, self.counts, self.tp.rank).clone()

    def divide(self, whole: Tensor) -> Tensor:
        """This rank's share of a tensor that all ranks hold. Each gets back the whole gradient."""
        return divide_rows(whole, self.tp, self.counts)

    def join(self, share: Tensor) -> Tensor:
        """All tokens, to be used as they are without sequence parallelism."""
        whole = self.tp.all_gather_rows(share.detach(), self.counts)
        if not share.requires_grad:
            return whole
        # A use of the result gives every rank the whole gradient, but a use of its `copy_to_tp` gives a term.
        reduce_scatter = partial(self.tp.reduce_scatter_rows, counts=self.counts)
        copy = linear_map(share, lambda _: whole.detach(), reduce_scatter)
        joined = linear_map(share, lambda _: whole.detach(), self.take)
        return with_copy(joined, copy, self.tp)

    def run(self, block: Any, share: Tensor, *arguments: Any, exact: bool = False) -> Tensor:
        """This rank's share of `block(all tokens, *arguments)`. With `exact`, no sum may cross ranks."""
        gives_term = is_summed(block, self.tp) and not exact and not _has_hooked_sum(block)
        function = block.term if gives_term else block
        whole = self.join(share)
        dropped = _DroppedInput(whole) if self._gathers_again and torch.is_grad_enabled() else None
        if dropped is None:
            result = function(whole, *arguments)
        else:
            with torch.autograd.graph.saved_tensors_hooks(dropped.pack, _unpack):
                result = function(whole, *arguments)
        result = sum_rows(result, self.tp, self.counts) if gives_term else self.divide(result)
        if dropped is None or not result.requires_grad:
            return result
        gather = partial(self.tp.all_gather_rows, counts=self.counts)
        return _GatherAgain.apply(result, share.detach(), gather, weakref.ref(dropped))

    @contextmanager
    def summing_gradients(self, *modules: nn.Module | None) -> Iterator[None]:
        """For modules that each rank applies to its share, and whose weights so get a part of a gradient."""
        trained = []
        for module in filter(None, modules):
            for part in module.modules():
                weights = part._parameters.items()
                trained += [(part, name, weight) for name, weight in weights if weight is not None]
        for part, name, weight in trained:
            part._parameters[name] = copy_to_tp(weight, self.tp)  # type: ignore[assignment]
        try:
            yield
        finally:
            for part, name, weight in trained:
                part._parameters[name] = weight


def _has_hooked_sum(block: nn.Module) -> bool:
    """A hook on a module must see its whole result, which `term` never makes."""
    summed = (module for module in block.modules() if isinstance(module, Summed))
    return any(module._forward_hooks or module._forward_pre_hooks for module in summed)


class _DroppedInput:
    """Stands in for a block's gathered input, wherever autograd would save that or a view of it."""

    def __init__(self, whole: Tensor) -> None:
        # A weak reference, since an address could be another tensor's once the input is freed.
        self._storage = weakref.ref(whole.untyped_storage())
        self._dtype = whole.dtype
        self.gathered: Tensor | None = None  # set when the block's backward pass begins

    def pack(self, tensor: Tensor) -> "Tensor | _SavedView":
        if tensor.untyped_storage() is self._storage() and tensor.dtype == self._dtype:
            return _SavedView(self, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        return tensor.detach()  # a result that is saved with its own node would never be freed


class _SavedView(NamedTuple):
    input: _DroppedInput
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _unpack(saved: Tensor | _SavedView) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    assert saved.input.gathered is not None
    return saved.input.gathered.as_strided(saved.shape, saved.strides, saved.offset)


class _GatherAgain(torch.autograd.Function):
    """Follows a block's result, so that all ranks gather at the same point, whatever each of them saved."""

    @staticmethod
    def forward(
        ctx: Any,
        result: Tensor,
        share: Tensor,
        gather: Callable[[Tensor], Tensor],
        dropped: "weakref.ref[_DroppedInput]",
    ) -> Tensor:
        ctx.save_for_backward(share)
        ctx.gather = gather
        ctx.dropped = dropped  # weak, so that the gathered tensor goes with the last node that needs it
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        gathered = ctx.gather(*ctx.saved_tensors)
        if dropped := ctx.dropped():
            dropped.gathered = gathered
        return grad, None, None, None
