"""Checks all the tensors of an `update_weights` call, before any of them reaches the ranks."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from loaders.names import unwrapped
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.sources import InMemory
from parallel.transport.wire import has_own_entries
from zoo.checkpoint.saving.stored_weights import StoredWeights
from zoo.client.weights.names import is_lora_factor, key_of
from zoo.definition.blueprint import Blueprint

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


class Update(NamedTuple):
    tensors: dict[str, Tensor]  # by key, each in the model's shape
    scale_tensors: dict[str, Tensor]  # the KV cache's scales, by name


def read_update(
    named_tensors: NamedTensors, blueprint: Blueprint, stored: StoredWeights, on_gpu: bool
) -> Update:
    inventory = blueprint.held_inventory
    tensors: dict[str, Tensor] = {}
    scale_tensors = {}
    staging = _Staging(on_gpu)
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    for name, value in pairs:
        if SCALE_NAME.search(str(name)):
            scale_tensors[unwrapped(name)] = _plain_tensor(name, value).to("cpu", copy=True)
            continue
        if inventory.ignores(str(name)):
            continue
        key = key_of(blueprint, name)
        tensor = _checked_weight(blueprint, name, key, value)
        if key in tensors:
            raise ValueError(f"{name} is given twice")
        # An iterator may fill one buffer again and again, unless what it gives are a model's parameters.
        may_be_overwritten = isinstance(named_tensors, Iterator) and not isinstance(value, nn.Parameter)
        tensors[key] = staging.keep(tensor, may_be_overwritten, was_gathered=hasattr(value, "full_tensor"))
    staging.finish()

    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    for key in inventory.transposed_stacks(shapes, stored.transposed):
        tensors[key] = tensors[key].mT
    if clash := inventory.clash(InMemory(tensors)):
        raise ValueError(clash)
    if quantized := tensors.keys() & stored.quantized:
        raise ValueError(f"{min(quantized)} is quantised, and cannot be updated")
    return Update(tensors, scale_tensors)


def _checked_weight(blueprint: Blueprint, name: str, key: str, value: Any) -> Tensor:
    """`value` in the model's shape, or transposed if it is a stack of experts that may be stored so."""
    inventory = blueprint.held_inventory
    if key in inventory.index_bounds and isinstance(value, Tensor):
        if fault := inventory.index_fault(name, value):
            raise ValueError(fault)
        value = value.float()
    tensor = _plain_tensor(name, value)
    shape = inventory.shapes[key]
    if is_lora_factor(blueprint, key) and tensor.shape[:1] == shape[:1] and tensor.numel() == prod(shape):
        tensor = tensor.reshape(shape)  # PEFT joins the last axes of the experts' B
    if tensor.shape != shape and not inventory.transposed_stacks({key: tensor.shape}):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but the model's is {list(shape)}")
    if _overflows(tensor, blueprint.dtype):
        raise ValueError(f"{name} has values too large for {blueprint.dtype}")
    return tensor


class _Staging:
    """Keeps an update's tensors until all have been checked. Those on a GPU stay there, while it has room."""

    def __init__(self, is_model_on_gpu: bool) -> None:
        self._is_model_on_gpu = is_model_on_gpu
        self._free_bytes: dict[torch.device, int] = {}

    def keep(self, tensor: Tensor, may_be_overwritten: bool, was_gathered: bool) -> Tensor:
        if not tensor.is_cuda:
            return tensor.clone() if may_be_overwritten else tensor
        if not self._is_model_on_gpu:
            return tensor.cpu()
        gpu = tensor.device
        if gpu not in self._free_bytes:
            self._free_bytes[gpu] = torch.cuda.mem_get_info(gpu)[0] // 2
        if not may_be_overwritten and not was_gathered:
            return tensor  # the caller holds it anyway, so it takes no more memory
        self._free_bytes[gpu] -= tensor.nbytes
        device = gpu if self._free_bytes[gpu] >= 0 else "cpu"
        return tensor.to(device, copy=may_be_overwritten)

    def finish(self) -> None:
        """Wait for the copies, since the ranks read the tensors from other streams."""
        for gpu in self._free_bytes:
            torch.cuda.current_stream(gpu).synchronize()


def _plain_tensor(name: str, value: object) -> Tensor:
    """All of a weight's values, as a dense tensor of no subclass."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a floating-point tensor with values, not {value!r:.60}")
    if value.is_floating_point() and not (is_lazy(value) or value.is_meta or value.is_nested):
        tensor = value.detach()
        if hasattr(tensor, "full_tensor"):  # a DTensor
            tensor = tensor.full_tensor()
        if hasattr(tensor, "trigger_wait"):  # the result of a collective that may still be running
            tensor = tensor.trigger_wait()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if has_own_entries(tensor):
            return tensor.as_subclass(Tensor)
    raise ValueError(
        f"{name} must be a floating-point tensor with values of its own, "
        f"unlike this: a {type(value).__name__} of {value.dtype}"
    )


def _overflows(tensor: Tensor, dtype: torch.dtype) -> bool:
    # bfloat16 has the range of float32, so most updates need no look at their values.
    if torch.finfo(tensor.dtype).max < 2 * torch.finfo(dtype).max:
        return False
    return bool((tensor.to(dtype).isinf() & tensor.isfinite()).any())
