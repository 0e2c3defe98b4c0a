"""The tensors of one file: safetensors, or a pickle from `torch.save`."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.files.stored_file import StoredFile
from loaders.tensors.sources import Source, Stored
from parallel.placement import Index

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class SafetensorsFile(Source):
    def __init__(self, file: StoredFile) -> None:
        self.file = file
        self.tensors = {}
        with self._open() as opened:
            self.metadata: dict[str, str] = opened.metadata() or {}
            for name in opened.keys():  # noqa: SIM118
                header = opened.get_slice(name)
                dtype = header.get_dtype()
                if dtype not in SAFETENSORS_DTYPES:
                    raise CheckpointError(f"{name} in {file.path} has the unsupported type {dtype}")
                self.tensors[name] = Stored(tuple(header.get_shape()), SAFETENSORS_DTYPES[dtype])

    def read(self, name: str, index: Index = ()) -> Tensor:
        # The file is mapped afresh each time, or all its pages would come to count as this rank's memory.
        with self._open() as opened:
            return opened.get_slice(name)[index] if index else opened.get_tensor(name)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self.file.reading() as path:
            try:
                opened = safe_open(path, "pt")
            except SafetensorError as error:
                raise _damaged_safetensors_error(self.file.path, error) from None
            with opened:
                yield opened


class PickleFile(Source):
    """A file from `torch.save`, read with the unpickler that builds nothing but tensors."""

    def __init__(self, file: StoredFile) -> None:
        self.file = file
        with file.reading() as path:
            self._can_be_mapped = zipfile.is_zipfile(path)  # torch's older format is no zip file
        self.tensors = {name: Stored.like(tensor) for name, tensor in self._load().items()}
        self._largest_size = max((prod(stored.shape) for stored in self.tensors.values()), default=0)
        self._loaded: dict[str, Tensor] = {}
        self._values_read = 0  # since the file was last mapped

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": {}, "_values_read": 0}

    def read(self, name: str, index: Index = ()) -> Tensor:
        size = prod(self.tensors[name].shape)
        self._values_read += size
        # Mapping the file afresh lets go of the pages that have been read so far.
        should_remap = self._can_be_mapped and self._values_read > self._largest_size // 2
        if should_remap or not self._loaded:
            self._loaded = self._load()
            self._values_read = size
        with self.file.reading():  # an earlier map would show whatever has been written to the file since
            return self._loaded[name].detach()[index]

    def release(self) -> None:
        self._loaded = {}

    def _load(self) -> dict[str, Tensor]:
        with self.file.reading() as path:
            return _unpickle(path, self.file.path, mmap=self._can_be_mapped)


def open_file(folder: Folder, name: str) -> Source:
    """The tensors of one safetensors file or pickle."""
    file = folder.weight_file(name)
    return SafetensorsFile(file) if name.endswith(".safetensors") else PickleFile(file)


def parse_tensors(data: bytes, path: Path) -> dict[str, Tensor]:
    """The tensors of a small file that was read whole from `path`."""
    if path.suffix != ".safetensors":
        return _unpickle(io.BytesIO(data), path)
    try:
        return safetensors.torch.load(data)
    except SafetensorError as error:
        raise _damaged_safetensors_error(path, error) from None


def _damaged_safetensors_error(path: Path, error: SafetensorError) -> CheckpointError:
    return CheckpointError(f"{path} is not a whole safetensors file: {error}")


def _unpickle(file: Path | io.BytesIO, path: Path, mmap: bool = False) -> dict[str, Tensor]:
    """Load the tensors in `file`. Errors call it `path`."""
    try:
        state = torch.load(file, "cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged pickle can raise anything
        cause = next((line for line in str(error).splitlines() if "Unsupported" in line), repr(error))
        raise CheckpointError(f"{path} is not a file of plain tensors: {cause.strip()}") from None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise CheckpointError(f"{path} does not map names to tensors")
    return state
