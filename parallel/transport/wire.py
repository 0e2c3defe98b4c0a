"""Pickles Python values for the other processes of one program. Importing this does not import torch."""

import ctypes
import functools
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

try:
    import cloudpickle
except ImportError:  # a checkout on a bare host may lack it; then only code that can be imported travels
    cloudpickle = None

if TYPE_CHECKING:
    import torch

_BasePickler: Any = pickle.Pickler if cloudpickle is None else cloudpickle.Pickler


def dumps(value: Any) -> memoryview:
    """Pickle `value`, lambdas and local classes too. Tensors go by value: detached, and on the CPU."""
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getbuffer()


def has_own_entries(tensor: "torch.Tensor") -> bool:
    """Whether a tensor's entries really lie at its address.

    They do not if the tensor only stands for others, as a DTensor does, or if its storage has been freed, as
    FSDP does with a parameter's.
    """
    import torch

    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or not _is_dense(tensor):
        return False
    try:
        address = tensor.data_ptr()
        storage_bytes = tensor.untyped_storage().nbytes()
        sizes_and_strides = list(zip(tensor.shape, tensor.stride(), strict=True))
    except (RuntimeError, ValueError):  # it is not initialised yet, or belongs to a transform such as vmap
        return False
    if tensor.numel() == 0:
        return True
    last_entry = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in sizes_and_strides)
    return address != 0 and (last_entry + 1) * tensor.itemsize <= storage_bytes


def bytes_of(tensor: "torch.Tensor") -> memoryview:
    """A tensor's entries in order. They are not copied if they already lie so in the host's memory."""
    if not has_own_entries(tensor):
        raise ValueError(f"a {type(tensor).__name__} that does not hold its own values cannot be sent")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if dense.nbytes == 0:
        return memoryview(bytearray())
    # This avoids numpy, which lacks some dtypes and would forbid resizing the tensor's storage ever after.
    array: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    array.owner = dense  # keeps the memory alive for as long as the view lives
    return memoryview(array).cast("B")


def send_by_value(module: ModuleType) -> None:
    """Pickle a module's classes and functions with their code, so that no other process has to import it."""
    if cloudpickle is not None:
        cloudpickle.register_pickle_by_value(module)


class SharedTensor:
    """A GPU tensor that another process of this host reads in place, by calling `open()`.

    Pickle it separately for each process that is to read it.
    """

    def __init__(self, tensor: "torch.Tensor") -> None:
        self.open: Callable[[], torch.Tensor] = lambda: tensor
        self._tensor = tensor

    def __getstate__(self) -> dict[str, Any]:
        from torch.multiprocessing import reductions

        rebuild, handle = reductions.reduce_tensor(self._tensor)
        return {"open": functools.partial(rebuild, *handle)}


class _Pickler(_BasePickler):
    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        # If torch has not been imported, no value is a tensor.
        tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
        if value_type is tensor_type and _is_dense(value):
            return _rebuild_tensor, (pickle.PickleBuffer(bytes_of(value)), value.dtype, tuple(value.shape))
        if value_type.__module__ != "builtins" and value_type.__reduce__ is BaseException.__reduce__:
            # Pickle would call the exception's constructor with `args`, which many classes do not accept.
            return _rebuild_exception, (value_type, value.args), vars(value)
        if isinstance(value, type | FunctionType):
            package = str(value.__module__).partition(".")[0]
            _send_by_value_unless_importable(package)
        if cloudpickle is None:
            return NotImplemented
        return super().reducer_override(value)


def _is_dense(tensor: "torch.Tensor") -> bool:
    """Whether a tensor is a plain array of values. The other kinds are left to torch's own pickling."""
    import torch

    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


@functools.cache
def _send_by_value_unless_importable(package: str) -> None:
    """Another process cannot import a file that was loaded by its path, so that file's code has to travel."""
    module = sys.modules.get(package)
    if package == "__main__" or module is None or module.__name__ != package:
        return
    is_importable = any(finder.find_spec(package, None) for finder in sys.meta_path)
    if not is_importable:
        send_by_value(module)


def _rebuild_tensor(data: bytearray, dtype: "torch.dtype", shape: tuple[int, ...]) -> "torch.Tensor":
    import torch

    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _rebuild_exception(exception_type: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return exception_type.__new__(exception_type, *args)
