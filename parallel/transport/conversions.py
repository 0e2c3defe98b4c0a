"""How the values of Python's, numpy's and torch's own classes travel as data."""

import pickle
import re
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PosixPath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from parallel.transport import wire
from parallel.transport.vocabulary import Conversion, NotData, Vocabulary

# A tensor of a quantised type cannot be made from bytes alone.
_DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (int, float, list, set, dict)}


def allow_standard_classes(vocabulary: Vocabulary) -> None:
    conversions: dict[type, Conversion] = {
        complex: Conversion(lambda number: (number.real, number.imag), complex),
        range: Conversion(_bounds, range),
        slice: Conversion(_bounds, slice),
        type(...): Conversion(lambda _: (), lambda: ...),
        set: Conversion(_items, set),
        frozenset: Conversion(_items, frozenset),
        deque: Conversion(lambda queue: (list(queue), queue.maxlen), deque),
        Counter: Conversion(_entries, Counter),
        OrderedDict: Conversion(_entries, OrderedDict),
        defaultdict: Conversion(_defaultdict_parts, _defaultdict_from),
        PosixPath: Conversion(_text, PosixPath),
        UUID: Conversion(_text, UUID),
        re.Pattern: Conversion(lambda pattern: (pattern.pattern, pattern.flags), re.compile),
        torch.Size: Conversion(_items, torch.Size),
        torch.device: Conversion(_text, torch.device),
        torch.dtype: Conversion(_text, _DTYPES.__getitem__),
        Tensor: Conversion(_tensor_parts, _tensor_from),
        torch.nn.Parameter: Conversion(_tensor_parts, _tensor_from),
        np.ndarray: Conversion(_array_parts, _array_from),
    }
    for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]:
        conversions[np.dtype(code).type] = Conversion(_array_parts, lambda *parts: _array_from(*parts)[()])
    for cls, conversion in conversions.items():
        vocabulary.allow_class(cls, conversion)


def _bounds(span: range | slice) -> tuple[Any, ...]:
    return span.start, span.stop, span.step


def _items(collection: Any) -> tuple[list[Any]]:
    return (list(collection),)


def _entries(mapping: Any) -> tuple[dict[Any, Any]]:
    return (dict(mapping),)


def _text(value: Any) -> tuple[str]:
    return (str(value),)


def _defaultdict_parts(mapping: defaultdict[Any, Any]) -> tuple[str, dict[Any, Any]]:
    factory: Any = mapping.default_factory
    if factory not in _DEFAULT_FACTORIES.values():
        raise NotData(f"a defaultdict that calls {factory!r} does not travel as data")
    return factory.__name__, dict(mapping)


def _defaultdict_from(factory_name: str, entries: dict[Any, Any]) -> defaultdict[Any, Any]:
    return defaultdict(_DEFAULT_FACTORIES[factory_name], entries)


def _tensor_parts(tensor: Tensor) -> tuple[pickle.PickleBuffer, str, list[int]]:
    if not wire.has_own_entries(tensor):
        raise NotData("only a dense tensor that holds its own values travels as data")
    return pickle.PickleBuffer(wire.bytes_of(tensor)), str(tensor.dtype), list(tensor.shape)


def _tensor_from(data: bytearray, dtype_name: str, shape: list[int]) -> Tensor:
    dtype = _DTYPES[dtype_name]
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(shape)


def _array_parts(array: Any) -> tuple[bytearray, Any, list[int]]:
    if array.dtype.hasobject:
        raise NotData("an array of Python objects does not travel as data")
    return bytearray(array.tobytes()), np.lib.format.dtype_to_descr(array.dtype), list(array.shape)


def _array_from(data: bytearray, dtype_description: Any, shape: list[int]) -> np.ndarray:
    # `frombuffer` refuses a type that holds Python objects, whose bytes would be addresses.
    return np.frombuffer(data, np.lib.format.descr_to_dtype(dtype_description)).reshape(shape)
