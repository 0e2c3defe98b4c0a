"""Takes in the hidden states and gradients that the other stages send during a training step."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

from parallel.transport.cuda import NcclCommunicator
from zoo.core.batch import Chunk
from zoo.engine.stage import Stage
from zoo.training.pipeline.order import Action
from zoo.training.pipeline.timetable import timetable


class Inbox:
    """Gives each action its input, whatever the order in which the inputs arrive.

    Tensors from one stage arrive as it sent them. Of two stages that interleave, each sends the other both
    hidden states and gradients, and may do so in another order than they are needed in.
    """

    def __init__(
        self, stage: Stage, orders: Sequence[Sequence[Action]], microbatches: Sequence[Sequence[Chunk]]
    ) -> None:
        self._stage = stage
        self._microbatches = microbatches
        self._ranges = stage.network.range_by_number
        self._early: dict[Action, Tensor] = {}
        # By neighbour, this stage's actions in the order in which that neighbour sends their inputs.
        self._expected: dict[int, deque[Action]] = {}
        for neighbour in {stage.previous, stage.next}:
            followers = [action.downstream(1) for action in orders[neighbour] if action.kind != "weights"]
            self._expected[neighbour] = deque(action for action in followers if action.range in self._ranges)

        # For `clear_links`: every action's ticks, and the actions that send to this stage, as they end.
        self._times: dict[Action, range] = {}
        self._senders: deque[Action] = deque()
        if isinstance(stage.mesh.pp, NcclCommunicator) and len(self._ranges) > 1:
            self._times = timetable(orders)
            senders = [action for action in self._times if action.kind != "weights"]
            senders.sort(key=lambda action: self._times[action].stop)
            self._senders.extend(action for action in senders if action.downstream(1).range in self._ranges)

    def clear_links(self, action: Action) -> None:
        """Over NCCL, take in all that the timetable has the other stages send before `action` starts.

        There a send is a kernel, which runs until it is received, and CUDA may wait for it before it loads
        another kernel or frees memory. Two stages that both went on with a send pending could so wait for
        each other for ever. That cannot happen under 1F1B, or where sends go through the host.
        """
        while self._senders and self._times[self._senders[0]].stop <= self._times[action].start:
            self._receive_until(self._senders.popleft().downstream(1))

    def take(self, action: Action) -> Tensor:
        """The hidden states for a forward pass, or for a backward pass the gradient of its output."""
        self._receive_until(action)
        return self._early.pop(action)

    def _receive_until(self, action: Action) -> None:
        source = self._stage.previous if action.kind == "forward" else self._stage.next
        while action not in self._early:
            arriving = self._expected[source].popleft()
            layer_range = self._ranges[arriving.range]
            boundary = layer_range.inbound if arriving.kind == "forward" else layer_range.outbound
            chunks = self._microbatches[arriving.microbatch]
            self._early[arriving] = self._stage.receive(boundary, source, chunks)
