"""Writing vectors as they come, before their number is known."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from loaders.files.atomic_write import whole_file

VectorWriter = Callable[[np.ndarray], None]  # appends the rows of a matrix

# The header is padded to this size in both formats, whatever the shape, so that it can be written last.
_HEADER_BYTES = 128
_FLOAT32 = np.dtype("<f4")


def _npy_header(rows: int, width: int) -> bytes:
    magic = np.lib.format.magic(1, 0)
    length = _HEADER_BYTES - len(magic) - 2  # of the text, which follows the two bytes that hold this number
    fields = {"descr": _FLOAT32.str, "fortran_order": False, "shape": (rows, width)}
    text = repr(fields).ljust(length - 1) + "\n"
    return magic + length.to_bytes(2, "little") + text.encode()


def _safetensors_header(rows: int, width: int) -> bytes:
    length = _HEADER_BYTES - 8  # of the text, which follows the eight bytes that hold this number
    tensor = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, _FLOAT32.itemsize * rows * width]}
    text = json.dumps({"embeddings": tensor}).ljust(length)
    return length.to_bytes(8, "little") + text.encode()


_HEADER_BY_SUFFIX = {".npy": _npy_header, ".safetensors": _safetensors_header}


@contextmanager
def vector_file(path: Path) -> Iterator[VectorWriter]:
    """Open a .npy or .safetensors file for vectors. `path` changes only if the block ends with no error."""
    make_header = _HEADER_BY_SUFFIX.get(path.suffix.lower())
    if make_header is None:
        raise ValueError(f"the output {path} must end in {' or '.join(_HEADER_BY_SUFFIX)}")
    rows = 0
    width = 0

    def write(vectors: np.ndarray) -> None:
        nonlocal rows, width
        file.write(vectors.astype(_FLOAT32).tobytes())
        rows += len(vectors)
        width = vectors.shape[1]

    with whole_file(path) as file:
        file.seek(_HEADER_BYTES)
        yield write
        file.seek(0)
        file.write(make_header(rows, width))


def vector_printer() -> VectorWriter:
    """A writer that prints each vector as a line of JSON, with its index from 0 on."""
    indices = itertools.count()

    def write(vectors: np.ndarray) -> None:
        for vector in vectors:
            # Through `str`, a float32 keeps only the digits that it needs.
            values = [float(str(value)) for value in vector]
            print(json.dumps({"index": next(indices), "embedding": values}))

    return write
