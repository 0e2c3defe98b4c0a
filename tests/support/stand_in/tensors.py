"""What Python sees of a tensor's device. To torch's C++ every tensor is on the CPU."""

import threading
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device, checkpoint

from tests.support.stand_in.machine import HOST, machine, place_named, place_of, put, tensors_in, thread
from tests.support.stand_in.operations import Operations

_CPU = torch.device("cpu")


@contextmanager
def watching():
    with Functions(), Operations():
        yield


def install(patch):
    bootstrap, resize = threading.Thread._bootstrap_inner, torch.UntypedStorage.resize_
    backward = torch.autograd._engine_run_backward

    def run_thread(self):
        with watching():
            bootstrap(self)

    def run_backward(*args, **kwargs):
        with Functions():  # which stepped aside for the call of `backward`
            return backward(*args, **kwargs)

    def resize_storage(storage, size):
        if block := getattr(storage, "block", None):
            block.resize(size)
        return resize(storage, size)

    def describe_saved(tensor):
        """Within one of torch's own operations, where a tensor is saved, its `device` is the real one."""
        return {"shape": tensor.shape, "dtype": tensor.dtype, "device": place_of(tensor)}

    patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", describe_saved)
    patch.setattr(threading.Thread, "_bootstrap_inner", run_thread)
    patch.setattr(torch.autograd, "_engine_run_backward", run_backward)
    patch.setattr(torch.UntypedStorage, "resize_", resize_storage, raising=False)


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not machine.is_installed:
            return function(*args, **kwargs or {})
        if special := _SPECIAL.get(function):
            with torch._C.DisableTorchFunction():
                return special(*args, **kwargs or {})
        if function in _ATTRIBUTES:
            return function(*args, **kwargs or {})
        return _call(function, args, dict(kwargs or {}))


def _call(function, args, kwargs):
    device = kwargs.get("device")
    if device is None and _device.CURRENT_DEVICE is not None and function in _device._device_constructors():
        device = _device.CURRENT_DEVICE
    if kwargs.get("pin_memory"):
        return _pinned(_call(function, args, kwargs | {"pin_memory": False}))
    with torch._C.DisableTorchFunction():
        thread.place = max(map(place_of, tensors_in([*args[:3], *kwargs.values()])), default=HOST)
    asked = None if device is None else place_named(device)
    if asked not in (None, HOST):
        kwargs["device"] = _CPU
    if function in _FROM_DATA:
        place = thread.place if asked is None else asked
        return _moved(function(*args, **kwargs), place)
    outer, thread.asked = thread.asked, asked
    try:
        return function(*args, **kwargs)
    finally:
        thread.asked = outer


def _blank(like, place, dtype=None, **options):
    outer, thread.asked = thread.asked, place
    try:
        return torch.empty_like(like, dtype=dtype, device=_CPU, requires_grad=False, **options)
    finally:
        thread.asked = outer


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place, dtype, non_blocking):
        with torch._C.DisableTorchFunction():
            ctx.origin = place_of(tensor), tensor.dtype
            copy = _blank(tensor, place, dtype)
            copy.untyped_storage().is_page_locked = non_blocking and place == HOST
            return copy.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, *ctx.origin, False), None, None, None


def _moved(tensor, place, dtype=None, non_blocking=False):
    if place_of(tensor) == place:
        return tensor
    if hasattr(tensor, "__tensor_flatten__"):
        raise NotImplementedError(f"the stand-in cannot move a {type(tensor).__name__}")
    return _Move.apply(tensor, place, dtype, non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (_device_of(args[0]), args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    place = place_of(tensor) if device is None else place_named(device)
    if tensor.is_meta or device is not None and device.type == "meta":
        return tensor.to(*args, copy=copy, **kwargs)
    moved, thread.place = _moved(tensor, place, dtype, non_blocking), place
    options = {} if memory_format is None else {"memory_format": memory_format}
    return moved.to(dtype or tensor.dtype, copy=copy and moved is tensor, **options)


def _device_of(tensor):
    return tensor.device if (place := place_of(tensor)) == HOST else torch.device("cuda", place)


def _pinned(tensor):
    if place_of(tensor) != HOST:
        raise RuntimeError("only dense CPU tensors can be pinned")
    copy = tensor.clone()
    copy.untyped_storage().is_page_locked = True
    return copy


def _numpy(function, tensor, *args, **kwargs):
    if place_of(tensor) != HOST and not kwargs.get("force"):
        raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first")
    return function(_moved(tensor, HOST), *args, **kwargs)


def _copied(tensor, memo):
    return put(Tensor.__deepcopy__(tensor, memo), place_of(tensor))


_SPECIAL = {
    Tensor.device.__get__: _device_of,
    Tensor.is_cuda.__get__: lambda tensor: place_of(tensor) != HOST,
    Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and place_of(tensor) == HOST,
    Tensor.get_device: place_of,
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    Tensor.cuda: lambda tensor, device="cuda", **options: _to(
        tensor, f"cuda:{place_named(device)}", **options
    ),
    Tensor.type_as: _to,
    Tensor.pin_memory: _pinned,
    Tensor.is_pinned: lambda tensor: getattr(tensor.untyped_storage(), "is_page_locked", False),
    Tensor.tolist: lambda tensor: _moved(tensor.detach(), HOST).tolist(),
    Tensor.numpy: partial(_numpy, Tensor.numpy),
    Tensor.__array__: partial(_numpy, Tensor.__array__),
    Tensor.__deepcopy__: _copied,
    Tensor.record_stream: lambda tensor, stream: None,
}
_ATTRIBUTES = {
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "requires_grad", "ndim", "is_meta", "grad")
    ),
    *(Tensor.size, Tensor.stride, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_contiguous),
    *(torch.device, torch._C._nn._parse_to),
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
