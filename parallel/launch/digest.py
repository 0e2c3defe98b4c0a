"""A digest of a value that is the same in every process, whatever its memory addresses and its hash seed.

Launched ranks compare digests to learn whether they have all made the same call.
"""

import hashlib
from collections.abc import Iterator, Mapping, Set
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from parallel.transport import wire

_SCALAR_TYPES = {type(None), bool, int, float, complex, str}


def digest(value: Any, enclosing: tuple[int, ...] = ()) -> bytes:
    """Code counts by its name, a tensor by its content, and an object with `fingerprint()` by that.

    `enclosing` has the ids of the values that contain this one, so that a cycle of references ends.
    """
    hasher = hashlib.sha256(type(value).__qualname__.encode())
    if id(value) not in enclosing:
        for chunk in _content(value, (*enclosing, id(value))):
            hasher.update(chunk)
    return hasher.digest()


def _content(value: Any, enclosing: tuple[int, ...]) -> Iterator[bytes | bytearray | memoryview]:
    if type(value) in _SCALAR_TYPES or _is_sequence_of_scalars(value):
        yield ascii(value).encode()
    elif isinstance(value, type | FunctionType | BuiltinFunctionType):
        yield f"{value.__module__}.{value.__qualname__}".encode()
    elif callable(getattr(type(value), "fingerprint", None)):
        yield digest(value.fingerprint(), enclosing)
    elif isinstance(value, Tensor):
        yield from _tensor_content(value, enclosing)
    elif isinstance(value, bytes | bytearray):
        yield value
    elif isinstance(value, list | tuple):
        yield from (digest(item, enclosing) for item in value)
    elif isinstance(value, Set | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        yield from sorted(digest(item, enclosing) for item in items)
    else:
        yield digest(_pickled_state(value), enclosing)


def _is_sequence_of_scalars(value: Any) -> bool:
    """Such a sequence, as of token ids, is hashed at once, which is much faster than item by item."""
    return type(value) in (list, tuple) and set(map(type, value)) <= _SCALAR_TYPES


def _tensor_content(tensor: Tensor, enclosing: tuple[int, ...]) -> Iterator[bytes | memoryview]:
    """A tensor that holds no values of its own, such as a DTensor, counts by its dtype and shape alone."""
    if is_lazy(tensor):
        return
    if tensor.is_nested:
        yield digest(tensor.unbind(), enclosing)
        return
    yield f"{tensor.dtype}{list(tensor.shape)}".encode()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided and not tensor.is_meta:
        tensor = tensor.to_dense()
    if wire.has_own_entries(tensor):
        yield wire.bytes_of(tensor)


def _pickled_state(value: Any) -> Any:
    """What pickle would keep of an object. An object that cannot be pickled counts by its type alone."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
