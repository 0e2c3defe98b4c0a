"""Carries out one stage's forward and backward passes, in the order of its schedule."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from parallel.mesh import Pipeline
from zoo.core.batch import Chunk
from zoo.kernels.autograd.deferred import WeightGradients
from zoo.training.pipeline.inbox import Inbox
from zoo.training.pipeline.order import Action, stage_orders
from zoo.training.trainer import Trainer


class _Graph(NamedTuple):
    """The two ends of a forward pass that awaits its backward pass."""

    input: Tensor | None
    output: Tensor


class PipelineRun:
    """A stage holds a micro-batch's tensors only from its forward pass until its backward pass.

    With `defers_weights`, a schedule that has actions for the weights' gradients gets them computed there.
    Otherwise those actions find nothing left to do.
    """

    def __init__(
        self,
        trainer: Trainer,
        pipeline: Pipeline,
        microbatches: Sequence[Sequence[Chunk]],
        *,
        defers_weights: bool,
    ) -> None:
        self._root = trainer.root
        self._stage = trainer.stage
        self._ranges = trainer.network.range_by_number
        self._defers_weights = defers_weights and pipeline == "zero-bubble"
        orders = stage_orders(pipeline, trainer.mesh.pp.size, len(microbatches))
        self._order = orders[trainer.mesh.pp.rank]
        self._inbox = Inbox(self._stage, orders, microbatches)
        # Both are by range and micro-batch.
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._weight_gradients: dict[tuple[int, int], WeightGradients] = {}

    def run(self) -> None:
        passes = {"forward": self._forward, "backward": self._backward, "weights": self._weights}
        for action in self._order:
            self._inbox.clear_links(action)
            passes[action.kind](action)

    def _forward(self, action: Action) -> None:
        layer_range = self._ranges[action.range]
        key = (action.range, action.microbatch)
        hidden = None if layer_range.first else self._inbox.take(action).requires_grad_()
        if self._defers_weights:
            self._weight_gradients[key] = WeightGradients()
        deferring = self._weight_gradients[key].deferring() if self._defers_weights else nullcontext()
        with self._working(action), deferring:
            output = self._root(hidden, index=action.microbatch, range_number=action.range)
            if not layer_range.last:
                self._stage.send_output(layer_range, output)
        self._graphs[key] = _Graph(hidden, output)

    def _backward(self, action: Action) -> None:
        layer_range = self._ranges[action.range]
        hidden, output = self._graphs.pop((action.range, action.microbatch))
        output_gradient = None if layer_range.last else self._inbox.take(action)
        with self._working(action):
            if output.requires_grad:  # it does not if all weights up to here are frozen
                output.backward(output_gradient)
            if hidden is not None:
                gradient = torch.zeros_like(hidden) if hidden.grad is None else hidden.grad
                self._stage.send(layer_range.inbound, self._stage.previous, gradient)

    def _weights(self, action: Action) -> None:
        if not self._defers_weights:
            return
        with self._working(action):
            self._weight_gradients.pop((action.range, action.microbatch)).accumulate()

    def _working(self, action: Action) -> AbstractContextManager[None]:
        return self._stage.timeline.work(action.kind, range=action.range, microbatch=action.microbatch)
