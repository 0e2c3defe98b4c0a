"""Writing vectors as they come, before their number is known."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from loaders.saving.outputs import whole_file

Write = Callable[[np.ndarray], None]
_HEADER_BYTES = 128  # in both formats, whatever the shape, so that it can be filled in last


def _npy_header(rows: int, width: int) -> bytes:
    fields = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    text = repr(fields).ljust(_HEADER_BYTES - 11) + "\n"
    return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()


def _safetensors_header(rows: int, width: int) -> bytes:
    tensor = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, 4 * rows * width]}
    text = json.dumps({"embeddings": tensor}).ljust(_HEADER_BYTES - 8)
    return len(text).to_bytes(8, "little") + text.encode()


_HEADERS = {".npy": _npy_header, ".safetensors": _safetensors_header}


@contextmanager
def vector_file(path: Path) -> Iterator[Write]:
    """Gives a function that appends rows. `path` changes only if the block ends without an error."""
    if (header := _HEADERS.get(path.suffix.lower())) is None:
        raise ValueError(f"the output {path} must end in {' or '.join(_HEADERS)}")
    rows = width = 0

    def write(vectors: np.ndarray) -> None:
        nonlocal rows, width
        file.write(vectors.astype("<f4").tobytes())
        rows, width = rows + len(vectors), vectors.shape[1]

    with whole_file(path) as file:
        file.seek(_HEADER_BYTES)
        yield write
        file.seek(0)
        file.write(header(rows, width))


def json_lines() -> Write:
    """A function that prints rows, numbering them from 0."""
    indices = count()

    def write(vectors: np.ndarray) -> None:
        for vector in vectors:
            # Through `str`, a float32 keeps only the digits that it needs.
            print(json.dumps({"index": next(indices), "embedding": [float(str(value)) for value in vector]}))

    return write
