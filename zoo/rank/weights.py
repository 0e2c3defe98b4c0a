"""The calls that read and replace weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from loaders.tensors.kv_scales import Scales
from loaders.tensors.load import Gatherer, pieces_of, slices_of
from parallel.placement import Region
from parallel.transport.wire import SharedTensor
from zoo.rank.runtime import Runtime

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


@dataclass(frozen=True)
class WholeTensors:
    """An update for ranks that are callers too. Each takes its slices from its own tensors."""

    tensors: Mapping[str, Tensor]

    def slices(self, runtime: Runtime) -> dict[Region, Tensor]:
        # With `lora=`, the trained module declares only the adapter, and the network for inference the base.
        pieces = pieces_of(runtime.module)
        if runtime.blueprint.lora:
            pieces += pieces_of(runtime.stage.network)
        return slices_of(pieces, self.tensors)

    def fingerprint(self) -> dict[str, tuple]:
        """Exact sums along each axis stand for a tensor, which so stays on its device."""
        return {key: (str(tensor.dtype), *_sums(tensor)) for key, tensor in self.tensors.items()}


@dataclass(frozen=True)
class Slices:
    """One worker's part of an update."""

    parts: Mapping[Region, Tensor | SharedTensor]

    def slices(self, runtime: Runtime) -> dict[Region, Tensor]:
        try:
            return {form: own if isinstance(own, Tensor) else own.open() for form, own in self.parts.items()}
        except RuntimeError as error:
            raise ValueError(
                f"the workers cannot reach this GPU's tensors; pass them on the CPU: {error}"
            ) from None


def _sums(tensor: Tensor) -> list[Tensor]:
    bits = torch.atleast_2d(tensor).view(_INTEGERS[tensor.itemsize])
    return [bits.sum(axis, dtype=bits.dtype).cpu() for axis in (-1, -2)]


def get_weight(runtime: Runtime, key: str) -> Tensor | None:
    with runtime.weights() as module:
        return None if runtime.mesh.dp.rank else Gatherer(module, runtime.mesh.replica).gather(key)


def update_weights(runtime: Runtime, update: WholeTensors | Slices, kv_scales: Scales | None) -> None:
    with runtime.mesh.world.together():
        slices = update.slices(runtime)
    runtime.update(slices)
    for gpu in {values.device for values in slices.values() if values.is_cuda}:
        torch.cuda.synchronize(gpu)  # the caller may overwrite its tensors once this returns
    if kv_scales is not None:
        runtime.set_kv_scales(kv_scales)
