"""How fast the cores can read memory, and how much a decode step must read."""

import json
import math
from functools import partial
from pathlib import Path

from safetensors import safe_open

from benchmarks.report import Row, cores
from benchmarks.timing import best_seconds

_BUFFER_BYTES = 2 * 10**9  # far more than any cache; not a power of two, so that streams do not alias


def bytes_per_second(quick: bool) -> float:
    """The best that any number of streams for each core reaches."""
    import numpy
    import torch

    from parallel.native import call, load_library

    library = load_library(Path(__file__).parent, ["-fopenmp", "-march=native"])
    size = _BUFFER_BYTES // (100 if quick else 1)
    buffer = torch.from_numpy(numpy.ones(size, numpy.uint8))  # NumPy asks for huge pages
    read = partial(call, library.read_all, buffer, size, cores())
    return size / min(best_seconds(partial(read, streams), repeats=5) for streams in (1, 2, 4, 8))


def step_bytes(folder: Path) -> float:
    """The 16-bit weights that one token needs: no lookup tables, and only its own experts."""
    config = json.loads((folder / "config.json").read_text())
    sizes = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            sizes |= {name: 2 * math.prod(tensors.get_slice(name).get_shape()) for name in names}

    def share(name: str) -> float:
        if "embed_positions" in name or ("embed_tokens" in name and "lm_head.weight" in sizes):
            return 0
        return config["num_experts_per_tok"] / config["num_local_experts"] if ".experts." in name else 1

    return sum(size * share(name) for name, size in sizes.items())


def share_row(measure: str, read: float, bandwidth: float, at_least: float | None) -> Row:
    """Both are in bytes a second."""
    return Row(measure, "GB/s", read / 1e9, "memory bandwidth", bandwidth / 1e9, at_least)
