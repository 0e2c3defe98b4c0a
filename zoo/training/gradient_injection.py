"""Lets gradients that were computed elsewhere enter a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _InjectGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gradients: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *ctx.gradients


def inject_gradients(x: Tensor, tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Return `x`, such that a backward pass through it also gives each of `tensors` its gradient."""
    return _InjectGradients.apply(x, gradients, *tensors)
