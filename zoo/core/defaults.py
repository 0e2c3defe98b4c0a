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


class _Float32:
    """The default dtype belongs to the process, so the last call to end puts the caller's back."""

    _lock = threading.RLock()
    _callers: torch.dtype | None = None
    # A count would stay too high for good if a signal handler raised just as a call began or ended.
    _calls: "WeakSet[_Float32]" = WeakSet()

    def __enter__(self) -> None:
        with self._lock:
            self._calls.add(self)
            if torch.get_default_dtype() != torch.float32:
                _Float32._callers = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._calls.discard(self)
            if _Float32._callers and not self._calls:
                torch.set_default_dtype(_Float32._callers)
                _Float32._callers = None


@contextmanager
def usual_defaults() -> Iterator[None]:
    """New tensors are float32 and on the CPU, as in a worker."""
    # A device's context slows every call of torch.
    with _Float32(), nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def with_usual_defaults(function: Call) -> Call:
    """A generator that it returns has them too, but only while it runs."""

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        with usual_defaults():
            result = function(*args, **options)
        return _steps(result) if inspect.isgenerator(result) else result

    return call  # type: ignore[return-value]


def calls_with_usual_defaults(kind: Class) -> Class:
    """`with_usual_defaults` on each public method, inherited ones included."""
    for name in dir(kind):
        if not name.startswith("_") and inspect.isfunction(method := inspect.getattr_static(kind, name)):
            setattr(kind, name, with_usual_defaults(method))
    return kind


def _steps(generator: Generator[Any, Any, Any]) -> Iterator[Any]:
    end = object()
    with closing(generator):
        while True:
            with usual_defaults():
                item = next(generator, end)
            if item is end:
                return
            yield item
