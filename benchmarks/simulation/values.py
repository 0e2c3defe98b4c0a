"""The values that a simulated tensor can have: those of indices and counts that follow from the host's."""

import torch
from torch import Tensor

from benchmarks.simulation.ledger import block_of

_MOST_BYTES = 2**26
# What the host reads for any float, such as a loss or a gradient's norm. It only has to be finite.
_ANY_FLOAT = 1.0


def can_be_known(tensor: Tensor) -> bool:
    return not tensor.dtype.is_floating_point and tensor.untyped_storage().nbytes() <= _MOST_BYTES


def is_known(tensor: Tensor) -> bool:
    if not tensor.is_meta:
        return True
    block = block_of(tensor)
    return block is not None and block.values is not None


def values_of(tensor: Tensor) -> Tensor:
    """A real view of a known tensor's values."""
    if not tensor.is_meta:
        return tensor
    view = torch.empty(0, dtype=tensor.dtype)
    return view.set_(block_of(tensor).values, tensor.storage_offset(), tensor.shape, tensor.stride())


def assume(tensor: Tensor, values: Tensor) -> None:
    """Give `tensor` these real values, if it is all of its storage or the rest of that is known."""
    block = block_of(tensor)
    if block is None or not can_be_known(tensor):
        return
    if block.values is None and tensor.nbytes == block.allocation.size:
        block.values = torch.UntypedStorage(tensor.nbytes)
    if block.values is not None:
        values_of(tensor).copy_(values)


def forget(tensor: Tensor) -> None:
    if block := block_of(tensor):
        block.values = None


def read(tensor: Tensor) -> Tensor:
    """What the host gets when it reads `tensor`."""
    if is_known(tensor):
        return values_of(tensor)
    if tensor.dtype.is_floating_point:
        return torch.full(tensor.shape, _ANY_FLOAT, dtype=tensor.dtype)
    raise NotImplementedError(
        f"the step reads {tensor.dtype} values of shape {list(tensor.shape)} that only a real run would have"
    )
