"""The part of the CPU back end that convolution.c and recurrence.c serve."""

from collections.abc import Callable

import torch
from torch import Tensor

from parallel.native import Argument
from zoo.core.batch import Sequences
from zoo.core.state import SlotRows
from zoo.kernels.cpu.library import ACTIVATIONS, array, operand
from zoo.kernels.cpu.memory import ResultMemory
from zoo.kernels.interface import Kernels
from zoo.kernels.recurrent import KEY_EPS, LONGEST_CONVOLUTION, Dynamics

_GATES = {"linear": 0, **ACTIVATIONS}
_LARGEST_KEY = 512  # as in recurrence.c


class CpuRecurrentKernels(Kernels):
    steps_prompts = True
    results: ResultMemory
    _run: Callable[..., None]
    _by_row: Callable[..., Tensor]

    def modulate(self, x: Tensor, gate: Tensor, name: str) -> Tensor:
        if name not in _GATES:
            return super().modulate(x, gate, name)
        return self._by_row("modulate", x, *operand(gate.to(x.dtype), x.shape), _GATES[name])

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        sequences: Sequences,
        slots: SlotRows | None = None,
    ) -> Tensor:
        tokens, width = x.shape
        length = weight.shape[1]
        if length > LONGEST_CONVOLUTION:
            return super().convolve(x, weight, bias, silu, sequences, slots)
        out = self.results.empty((tokens, width), x.dtype)
        self._run(
            "convolve",
            *(tokens, width, length, out, *operand(x, x.shape)),
            *operand(array(weight, weight.dtype, width, length), weight.shape),
            *(*operand(bias, (width,)), silu),
            *_sequences(sequences, slots, x.dtype, length - 1, width),
        )
        return out

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        dynamics: Dynamics,
        sequences: Sequences,
        slots: SlotRows | None = None,
    ) -> Tensor:
        tokens, heads, width = v.shape
        _, groups, size = k.shape
        if size > _LARGEST_KEY:
            return super().recur(q, k, v, steps, betas, dynamics, sequences, slots)
        if heads % groups:
            raise ValueError(f"{heads} heads do not form {groups} equal groups")
        out = self.results.empty(v.shape, v.dtype)
        keys = (tokens, groups, size)
        weights = dynamics.log_rates, dynamics.step_biases, dynamics.skips
        self._run(
            "recur",
            *(tokens, groups, size, heads, width, out),
            *(*operand(q, keys), *operand(k, keys), *operand(v, v.shape)),
            *(*operand(steps, (tokens, heads)), *operand(betas, (tokens, heads))),
            *(None if x is None else array(x, torch.float32, heads) for x in weights),
            *(*map(float, dynamics.step_limits), KEY_EPS),
            *_sequences(sequences, slots, torch.float32, heads, size, width),
        )
        return out


def _sequences(
    sequences: Sequences, slots: SlotRows | None, dtype: torch.dtype, *shape: int
) -> tuple[Argument, ...]:
    """The `Sequences` of slots.h, for slots of this type and shape."""
    count = len(sequences.lengths)
    spans = (
        count,
        array(sequences.starts, torch.int32, count + 1),
        array(sequences.lengths, torch.int32, count),
    )
    if slots is None:
        return *spans, None, 0, 0, None
    values = slots.values
    first = slots.values[0]
    if array(first, dtype, *shape) is not first:
        raise ValueError("each slot must be contiguous")
    return (
        *spans,
        values,
        len(values),
        values.stride(0) * dtype.itemsize,
        array(slots.seats, torch.int64, count),
    )
