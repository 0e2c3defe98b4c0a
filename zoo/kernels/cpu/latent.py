"""`kernels.latent` over the C library."""

import torch
from torch import Tensor

from parallel.native import Argument
from zoo.kernels.cpu.library import Library, array, dtype_code, operand
from zoo.kernels.cpu.memory import ResultMemory
from zoo.kernels.latent import LatentKernels, Latents

_WIDEST = 1024  # as in latent.h


class CpuLatentKernels(LatentKernels):
    def __init__(self, library: Library, results: ResultMemory) -> None:
        self._run = library.run
        self._empty = results.empty

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        tokens, heads, width = x.shape
        rest = y.shape[2]
        out = self._empty((tokens, heads, width + rest), x.dtype)
        parts = (*operand(x, x.shape), *operand(y.to(x.dtype), (tokens, heads, rest)))
        self._run("join", *out.shape, out, *parts, width)
        return out

    def write(self, x: Tensor, rows: Tensor, places: Tensor, ratio: int = 1) -> None:
        tokens = len(x)
        source = (*operand(x, (tokens, rows.shape[1])), array(places, torch.int32, tokens), tokens)
        self._run("write_latents", *_rows(rows, ratio), *source)

    def attend(
        self, q: Tensor, latents: Latents, scale: float, value_size: int, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, width = q.shape
        if value_size > width:
            raise ValueError(f"a latent of {width} values does not hold a value of {value_size}")
        out = self._empty((tokens, heads, value_size), q.dtype)
        lse = torch.empty(tokens, heads, dtype=torch.float32)
        count = 0 if chosen is None else chosen.shape[1]
        chosen = None if chosen is None else array(chosen, torch.int32, tokens, count)
        self._run(
            "latent_attention", *_queries(q, latents), float(scale), value_size, chosen, count, out, lse
        )
        return out, lse

    def select(self, q: Tensor, weights: Tensor, latents: Latents, budget: int) -> Tensor:
        chosen = torch.empty(len(q), budget, dtype=torch.int32)
        weights = array(weights, torch.float32, *q.shape[:2])
        self._run("select_latents", *_queries(q, latents), weights, budget, chosen)
        return chosen


def _rows(rows: Tensor, ratio: int) -> tuple[Argument, ...]:
    """The `LatentRows` of latent.h."""
    if not rows.is_contiguous():
        raise ValueError("the rows of latents must be contiguous")
    return rows, dtype_code(rows.dtype), *rows.shape, ratio


def _queries(q: Tensor, latents: Latents) -> tuple[Argument, ...]:
    """The `Queries` of latent.h."""
    sequences = latents.sequences
    tables = latents.tables
    width = latents.rows.shape[1]
    if width > _WIDEST:
        raise ValueError(f"the CPU kernels take latents of up to {_WIDEST} values, not {width}")
    count = len(sequences.lengths)
    pages = 0 if tables is None else tables.shape[1]
    return (
        *_rows(latents.rows, latents.ratio),
        *(*operand(q, (*q.shape[:2], width)), *q.shape[:2], latents.window),
        *(
            count,
            array(sequences.starts, torch.int32, count + 1),
            array(sequences.lengths, torch.int32, count),
        ),
        *(None if tables is None else array(tables, torch.int32, count, pages), pages),
        array(latents.first_places, torch.int32, count),
    )
