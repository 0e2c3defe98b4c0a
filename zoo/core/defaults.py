"""Keeps the caller's `torch.set_default_dtype` and `torch.set_default_device` out of zoo's calls."""

import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakSet

import torch

Call = TypeVar("Call", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


class _Float32Default:
    """Makes float32 the default dtype within a block.

    The default belongs to the whole process, so only the last block to end puts the caller's back.
    """

    _lock = threading.RLock()
    _caller_dtype: torch.dtype | None = None
    # This is a weak set because a count would stay too high for good, if a signal handler raised just as a
    # block began or ended.
    _open_blocks: "WeakSet[_Float32Default]" = WeakSet()

    def __enter__(self) -> None:
        with self._lock:
            self._open_blocks.add(self)
            if torch.get_default_dtype() != torch.float32:
                _Float32Default._caller_dtype = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._open_blocks.discard(self)
            if _Float32Default._caller_dtype and not self._open_blocks:
                torch.set_default_dtype(_Float32Default._caller_dtype)
                _Float32Default._caller_dtype = None


@contextmanager
def usual_defaults() -> Iterator[None]:
    """Within this block, new tensors are float32 and on the CPU, as they are in a worker."""
    # A device's context slows every call of torch, so it is entered only if needed.
    is_cpu_default = torch.get_default_device().type == "cpu"
    cpu_default = nullcontext() if is_cpu_default else torch.device("cpu")
    with _Float32Default(), cpu_default:
        yield


def with_usual_defaults(function: Call) -> Call:
    """Run `function` within `usual_defaults`. A generator that it returns has them too, while it runs."""

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        with usual_defaults():
            result = function(*args, **options)
        return _iterate_with_usual_defaults(result) if inspect.isgenerator(result) else result

    return call  # type: ignore[return-value]


def calls_with_usual_defaults(cls: Class) -> Class:
    """Apply `with_usual_defaults` to each public method of a class, inherited ones included."""
    for name in dir(cls):
        if name.startswith("_"):
            continue
        member = inspect.getattr_static(cls, name)
        if inspect.isfunction(member):
            setattr(cls, name, with_usual_defaults(member))
    return cls


def _iterate_with_usual_defaults(generator: Generator[Any, Any, Any]) -> Iterator[Any]:
    end = object()
    with closing(generator):
        while True:
            with usual_defaults():
                item = next(generator, end)
            if item is end:
                return
            yield item
