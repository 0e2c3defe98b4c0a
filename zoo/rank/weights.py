"""The calls that read and replace weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from loaders.tensors.kv_scales import Scales
from loaders.tensors.load import pieces_of, slices_of
from parallel.placement import Region
from parallel.transport.wire import SharedTensor
from zoo.rank.checksums import axis_checksums
from zoo.rank.held_weights import held_pieces
from zoo.rank.runtime import Runtime


@dataclass(frozen=True)
class WholeTensors:
    """An update for ranks that are callers too. Each rank takes its slices from its own tensors."""

    tensors: Mapping[str, Tensor]

    def slices(self, runtime: Runtime) -> dict[Region, Tensor]:
        pieces = pieces_of(runtime.module)
        if runtime.blueprint.lora:
            # The trained module declares only the adapter. The network for inference declares the base.
            pieces += pieces_of(runtime.stage.network)
        return slices_of(pieces, self.tensors)

    def fingerprint(self) -> dict[str, tuple]:
        """What launched ranks must agree on. Checksums stand for a tensor, so that it stays on its device."""
        return {key: (str(tensor.dtype), *axis_checksums(tensor)) for key, tensor in self.tensors.items()}


@dataclass(frozen=True)
class Slices:
    """One worker's part of an update."""

    parts: Mapping[Region, Tensor | SharedTensor]

    def slices(self, runtime: Runtime) -> dict[Region, Tensor]:
        return {region: _opened(part) for region, part in self.parts.items()}


def _opened(part: Tensor | SharedTensor) -> Tensor:
    if isinstance(part, Tensor):
        return part
    try:
        return part.open()
    except RuntimeError as error:
        raise ValueError(
            f"the workers cannot reach this GPU's tensors; pass them on the CPU: {error}"
        ) from None


def get_weight(runtime: Runtime, key: str) -> Tensor | None:
    """The whole tensor, on rank 0."""
    held = [
        (form, piece.read().cpu())
        for piece in held_pieces(runtime, key)
        for form in piece.forms
        if form.key == key
    ]
    whole = None
    for form, values in chain.from_iterable(runtime.mesh.world.gather_objects(held)):
        if whole is None:
            whole = torch.empty(form.stored_shape, dtype=values.dtype)
        form.view(whole).copy_(values)
    return whole


def update_weights(runtime: Runtime, update: WholeTensors | Slices, kv_scales: Scales | None) -> None:
    with runtime.mesh.world.together():
        slices = update.slices(runtime)
    runtime.update(slices)
    for gpu in {values.device for values in slices.values() if values.is_cuda}:
        torch.cuda.synchronize(gpu)  # the caller may overwrite its tensors once this returns
    if kv_scales is not None:
        runtime.set_kv_scales(kv_scales)
