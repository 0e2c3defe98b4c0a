"""The backward passes and the kernels for a tensor's device."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from zoo.kernels import choose_kernels, gpu
from zoo.kernels.interface import Kernels


def of(x: Tensor) -> ModuleType:
    """The backward passes. Both packages offer the same functions, which the torch one documents."""
    return import_module("zoo.kernels.triton" if _takes_triton(x) else "zoo.kernels.torch")


def kernels_for(x: Tensor) -> Kernels:
    """For a caller that has no model of ours."""
    if of(x).__name__.endswith("triton"):
        return _triton_kernels()
    return _host_kernels("auto" if x.is_cpu and x.dtype != torch.float64 else "torch")


def _takes_triton(x: Tensor) -> bool:
    if not x.is_cuda or x.dtype == torch.float64:  # the kernels would round it to float32
        return False
    # The kernels that take only integers, to sort the choices of experts, are checked with every type.
    dtype = x.dtype if x.is_floating_point() else torch.bfloat16
    if fault := gpu.triton_fault(x.device, dtype, False):
        gpu.warn_of_plain_torch(fault)
    return not fault


@cache
def _triton_kernels() -> Kernels:
    return import_module("zoo.kernels.triton").TritonKernels()


@cache
def _host_kernels(name: str) -> Kernels:
    return choose_kernels(name, torch.device("cpu"))
