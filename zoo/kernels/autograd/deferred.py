"""Lets the products that give the weights' gradients wait until after the backward pass.

Nothing else in the backward pass needs them, so a pipeline can do them while it would otherwise be idle.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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


def current_queue() -> "WeightGradients | None":
    """Where the products of this thread's forward pass will wait, if they are to."""
    return _current.queue


class WeightGradients:
    """The products that one forward pass's backward pass has left to do, with the tensors that they need."""

    def __init__(self) -> None:
        self._products: dict[Tensor, list[Callable[[], Tensor]]] = defaultdict(list)  # by their weight
        self._batches: list[tuple[list[Tensor], Callable[[], None]]] = []

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Wrap the forward pass. The backward pass would not do, since a GPU's runs in another thread."""
        _current.queue = self
        try:
            yield
        finally:
            _current.queue = None

    def hold_back(self, weights: Iterable[Tensor], then: Callable[[], None]) -> None:
        """Take back the gradients of `weights`. `accumulate` calls `then` once it has done theirs."""
        weights = list(weights)
        for weight in weights:
            if weight.grad is not None:
                self._products[weight].append(weight.grad.detach)
                weight.grad = None
        self._batches.append((weights, then))

    def accumulate(self) -> None:
        """Compute the products, and add each to its weight's `grad`."""
        for weights, then in self._batches:
            self.accumulate_for(weights)
            then()
        self._batches.clear()
        self.accumulate_for(list(self._products))

    @torch.no_grad()
    def accumulate_for(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            products = self._products.pop(weight, [])
            while products:
                _add_gradient(weight, products.pop())


def _add_gradient(weight: Tensor, product: Callable[[], Tensor]) -> None:
    if weight.grad is None:
        weight.grad = product().to(weight.dtype).contiguous().view(weight.shape)
    elif isinstance(product, DenseProduct) and product.left.dtype == weight.dtype == torch.float32:
        weight.grad.addmm_(product.left, product.right)  # which spares a temporary of the weight's size
    else:
        gradient = product()
        weight.grad.view(gradient.shape).add_(gradient)


def weight_gradient(weight: Tensor | None) -> Callable[[Callable[[], Tensor]], Tensor | None]:
    """Call this in the forward pass. The backward pass gives the result a function for `weight`'s gradient.

    The result then returns that gradient, or returns None and keeps the function for later.
    """
    queue = _current.queue
    parameter = None if queue is None or weight is None else _parameter_of(weight)
    if queue is None or parameter is None:
        return lambda product: product()
    return lambda product: queue._products[parameter].append(product)


def _parameter_of(weight: Tensor) -> Tensor | None:
    """The leaf that `weight` is, in its own shape or as an unfolded stack.

    The gradient of a weight that is computed from others must go on through the graph, which ends with the
    backward pass.
    """
    if weight.is_leaf:
        return weight
    base = weight._base
    if base is None or not (base.is_leaf and weight.dim() == 3 and weight.is_contiguous()):
        return None
    return base if base.shape == (weight.shape[0] * weight.shape[1], weight.shape[2]) else None
