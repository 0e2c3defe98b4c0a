"""Products that have gradients, whatever the form of their weight."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from parallel.matrix import DenseMatrix, Matrix
from zoo.kernels import backend
from zoo.kernels.autograd.deferred import DenseProduct, weight_gradient
from zoo.kernels.autograd.operation import Inputs, unit_stride, with_backward
from zoo.kernels.interface import Kernels
from zoo.kernels.products import matmul


class _Differentiable(Matrix):
    weight: Tensor | None = None  # if it is trained

    def product(self, x: Tensor, bias: Tensor | None = None, *, precise: bool = False) -> Tensor:
        if x.dim() != 2:
            return self.product(x.flatten(0, -2), bias, precise=precise).unflatten(0, x.shape[:-1])
        dtype = x.dtype
        needs_grad_x = x.requires_grad
        needs_grad_bias = bias is not None and bias.requires_grad
        now_or_later = weight_gradient(self.weight)

        def kernel(x: Tensor, _: Tensor | None, bias: Tensor | None) -> Tensor:
            if bias is not None:
                bias = bias.to(dtype)
            return self.for_inference(dtype).product(x, bias, precise=precise)

        def backward(grad: Tensor, x: Tensor | None, weight: Tensor | None) -> Inputs:
            grad = grad.to(dtype)
            grad_x = matmul(grad, self._values(weight).to(dtype)) if needs_grad_x else None
            grad_weight = None if x is None else now_or_later(DenseProduct(grad.T, x))
            grad_bias = grad.sum(0, dtype=torch.float32) if needs_grad_bias else None
            return grad_x, grad_weight, grad_bias

        x = unit_stride(x)
        return with_backward(kernel, (x, self.weight, bias), backward, self._keeping(x))

    def routed_product(self, x: Tensor, experts: Tensor) -> Tensor:
        dtype = x.dtype
        needs_grad_x = x.requires_grad
        is_shared = x.dim() == 2
        now_or_later = weight_gradient(self.weight)

        def kernel(x: Tensor, _: Tensor | None) -> Tensor:
            return self.for_inference(dtype).routed_product(x, experts)

        def backward(grad: Tensor, x: Tensor | None, weight: Tensor | None) -> Inputs:
            passes = backend.of(grad)
            values = self._values(weight)
            grad_x = None
            if needs_grad_x:
                grad_x = passes.routed_product(grad, values.mT, experts)
                if is_shared:
                    grad_x = grad_x.sum(1)
            if x is None:
                return grad_x, None
            return grad_x, now_or_later(partial(passes.routed_weight_gradient, grad, x, experts, len(values)))

        return with_backward(kernel, (x, self.weight), backward, self._keeping(x))

    def grouped_product(self, x: Tensor) -> Tensor:
        dtype = x.dtype
        now_or_later = weight_gradient(self.weight)

        def kernel(x: Tensor, _: Tensor | None) -> Tensor:
            return self.for_inference(dtype).grouped_product(x)

        def backward(grad: Tensor, x: Tensor | None, weight: Tensor | None) -> Inputs:
            grad = grad.transpose(0, 1)
            grad_x = (grad @ self._values(weight).to(dtype)).transpose(0, 1)
            return grad_x, None if x is None else now_or_later(lambda: grad.mT @ x.transpose(0, 1))

        return with_backward(kernel, (x, self.weight), backward, self._keeping(x))

    def _keeping(self, x: Tensor) -> Callable[..., Inputs]:
        """Only the weight's gradient needs the input."""
        is_trained = self.weight is not None and self.weight.requires_grad
        return lambda _: (x if is_trained else None, self.weight)

    def _values(self, weight: Tensor | None) -> Tensor:
        return self.dense() if weight is None else weight


class TrainableMatrix(_Differentiable, DenseMatrix):
    """A master weight. It is cast and packed for each product, so no copy is kept."""

    weight: Tensor

    def __init__(self, weight: Tensor, kernels_for: Callable[[Tensor], Kernels]) -> None:
        self.weight = weight
        self._kernels_for = kernels_for

    def for_inference(self, dtype: torch.dtype) -> Matrix:
        weight = self.weight.detach().to(dtype)
        return self._kernels_for(weight).pack_briefly(weight)


class FrozenMatrix(_Differentiable):
    """A packed or quantised matrix that stays as it is. A backward pass unpacks it for a moment."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    @property
    def nbytes(self) -> int:
        return 0

    def for_inference(self, dtype: torch.dtype) -> Matrix:
        return self.matrix

    def dense(self) -> Tensor:
        return self.matrix.dense()

    def assign(self, weight: Tensor) -> None:
        self.matrix.assign(weight)

    def rows(self, ids: Tensor, first: int = 0) -> Tensor:
        return self.matrix.rows(ids, first)
