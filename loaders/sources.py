"""Named tensors that can be read a slice at a time."""

import hashlib
import warnings
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loaders.files import CheckpointError, inside, read_object
from parallel.placement import Index


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype


class Source(ABC):
    """A source is pickled to reach the workers, so it holds no open file until it is read."""

    tensors: dict[str, Stored]

    @abstractmethod
    def read(self, name: str, index: Index = ()) -> Tensor:
        """Part of a tensor, perhaps mapped from a file: copy what is to be kept."""


class SafetensorsFile(Source):
    _DTYPES = {
        "F64": torch.float64,
        "F32": torch.float32,
        "F16": torch.float16,
        "BF16": torch.bfloat16,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E5M2": torch.float8_e5m2,
        "I64": torch.int64,
        "I32": torch.int32,
        "I16": torch.int16,
        "I8": torch.int8,
        "U8": torch.uint8,
        "BOOL": torch.bool,
    }

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors = {}
        with self._open() as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                if part.get_dtype() not in self._DTYPES:
                    raise CheckpointError(f"{name} in {path} has the unsupported type {part.get_dtype()}")
                self.tensors[name] = Stored(tuple(part.get_shape()), self._DTYPES[part.get_dtype()])

    def _open(self) -> Any:
        try:
            return safe_open(self.path, "pt")
        except SafetensorError as error:
            raise CheckpointError(f"{self.path} is not a whole safetensors file: {error}") from None

    def read(self, name: str, index: Index = ()) -> Tensor:
        # Mapped afresh each time, for the pages of a lasting map would all count as this rank's memory.
        with self._open() as file:
            return file.get_slice(name)[index] if index else file.get_tensor(name)


class PickleFile(Source):
    """A file from `torch.save`, read with the unpickler that builds nothing but tensors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors = {name: Stored(tuple(t.shape), t.dtype) for name, t in self._load().items()}
        self._mapped: dict[str, Tensor] = {}
        self._touched = 0
        self._largest = max((torch.Size(t.shape).numel() for t in self.tensors.values()), default=0)

    def _load(self) -> dict[str, Tensor]:
        try:
            state = torch.load(self.path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        except Exception as error:  # a damaged pickle can raise anything
            cause = next((line for line in str(error).splitlines() if "Unsupported" in line), repr(error))
            raise CheckpointError(f"{self.path} is not a file of plain tensors: {cause.strip()}") from None
        if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
            raise CheckpointError(f"{self.path} does not map names to tensors")
        return state

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": {}, "_touched": 0}

    def read(self, name: str, index: Index = ()) -> Tensor:
        size = torch.Size(self.tensors[name].shape).numel()
        self._touched += size
        # Mapping afresh lets go of the pages read so far. torch's older format cannot be mapped at all.
        if not self._mapped or (self._touched > self._largest // 2 and zipfile.is_zipfile(self.path)):
            self._mapped, self._touched = self._load(), size
        return self._mapped[name].detach()[index]

    def close(self) -> None:
        self._mapped = {}


class Joined(Source):
    """Tensors from several sources, or under other names: each name has its source and its name there."""

    def __init__(self, places: Mapping[str, tuple[Source, str]]) -> None:
        self.places = dict(places)
        self.tensors = {name: source.tensors[inner] for name, (source, inner) in places.items()}
        self._last: Source | None = None

    def read(self, name: str, index: Index = ()) -> Tensor:
        source, inner = self.places[name]
        if isinstance(self._last, PickleFile) and self._last is not source:
            self._last.close()
        self._last = source
        return source.read(inner, index)


class InMemory(Source):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values
        self.tensors = {name: Stored(tuple(value.shape), value.dtype) for name, value in values.items()}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.values[name][index]


class RandomSource(Source):
    """Seeded by the tensor's name, so that every layout sees the same values."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], seed: int) -> None:
        self.tensors = {name: Stored(shape, torch.float32) for name, shape in shapes.items()}
        self.seed = seed

    def read(self, name: str, index: Index = ()) -> Tensor:
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        shape = self.tensors[name].shape
        is_gain = len(shape) == 1 and not name.endswith("bias")
        spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.02
        return torch.empty(shape).normal_(float(is_gain), spread, generator=generator)[index]


def open_file(path: Path) -> Source:
    return SafetensorsFile(path) if path.suffix == ".safetensors" else PickleFile(path)


def _listed_shards(index: Path) -> dict[str, Path]:
    files = read_object(index).get("weight_map")
    if not isinstance(files, dict):
        raise CheckpointError(f"{index} has no weight_map")
    return {name: inside(index.parent, file, index) for name, file in files.items()}


def _open_shards(index: Path) -> Source:
    paths = _listed_shards(index)
    shards = {}
    for path in sorted(set(paths.values())):
        if not path.is_file():
            raise CheckpointError(f"{index} names {path.name!r}, which is absent")
        shards[path] = open_file(path)
    for name, path in paths.items():
        if name not in shards[path].tensors:
            raise CheckpointError(f"{index} places {name} in {path.name}, which does not hold it")
    return Joined({name: (shards[path], name) for name, path in paths.items()})


def _index_is_current(index: Path, single: Path) -> bool:
    """Saving over an older save can leave both an index and a single file."""
    if not all(path.is_file() for path in set(_listed_shards(index).values())):
        return False
    newer = max(single, index, key=lambda path: path.stat().st_mtime_ns)
    warnings.warn(f"{index.parent} has both {single.name} and {index.name}; using {newer.name}", stacklevel=1)
    return newer == index


def weights_file(folder: Path) -> Path:
    """The file that holds or lists the weights of a folder in the Hugging Face layout."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        single, index = folder / name, folder / f"{name}.index.json"
        if index.is_file() and (not single.is_file() or _index_is_current(index, single)):
            return index
        if single.is_file():
            return single
    # Quantising tools give their one file a name of their own.
    if len(others := sorted(folder.glob("*.safetensors"))) == 1:
        return others[0]
    raise CheckpointError(f"{folder} has no model.safetensors, pytorch_model.bin or index of shards")


def open_folder(folder: Path) -> Source:
    start = weights_file(folder)
    return _open_shards(start) if start.suffix == ".json" else open_file(start)
