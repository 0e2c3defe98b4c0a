"""Named tensors that can be read a slice at a time."""

import hashlib
import io
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.files.stored_file import StoredFile, inside
from parallel.placement import Index

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def is_plain(self) -> bool:
        """Whether it holds weights as they are, and not their quantised codes."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1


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
        "F8_E8M0": torch.float8_e8m0fnu,
        "I64": torch.int64,
        "I32": torch.int32,
        "I16": torch.int16,
        "I8": torch.int8,
        "U8": torch.uint8,
        "BOOL": torch.bool,
    }

    def __init__(self, file: StoredFile) -> None:
        self.file = file
        self.tensors = {}
        with self._open() as opened:
            self.metadata: dict[str, str] = opened.metadata() or {}
            for name in opened.keys():  # noqa: SIM118
                part = opened.get_slice(name)
                if (dtype := part.get_dtype()) not in self._DTYPES:
                    raise CheckpointError(f"{name} in {file.path} has the unsupported type {dtype}")
                self.tensors[name] = Stored(tuple(part.get_shape()), self._DTYPES[dtype])

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self.file.reading() as path:
            try:
                opened = safe_open(path, "pt")
            except SafetensorError as error:
                raise _not_safetensors(self.file.path, error) from None
            with opened:
                yield opened

    def read(self, name: str, index: Index = ()) -> Tensor:
        # Mapped afresh each time, for the pages of a lasting map would all count as this rank's memory.
        with self._open() as file:
            return file.get_slice(name)[index] if index else file.get_tensor(name)


class PickleFile(Source):
    """A file from `torch.save`, read with the unpickler that builds nothing but tensors."""

    def __init__(self, file: StoredFile) -> None:
        self.file = file
        with file.reading() as path:
            self._mappable = zipfile.is_zipfile(path)
        self.tensors = {name: Stored(tuple(t.shape), t.dtype) for name, t in self._load().items()}
        self._mapped: dict[str, Tensor] = {}
        self._touched = 0
        self._largest = max((torch.Size(t.shape).numel() for t in self.tensors.values()), default=0)

    def _load(self) -> dict[str, Tensor]:
        with self.file.reading() as path:
            return _unpickled(path, self.file.path, self._mappable)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": {}, "_touched": 0}

    def read(self, name: str, index: Index = ()) -> Tensor:
        size = torch.Size(self.tensors[name].shape).numel()
        self._touched += size
        # Mapping afresh lets go of the pages read so far. torch's older format cannot be mapped at all.
        if not self._mapped or (self._touched > self._largest // 2 and self._mappable):
            self._mapped, self._touched = self._load(), size
        with self.file.reading():  # a lasting map would show whatever has been written to the file since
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


class Sliced(Source):
    """The part `index` of one tensor, under that tensor's name."""

    def __init__(self, source: Source, name: str, index: Index) -> None:
        self.source, self.index, whole = source, index, source.tensors[name]
        self.tensors = {
            name: Stored(tuple(torch.empty(whole.shape, device="meta")[index].shape), whole.dtype)
        }

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name)[self.index][index]


