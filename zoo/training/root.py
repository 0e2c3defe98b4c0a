"""The module through which training runs a stage, so that FSDP2 sees where each pass begins and ends."""

from collections.abc import Callable

from torch import Tensor, nn

from zoo.definition.network import Network

_RunMicrobatch = Callable[[Tensor | None, int, int], Tensor]


class _Ends(nn.Module):
    """The weights outside the layers. They are one unit, since the head may be tied to the embedding.

    Its forward pass includes the loss, which uses the head's weights.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.embedding = network.embedding
        self.final = network.final
        self.head = network.head

    def forward(self, hidden: Tensor | None, run: _RunMicrobatch, index: int, range_number: int) -> Tensor:
        return run(hidden, index, range_number)


class RootModule(nn.Module):
    """Its forward pass is all of one range's work on the micro-batch `index`, the loss included.

    Each pass over the micro-batches sets `run_microbatch` for as long as it lasts. Without an `index`, the
    forward pass does no work.
    """

    run_microbatch: _RunMicrobatch

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.layers = network.layers
        self.ends = _Ends(network)
        self._ranges = network.range_by_number

    @property
    def layers_by_range(self) -> list[list[nn.Module]]:
        ranges = self._ranges.values()
        return [[self.layers[index] for index in layer_range.layers] for layer_range in ranges]

    def forward(self, hidden: Tensor | None, *, index: int | None = None, range_number: int = 0) -> Tensor:
        if index is None:
            assert hidden is not None
            return hidden.clone()
        layer_range = self._ranges[range_number]
        if layer_range.first or layer_range.last:
            return self.ends(hidden, self.run_microbatch, index, range_number)
        output = self.run_microbatch(hidden, index, range_number)
        # A range without layers gives back a view of its input, of which FSDP2 would warn.
        return output if layer_range.layers else output.clone()
