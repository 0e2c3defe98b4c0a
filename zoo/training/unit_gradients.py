"""Makes all copies of an FSDP2 unit sum the gradients of the same weights, at the same time.

FSDP2 sums whichever gradients a unit has once its backward pass ends. But a replica's samples may leave a
weight unused, and under zero-bubble most gradients are computed only later.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.kernels.autograd.deferred import WeightGradients, current_queue
from zoo.training.gradient_injection import inject_gradients


class _Marker(torch.autograd.Function):
    """Calls `reached` in the backward pass, before the nodes that gave `inputs`.

    Autograd runs the latest node first, so the weights that were used after this have their gradients.
    """

    @staticmethod
    def forward(ctx: Any, reached: Callable[[], None], *inputs: Tensor) -> Tensor:
        ctx.reached = reached
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        ctx.reached()
        return (None,) * len(ctx.needs_input_grad)


class UnitGradients:
    """The two forward hooks of a unit, whose weights have `names` in their modules.

    `sum_late` sums gradients after the backward pass. Without it, the unit's products cannot be put off.
    """

    def __init__(
        self,
        names: Sequence[tuple[nn.Module, str]],
        device: torch.device,
        sum_late: Callable[[], None] | None,
    ) -> None:
        self._names = names
        self._device = device
        self._sum_late = sum_late
        self._marker: Tensor | None = None

    def before_forward(self, _: nn.Module, inputs: Sequence[Any]) -> None:
        weights = [getattr(module, name) for module, name in self._names]
        trained = [weight for weight in weights if weight.requires_grad]
        # This puts the marker in the graph even if no input needs a gradient.
        anchor = torch.empty(0, device=self._device, requires_grad=bool(trained))
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        self._marker = _Marker.apply(partial(self._end_backward, trained, current_queue()), anchor, *tensors)

    def after_forward(self, _: nn.Module, inputs: Sequence[Any], output: Tensor | None) -> Tensor | None:
        marker, self._marker = self._marker, None
        if output is None:
            # Checkpointing has ended a second run early. The marker would keep all that the run computed.
            return None
        assert marker is not None
        return inject_gradients(output, [marker], [marker.detach()])

    def _end_backward(self, weights: Sequence[Tensor], queue: WeightGradients | None) -> None:
        if queue is not None and self._sum_late is not None:
            queue.hold_back(weights, then=partial(self._end_products, weights))
            return
        if queue is not None:
            queue.accumulate_for(weights)
        _give_zero_gradients(weights)

    def _end_products(self, weights: Sequence[Tensor]) -> None:
        assert self._sum_late is not None
        if weights:
            _give_zero_gradients(weights)
            self._sum_late()


def require_gradient_if_trained(embedding: nn.Module, _: Sequence[Any], output: Tensor) -> Tensor:
    """A forward hook for the embedding, of which perhaps only a tower is trained.

    A rank whose tokens hold no image would then skip the layers' backward pass, and its collectives.
    """
    if output.requires_grad or not torch.is_grad_enabled():
        return output
    return output.detach().requires_grad_(any(weight.requires_grad for weight in embedding.parameters()))


def _give_zero_gradients(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        if weight.grad is None:
            weight.grad = weight.new_zeros(weight.shape)
