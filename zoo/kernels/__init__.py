"""One interface to the operations that a model is made of, with a back end for each kind of device."""

# The name `torch` is the back end's folder here.
from torch import bfloat16
from torch import device as Device
from torch import dtype as Dtype

from zoo.kernels.interface import Kernels


def choose_kernels(name: str, device: Device, exact: bool = False, dtype: Dtype = bfloat16) -> Kernels:
    """The kernels for `kernels=name` on `device`. A GPU's are checked in `dtype`."""
    if name == "torch":
        return Kernels()
    if device.type == "cuda":
        from zoo.kernels.gpu import gpu_kernels

        return gpu_kernels(device, dtype, exact)
    from zoo.kernels.cpu import cpu_kernels

    return cpu_kernels(exact)
