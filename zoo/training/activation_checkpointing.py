"""Activation checkpointing: each layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import Tensor
from torch.autograd.graph import save_on_cpu

from parallel.sequence import TokenShares
from zoo.core.adapters import AdapterChoice
from zoo.core.batch import Batch
from zoo.definition.network import Network


@contextmanager
def checkpointed_layers(network: Network, offloads: bool = False) -> Iterator[None]:
    """Checkpoint this stage's layers within the block. With `offloads`, their inputs wait on the host."""
    layers = [network.layers[index] for index in network.local]
    for layer in layers:
        layer.forward = partial(_checkpointed_forward, layer.forward, network.adapters, offloads)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _checkpointed_forward(
    forward: Callable[..., Tensor],
    adapters: AdapterChoice,
    offloads: bool,
    x: Tensor,
    batch: Batch,
    *shares: TokenShares,
) -> Tensor:
    from torch.utils.checkpoint import checkpoint

    bundle_tensors = dict(batch.bundle.tensors)
    generator = batch.dropout_generator
    generator_state = None if generator is None else generator.get_state()

    def run_layer(x: Tensor) -> Tensor:
        # The second run must see what the first saw. By then, later layers may have replaced tensors of the
        # bundle and drawn from the generator, and another micro-batch may have chosen the adapters.
        batch.bundle.tensors = dict(bundle_tensors)
        adapters.follow(batch)
        if generator is not None and generator_state is not None:
            generator.set_state(generator_state)
        return forward(x, batch, *shares)

    # The layer's input is the one tensor that `checkpoint` saves outside the layer.
    with save_on_cpu(pin_memory=True) if offloads and x.is_cuda else nullcontext():
        return checkpoint(run_layer, x, use_reentrant=False)
