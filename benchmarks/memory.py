"""A process's resident memory, as Linux counts it."""

import ctypes
import gc
import re
from pathlib import Path


def reset_peak() -> int:
    """Give freed memory back and start a new peak. Returns the bytes that are left."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak(pid: int | str = "self") -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