class Transposed(Source):
    """One stack of matrices, each transposed, under that tensor's name."""

    def __init__(self, source: Source, name: str) -> None:
        self.source, stored = source, source.tensors[name]
        count, rows, columns = stored.shape
        self.tensors = {name: Stored((count, columns, rows), stored.dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        each, rows, columns = (*index, *[slice(None)] * 3)[:3]
        part = self.source.read(name, (each, columns, rows))
        return part.mT if isinstance(rows, slice) and isinstance(columns, slice) else part


class Reshaped(Source):
    """One tensor in another shape, under that tensor's name."""

    def __init__(self, source: Source, name: str, shape: tuple[int, ...]) -> None:
        self.source, self.tensors = source, {name: Stored(shape, source.tensors[name].dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name).reshape(self.tensors[name].shape)[index]


class InMemory(Source):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values
        self.tensors = {name: Stored(tuple(value.shape), value.dtype) for name, value in values.items()}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.values[name][index]


class RandomSource(Source):
    """Seeded by the tensor's name, so that every layout sees the same values."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], seed: int, index_bounds: Mapping[str, int] | None = None
    ) -> None:
        self.seed, self.bounds = seed, index_bounds or {}
        self.tensors = {
            name: Stored(shape, torch.int64 if name in self.bounds else torch.float32)
            for name, shape in shapes.items()
        }

    def read(self, name: str, index: Index = ()) -> Tensor:
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        shape = self.tensors[name].shape
        if name in self.bounds:
            return torch.randint(self.bounds[name], shape, generator=generator, device="cpu")[index]
        is_gain = len(shape) == 1 and not name.endswith("bias")
        spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.02
        return torch.empty(shape, dtype=torch.float32, device="cpu").normal_(
            float(is_gain), spread, generator=generator
        )[index]


def _not_safetensors(path: Path, error: SafetensorError) -> CheckpointError:
    return CheckpointError(f"{path} is not a whole safetensors file: {error}")


def _unpickled(file: Path | io.BytesIO, path: Path, mmap: bool = False) -> dict[str, Tensor]:
    try:
        state = torch.load(file, "cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged pickle can raise anything
        cause = next((line for line in str(error).splitlines() if "Unsupported" in line), repr(error))
        raise CheckpointError(f"{path} is not a file of plain tensors: {cause.strip()}") from None
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        raise CheckpointError(f"{path} does not map names to tensors")
    return state


def parse_tensors(data: bytes, path: Path) -> dict[str, Tensor]:
    """The tensors of a small file that was read whole from `path`."""
    if path.suffix != ".safetensors":
        return _unpickled(io.BytesIO(data), path)
    try:
        return safetensors.torch.load(data)
    except SafetensorError as error:
        raise _not_safetensors(path, error) from None


def open_file(folder: Folder, name: str) -> Source:
    file = folder.weight_file(name)
    return SafetensorsFile(file) if name.endswith(".safetensors") else PickleFile(file)


def listed_shards(folder: Folder, index: str) -> dict[str, str]:
    """The file of each tensor."""
    files = folder.object(index).get("weight_map")
    if not isinstance(files, dict):
        raise CheckpointError(f"{folder.path / index} has no weight_map")
    path = folder.path / index
    return {name: inside(file, path) for name, file in files.items()}


def _open_shards(folder: Folder, index: str) -> Source:
    files, path = listed_shards(folder, index), folder.path / index
    names = sorted(set(files.values()))
    if absent := [name for name in names if not folder.has(name)]:
        raise CheckpointError(f"{path} names {absent[0]!r}, which is absent")
    folder.fetch(names)
    shards = {name: open_file(folder, name) for name in names}
    for name, file in files.items():
        if name not in shards[file].tensors:
            raise CheckpointError(f"{path} places {name} in {file}, which does not hold it")
    return Joined({name: (shards[file], name) for name, file in files.items()})


def format_start(folder: Folder, single: str) -> str | None:
    """The file `single`, or the index of shards in its format, whichever the folder has."""
    index = f"{single}.index.json"
    if not (folder.has(single) and folder.has(index)):
        return next(filter(folder.has, (single, index)), None)
    shards = set(listed_shards(folder, index).values())
    # transformers leaves an index behind when it saves one file over shards, and some indexes name that file.
    if shards <= {single} or not all(map(folder.has, shards)):
        return single
    if single in shards:
        return index
    raise CheckpointError(
        f"{folder.path} has both {single} and {index} with all its shards, which may be two models; "
        "move the one that you do not mean out of the folder"
    )


def weights_file(folder: Folder) -> str:
    """The file that holds or lists the weights of a folder in the Hugging Face layout."""
    for single in WEIGHT_FILES:
        if start := format_start(folder, single):
            return start
    # Quantising tools give their one file, or their one index, a name of their own.
    for pattern in ("*.safetensors.index*.json", "*.safetensors"):
        if (
            len(others := [name for name in folder.glob(pattern) if not name.startswith("adapter_model")])
            == 1
        ):
            return others[0]
    raise CheckpointError(f"{folder.path} has no model.safetensors, pytorch_model.bin or index of shards")


def open_start(folder: Folder, start: str) -> Source:
    """The tensors that the file `start` holds or lists."""
    return _open_shards(folder, start) if start.endswith(".json") else open_file(folder, start)


def open_folder(path: Path) -> Source:
    folder = Folder(path)
    return open_start(folder, weights_file(folder))
