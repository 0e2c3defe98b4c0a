"""Gradients that enter the backward pass from outside the loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gradients: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *ctx.gradients


def inject(x: Tensor, tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """`x`, such that a backward pass through it also gives `tensors` these `gradients`."""
    return _Inject.apply(x, gradients, *tensors)
