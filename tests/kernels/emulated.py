"""The C kernels built for aarch64 and run under qemu. Each call copies its tensors there and back."""

import ctypes
import struct
import subprocess
from pathlib import Path
from unittest import mock

import torch

from tests.support.tiny import new_folder
from zoo.kernels import cpu
from zoo.kernels.cpu import library

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
LEVELS = ["portable", "neon_dot"]
_PAGE = 4096


def kernels_at(level, exact=False):
    with mock.patch.object(library, "load_library", _Program):
        kernels = cpu.CpuKernels(level, exact)
    kernels.capture = lambda step: step  # a recording holds this process's addresses
    return kernels


class _Program:
    def __init__(self, sources, flags):
        folder = new_folder()
        built, program = folder / "kernels.so", folder / "program"
        subprocess.run(
            [COMPILER, *flags, "-shared", "-fPIC", *sources.glob("*.c"), "-o", built, "-lm"], check=True
        )
        subprocess.run([COMPILER, Path(__file__).with_suffix(".c"), "-o", program, "-ldl"], check=True)
        command = [EMULATOR, "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", program, built]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def omp_set_num_threads(self, count):
        """The emulated program keeps its own threads."""

    def __getattr__(self, name):
        return self, name


def call(function, *arguments):
    (program, name), spans, size = function, {}, 0
    for storage in (x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)):
        if storage.data_ptr() and storage.data_ptr() not in spans:
            spans[storage.data_ptr()] = size + storage.data_ptr() % _PAGE, storage.nbytes()
            size += (storage.nbytes() // _PAGE + 2) * _PAGE
    memory, words, is_offset = bytearray(size), b"", b""
    for address, (start, nbytes) in spans.items():
        memory[start : start + nbytes] = ctypes.string_at(address, nbytes)
    for x in arguments:
        span = spans.get(x.untyped_storage().data_ptr()) if isinstance(x, torch.Tensor) else None
        if isinstance(x, torch.Tensor):
            x = span and span[0] + x.storage_offset() * x.itemsize
        words += struct.pack("d" if type(x) is float else "q", x or 0)
        is_offset += bytes([span is not None])
    pipe = program.process.stdin
    pipe.write(struct.pack("64sqq", name.encode(), len(arguments), size) + words + is_offset + memory)
    pipe.flush()
    (status,), memory = struct.unpack("q", program.process.stdout.read(8)), program.process.stdout.read(size)
    for address, (start, nbytes) in spans.items():
        ctypes.memmove(address, memory[start : start + nbytes], nbytes)
    return status
