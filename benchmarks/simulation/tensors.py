"""What Python sees of a simulated tensor's device. To torch's C++, every such tensor is a meta tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from benchmarks.simulation import values
from benchmarks.simulation.ledger import Block, block_of
from benchmarks.simulation.operations import META, Operations

GPU = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}


@contextmanager
def simulated_tensors(operations: Operations) -> Iterator[None]:
    """Within this, a tensor that is made on `cuda` has no memory, and `operations` counts it."""
    devices = _Devices(operations)
    run_backward = torch.autograd._engine_run_backward
    resize = torch.UntypedStorage.resize_

    def run_backward_with_devices(*args: Any, **options: Any) -> Any:
        with devices:  # which has stepped aside for the call of `backward`
            return run_backward(*args, **options)

    def resize_with_block(storage: Any, size: int) -> Any:
        """This is how FSDP2 frees the weights that it has gathered."""
        if hasattr(storage, "block"):
            storage.block.resize(size)
        with unsimulated():
            return resize(storage, size)

    with (
        patch.object(torch.autograd, "_engine_run_backward", run_backward_with_devices),
        patch.object(torch.UntypedStorage, "resize_", resize_with_block),
        # Checkpointing compares the devices of what it saves, and torch's own operations save meta tensors.
        patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda tensor: tensor.shape),
        devices,
        operations,
    ):
        yield


@contextmanager
def unsimulated() -> Iterator[None]:
    """Within this, every tensor is what it really is."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class _Devices(TorchFunctionMode):
    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations
        self._special = {
            Tensor.device.__get__: self._device_of,
            Tensor.is_cuda.__get__: lambda tensor: self._device_of(tensor) == GPU,
            Tensor.is_cpu.__get__: lambda tensor: self._device_of(tensor) == _CPU,
            Tensor.is_meta.__get__: lambda tensor: self._device_of(tensor) == META,
            Tensor.to: self._to,
            Tensor.cpu: lambda tensor: self._to(tensor, _CPU),
            Tensor.new_empty: self._new_empty,
            Tensor.pin_memory: self._pinned,
            Tensor.record_stream: lambda tensor, stream: None,
            Tensor.tolist: partial(_read, Tensor.tolist),
            Tensor.numpy: partial(_read, Tensor.numpy),
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if special := self._special.get(function):
            return special(*args, **kwargs or {})
        return self._call(function, args, kwargs) if kwargs else function(*args)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("pin_memory"):
            return self._asking("pinned", function, *args, **kwargs | {"pin_memory": False})
        if kwargs.get("device") is None:
            return function(*args, **kwargs)
        asked = torch.device(kwargs["device"]).type
        if function in _FROM_DATA:  # torch moves their results where no mode sees it
            data = args[0] if isinstance(args[0], Tensor) else function(*args, **kwargs | {"device": _CPU})
            return self._to(data, kwargs["device"], kwargs.get("dtype") or data.dtype)
        if asked == "cuda":
            kwargs = kwargs | {"device": META}
        return self._asking(asked, function, *args, **kwargs)

    def _asking(self, asked: str, function: Any, *args: Any, **kwargs: Any) -> Any:
        outer = self._operations.asked
        self._operations.asked = asked
        try:
            return function(*args, **kwargs)
        finally:
            self._operations.asked = outer

    def _device_of(self, tensor: Tensor) -> torch.device:
        block = block_of(tensor)
        if block is None:
            return tensor.device
        return GPU if block.ledger is self._operations.gpu else _CPU

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (self._device_of(args[0]), args[0].dtype, *args[1:])
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
        if device is None or device.type == self._device_of(tensor).type:
            return tensor.to(copy=copy, **options)
        return self._asking(device.type, tensor.to, META, copy=True, **options)

    def _new_empty(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A short cut, since FSDP2 makes an empty tensor for each peer that keeps none of a weight."""
        if kwargs or args != (0,) or not (block := block_of(tensor)):
            return self._call(Tensor.new_empty, (tensor, *args), kwargs)
        with torch._C._DisableTorchDispatch():
            empty = tensor.new_empty(0)
        empty.untyped_storage().block = Block(block.ledger, 0)
        return empty

    def _pinned(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return self._asking("pinned", torch.empty, tensor.shape, dtype=tensor.dtype)


def _read(function: Any, tensor: Tensor, **options: Any) -> Any:
    with unsimulated():
        return function(values.read(tensor), **options)
