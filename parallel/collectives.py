"""The collectives of tensor parallelism, each with its backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel.communicator import Communicator

# The attribute in which `with_copy` keeps a tensor's result of `copy_to_tp`, by communicator.
_COPIES = "tp_copies"


class _Copy(torch.autograd.Function):
    """Does nothing in the forward pass, and sums the ranks' gradients in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: Communicator) -> Tensor:
        ctx.tp = tp
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.all_reduce(grad.clone(memory_format=torch.contiguous_format)), None


class _Reduce(torch.autograd.Function):
    """Sums the ranks' tensors in the forward pass, and passes the gradient on as it is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: Communicator) -> Tensor:
        return tp.all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Gather(torch.autograd.Function):
    """Joins the ranks' columns in the forward pass, and takes this rank's columns of the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: Communicator, sizes: Sequence[int]) -> Tensor:
        ctx.first_column = sum(sizes[: tp.rank])
        ctx.column_count = sizes[tp.rank]
        return tp.all_gather(x.contiguous(), sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.narrow(-1, ctx.first_column, ctx.column_count), None, None


def copy_to_tp(x: Tensor, tp: Communicator) -> Tensor:
    """Mark where each rank starts its own work on an `x` that all ranks hold, so that its gradients add."""
    if tp.size == 1 or not x.requires_grad:
        return x
    copies = vars(x).get(_COPIES, {})
    return copies[tp] if tp in copies else _Copy.apply(x, tp)


def with_one_gradient_sum(x: Tensor, tp: Communicator) -> Tensor:
    """Return `x`, such that all calls of `copy_to_tp` on the result share one all-reduce of their gradients.

    Other uses of the result are unaffected, so it can be handed to any module.
    """
    if tp.size == 1 or not x.requires_grad:
        return x
    alias = x.view_as(x)  # the copy refers to `x`, so keeping it on `x` itself would make a cycle
    return with_copy(alias, copy_to_tp(x, tp), tp)


def with_copy(x: Tensor, copy: Tensor, tp: Communicator) -> Tensor:
    """Return `x`, for which `copy_to_tp` gives `copy` from now on. Its maker sees to the gradients' sum."""
    vars(x)[_COPIES] = {tp: copy}
    return x


def as_term(whole: Tensor, tp: Communicator) -> Tensor:
    """This rank's term of a sum over tp that gives `whole`, a tensor that all ranks hold.

    Rank 0's term is `whole` and the other terms are zeros, but each passes the whole gradient back.
    """
    return whole if tp.rank == 0 else whole - whole.detach()


def reduce_from_tp(x: Tensor, tp: Communicator) -> Tensor:
    """The sum of the ranks' partial results. This may overwrite `x`."""
    if tp.size == 1:
        return x
    return _Reduce.apply(x, tp) if x.requires_grad else tp.all_reduce(x)


def gather_from_tp(x: Tensor, tp: Communicator, sizes: Sequence[int]) -> Tensor:
    """The ranks' columns side by side, where rank r has `sizes[r]` of them."""
    if tp.size == 1:
        return x
    return _Gather.apply(x, tp, sizes) if x.requires_grad else tp.all_gather(x, sizes)
