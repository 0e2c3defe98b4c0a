"""One interface to the operations that a model is made of, with a back end for each kind of device."""

import torch

from zoo.kernels.reference import Kernels


def choose_kernels(name: str, device: torch.device) -> Kernels:
    """The inference kernels for `kernels=name` on `device`."""
    if name == "torch":
        return Kernels()
    if device.type == "cuda":
        from zoo.kernels.triton import TritonKernels

        return TritonKernels()
    from zoo.kernels.cpu import cpu_kernels

    return cpu_kernels()
