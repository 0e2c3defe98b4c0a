"""Lets the products that give the weights' gradients wait until after the backward pass.

Nothing else in the backward pass needs them, so a pipeline can do them while it would otherwise be idle.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.kernels.products import matmul


@dataclass(frozen=True)
class DenseProduct:
    left: Tensor
    right: Tensor

    def __call__(self) -> Tensor:
        return matmul(self.left, self.right)


class _Current(threading.local):
    queue: "WeightGradients | None" = None


_current = _Current()


class WeightGradients:
    """The products that one forward pass's backward pass has left to do, with the tensors that they need."""

    def __init__(self) -> None:
        self._products: list[tuple[Tensor, Callable[[], Tensor]]] = []

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Wrap the forward pass. The backward pass would not do, since a GPU's runs in another thread."""
        _current.queue = self
        try:
            yield
        finally:
            _current.queue = None

    def accumulate(self) -> None:
        """Compute the products, and add each to its weight's `grad`."""
        while self._products:
            weight, product = self._products.pop()
            with torch.no_grad():
                _add_gradient(weight, product)


def _add_gradient(weight: Tensor, product: Callable[[], Tensor]) -> None:
    if weight.grad is None:
        weight.grad = product().to(weight.dtype).contiguous()
    elif isinstance(product, DenseProduct) and product.left.dtype == weight.dtype == torch.float32:
        weight.grad.addmm_(product.left, product.right)  # which spares a temporary of the weight's size
    else:
        weight.grad += product()


def weight_gradient(weight: Tensor | None) -> Callable[[Callable[[], Tensor]], Tensor | None]:
    """Call this in the forward pass. The backward pass gives the result a function for `weight`'s gradient.

    The result then returns that gradient, or returns None and keeps the function for later.
    """
    queue = _current.queue
    # The gradient of a weight that is computed from others must go on through the graph, which ends with the
    # backward pass.
    if queue is None or weight is None or not weight.is_leaf:
        return lambda product: product()
    return lambda product: queue._products.append((weight, product))
