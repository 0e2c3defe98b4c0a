"""Counts the bytes of live storages, and remembers what was alive when they were most."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import zoo

_ROOT = f"{Path(zoo.__file__).parent.parent}{os.sep}"
_PRODUCT = tuple(f"{_ROOT}{package}{os.sep}" for package in ("zoo", "parallel", "loaders"))
_FSDP = f"{Path(torch.__file__).parent / 'distributed' / 'fsdp'}{os.sep}"


@dataclass(slots=True, eq=False)
class Allocation:
    size: int
    file: str  # of the code that asked for it, which is zoo's or FSDP2's
    line: int
    born: int  # this and `died` are on the ledger's clock
    died: int = sys.maxsize
    kind: str | None = None

    @property
    def is_from_fsdp(self) -> bool:
        return self.file.startswith(_FSDP)

    @property
    def site(self) -> str:
        return f"{self.file.removeprefix(_FSDP).removeprefix(_ROOT)}:{self.line}"


class Ledger:
    """The memory of one device. Its clock ticks once for each allocation."""

    def __init__(self) -> None:
        self.clock = 0
        self.live: set[Allocation] = set()
        self.live_bytes = 0
        self.start_peak()

    def start_peak(self) -> None:
        self.peak_bytes = self.live_bytes
        self._peak_time = self.clock
        self._history = list(self.live)

    def allocate(self, size: int) -> Allocation:
        self.clock += 1
        file, line = _caller() if size else ("", 0)
        allocation = Allocation(size, file, line, born=self.clock)
        self.live.add(allocation)
        self._history.append(allocation)
        self.live_bytes += size
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            self._peak_time = self.clock
        return allocation

    def free(self, allocation: Allocation) -> None:
        allocation.died = self.clock
        self.live.remove(allocation)
        self.live_bytes -= allocation.size

    def at_peak(self) -> list[Allocation]:
        return [each for each in self._history if each.size and each.born <= self._peak_time <= each.died]


class Block:
    """The memory that a meta storage stands for. Only that storage refers to it, so they end together."""

    __slots__ = ("allocation", "ledger", "values")

    def __init__(self, ledger: Ledger, size: int) -> None:
        self.ledger = ledger
        self.allocation = ledger.allocate(size)
        self.values: torch.UntypedStorage | None = None  # on the host, if they are known

    def resize(self, size: int) -> None:
        if size != self.allocation.size:
            self.ledger.free(self.allocation)
            self.allocation = self.ledger.allocate(size)
            self.values = None

    def __del__(self) -> None:
        self.ledger.free(self.allocation)


def block_of(tensor: torch.Tensor) -> Block | None:
    """None for a real tensor, and for a meta tensor that stands for no memory."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    return getattr(tensor.untyped_storage(), "block", None)


def _caller() -> tuple[str, int]:
    frame = sys._getframe(2)
    while frame.f_back and not frame.f_code.co_filename.startswith((*_PRODUCT, _FSDP)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
