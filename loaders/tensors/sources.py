"""Named tensors that can be read a slice at a time."""

import hashlib
import io
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.files.stored_file import StoredFile, inside
from parallel.placement import Index

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
# The files that a reader of weights may start from, in order of preference.
WEIGHT_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SAFETENSORS_DTYPES = {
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


@dataclass(frozen=True)
class Stored:
    """What is known of a tensor without reading it."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def is_plain(self) -> bool:
        """Whether the tensor holds weights as they are, and not their quantised codes."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1


class Source(ABC):
    """Named tensors. A source is pickled to reach the workers, so it holds no open file until it is read."""

    tensors: dict[str, Stored]

    @abstractmethod
    def read(self, name: str, index: Index = ()) -> Tensor:
        """Part of a tensor. It may be mapped from a file, so copy what is to be kept."""

    def release(self) -> None:  # noqa: B027
        """Let go of any memory that earlier reads have mapped. The source can still be read afterwards."""


Place = tuple[Source, str]  # where a tensor is: its source, and its name there


def full_index(index: Index, axes: int) -> Index:
    """`index`, with a whole slice for each of a tensor's last axes that it leaves out."""
    return index + (slice(None),) * (axes - len(index))


def index_spans(index: Index, shape: tuple[int, ...]) -> list[range]:
    """The positions that `index` takes along each axis. An integer gives a range of one."""
    spans = []
    for side, size in zip(full_index(index, len(shape)), shape, strict=True):
        taken = range(size)[side]
        spans.append(range(taken, taken + 1) if isinstance(taken, int) else taken)
    return spans


def drop_integer_axes(values: Tensor, index: Index) -> Tensor:
    """Given the values within `index_spans(index, ...)`, drop the axes that `index` has an integer for."""
    return values[tuple(0 if isinstance(side, int) else slice(None) for side in index)]


class SafetensorsFile(Source):
    def __init__(self, file: StoredFile) -> None:
        self.file = file
        self.tensors = {}
        with self._open() as opened:
            self.metadata: dict[str, str] = opened.metadata() or {}
            for name in opened.keys():  # noqa: SIM118
                header = opened.get_slice(name)
                dtype = header.get_dtype()
                if dtype not in _SAFETENSORS_DTYPES:
                    raise CheckpointError(f"{name} in {file.path} has the unsupported type {dtype}")
                self.tensors[name] = Stored(tuple(header.get_shape()), _SAFETENSORS_DTYPES[dtype])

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


class Joined(Source):
    """Tensors from several sources, or under other names."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self.places = dict(places)
        self.tensors = {name: source.tensors[inner_name] for name, (source, inner_name) in places.items()}
        self._last_source: Source | None = None

    def read(self, name: str, index: Index = ()) -> Tensor:
        source, inner_name = self.places[name]
        if self._last_source is not None and self._last_source is not source:
            self._last_source.release()
        self._last_source = source
        return source.read(inner_name, index)


class Sliced(Source):
    """The part `index` of one tensor, under that tensor's name."""

    def __init__(self, source: Source, name: str, index: Index) -> None:
        self.source = source
        self.index = index
        whole = source.tensors[name]
        shape = torch.empty(whole.shape, device="meta")[index].shape
        self.tensors = {name: Stored(tuple(shape), whole.dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name)[self.index][index]


class Transposed(Source):
    """One stack of matrices, each transposed, under that tensor's name."""

    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        stored = source.tensors[name]
        count, rows, columns = stored.shape
        self.tensors = {name: Stored((count, columns, rows), stored.dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        matrices, rows, columns = full_index(index, 3)
        values = self.source.read(name, (matrices, columns, rows))
        has_both_axes = isinstance(rows, slice) and isinstance(columns, slice)
        return values.mT if has_both_axes else values


class Reshaped(Source):
    """One tensor in another shape, under that tensor's name."""

    def __init__(self, source: Source, name: str, shape: tuple[int, ...]) -> None:
        self.source = source
        self.tensors = {name: Stored(shape, source.tensors[name].dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name).reshape(self.tensors[name].shape)[index]


class InMemory(Source):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values
        self.tensors = {name: Stored.like(tensor) for name, tensor in values.items()}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.values[name][index]


class RandomSource(Source):
    """Random weights. Each tensor is seeded by its name, so that every layout sees the same values.

    The tensors in `index_bounds` are tables of indices, which stay below their bound.
    """

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], seed: int, index_bounds: Mapping[str, int] | None = None
    ) -> None:
        self.seed = seed
        self.index_bounds = index_bounds or {}
        self.tensors = {}
        for name, shape in shapes.items():
            dtype = torch.int64 if name in self.index_bounds else torch.float32
            self.tensors[name] = Stored(shape, dtype)

    def read(self, name: str, index: Index = ()) -> Tensor:
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        shape = self.tensors[name].shape
        if name in self.index_bounds:
            return torch.randint(self.index_bounds[name], shape, generator=generator, device="cpu")[index]
        is_norm_weight = len(shape) == 1 and not name.endswith("bias")
        mean = 1.0 if is_norm_weight else 0.0
        std = shape[-1] ** -0.5 if len(shape) > 1 else 0.02
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.normal_(mean, std, generator=generator)[index]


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


def open_folder(path: Path) -> Source:
    """The tensors of a folder in the Hugging Face layout."""
    folder = Folder(path)
    return open_start(folder, weights_file(folder))


def open_start(folder: Folder, start: str) -> Source:
    """The tensors that the file `start` holds or, if it is an index of shards, lists."""
    return _open_shards(folder, start) if start.endswith(".json") else open_file(folder, start)


def weights_file(folder: Folder) -> str:
    """The file that holds or lists the weights of a folder in the Hugging Face layout."""
    for single_file in WEIGHT_FILES:
        if name := single_file_or_index(folder, single_file):
            return name
    # Quantising tools give their one file, or their one index, a name of their own.
    for pattern in ("*.safetensors.index*.json", "*.safetensors"):
        candidates = [name for name in folder.glob(pattern) if not name.startswith("adapter_model")]
        if len(candidates) == 1:
            return candidates[0]
    raise CheckpointError(f"{folder.path} has no model.safetensors, pytorch_model.bin or index of shards")


def single_file_or_index(folder: Folder, single_file: str) -> str | None:
    """Whichever the folder has its weights in: `single_file`, or the index of shards in the same format."""
    index = f"{single_file}.index.json"
    if not folder.has(single_file):
        return index if folder.has(index) else None
    if not folder.has(index):
        return single_file
    shards = set(listed_shards(folder, index).values())
    # transformers leaves an index behind when it saves one file over shards, and some indexes name that file.
    if shards <= {single_file} or not all(map(folder.has, shards)):
        return single_file
    if single_file in shards:
        return index
    raise CheckpointError(
        f"{folder.path} has both {single_file} and {index} with all its shards, which may be two models; "
        "move the one that you do not mean out of the folder"
    )


def listed_shards(folder: Folder, index: str) -> dict[str, str]:
    """The file of each tensor, as the index of shards gives it."""
    index_path = folder.path / index
    weight_map = folder.object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index_path} has no weight_map")
    return {name: inside(file, index_path) for name, file in weight_map.items()}


def _open_shards(folder: Folder, index: str) -> Source:
    index_path = folder.path / index
    weight_map = listed_shards(folder, index)
    files = sorted(set(weight_map.values()))
    for file in files:
        if not folder.has(file):
            raise CheckpointError(f"{index_path} names {file!r}, which is absent")
    folder.fetch(files)
    shards = {file: open_file(folder, file) for file in files}
    for name, file in weight_map.items():
        if name not in shards[file].tensors:
            raise CheckpointError(f"{index_path} places {name} in {file}, which does not hold it")
    return Joined({name: (shards[file], name) for name, file in weight_map.items()})
