"""Steps an optimizer whose state stays in the host's memory, while its weights are on a GPU.

The state visits the GPU one bucket at a time. The arithmetic is therefore the GPU's, as without offloading.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn, optim

from zoo.core.rank_options import OFFLOAD_BUCKET_VALUES

# A parameter of the optimizer on the host, and the weight on the GPU that it stands for.
_Pair = tuple[nn.Parameter, nn.Parameter]


def host_parameter(shape: Sequence[int]) -> nn.Parameter:
    """Stands for a weight, with no memory. torch makes and loads a parameter's state on its device."""
    return nn.Parameter(torch.zeros((), dtype=torch.float32, device="cpu").expand(tuple(shape)))


def step_in_buckets(
    on_host: optim.Optimizer, make: Callable[[list[nn.Parameter]], optim.Optimizer], pairs: Sequence[_Pair]
) -> None:
    """Update each weight that has a gradient. `make` gives an optimizer like `on_host` for some weights."""
    [options] = on_host.param_groups
    for bucket in _buckets(pairs):
        on_gpu = make([weight for _, weight in bucket])
        states = {index: on_host.state[key] for index, (key, _) in enumerate(bucket) if key in on_host.state}
        groups = [options | {"params": list(range(len(bucket)))}]
        on_gpu.load_state_dict({"state": states, "param_groups": groups})
        on_gpu.step()
        for key, weight in bucket:
            _store(on_gpu.state.pop(weight, {}), on_host.state[key])


def _buckets(pairs: Sequence[_Pair]) -> Iterator[list[_Pair]]:
    """A weight that is larger than a bucket gets one to itself."""
    bucket: list[_Pair] = []
    value_count = 0
    for key, weight in pairs:
        if weight.grad is None:
            continue
        if bucket and value_count + weight.numel() > OFFLOAD_BUCKET_VALUES:
            yield bucket
            bucket = []
            value_count = 0
        bucket.append((key, weight))
        value_count += weight.numel()
    if bucket:
        yield bucket


def _store(state: dict[str, object], host_state: dict[str, object]) -> None:
    for field, value in state.items():
        stored = host_state.get(field)
        if not isinstance(value, Tensor):
            host_state[field] = value
        elif isinstance(stored, Tensor):
            stored.copy_(value)
        else:
            host_state[field] = value.cpu()
