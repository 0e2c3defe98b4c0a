"""Short causal convolutions, a few rows of one sequence at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from zoo.core.batch import Sequences
from zoo.core.state import SlotRows
from zoo.kernels.torch.rows import row_pieces


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    sequences: Sequences,
    slots: SlotRows | None = None,
) -> Tensor:
    out = x.new_empty(x.shape)
    taps = _by_delay(weight)
    for number, span in enumerate(_spans(sequences)):
        inputs = x[span]
        carried_rows = 0
        if slots is not None:
            slot = slots.values[int(slots.seats[number])]
            inputs = torch.cat([slot, inputs])
            carried_rows = len(slot)
            slot.copy_(inputs[len(inputs) - carried_rows :])
        for rows in row_pieces(inputs[carried_rows:]):
            y = _sums(inputs, carried_rows + rows.start, carried_rows + rows.stop, taps, bias)
            out[span][rows] = torch.nn.functional.silu(y, inplace=True) if silu else y
    return out


def convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, sequences: Sequences
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `x`, and in float32 those of the weight and of a bias."""
    grad_x = x.new_empty(x.shape)
    taps = _by_delay(weight)
    grad_taps = torch.zeros_like(taps)
    grad_bias = torch.zeros_like(taps[0])
    for span in _spans(sequences):
        for rows in row_pieces(x[span]):
            stop = rows.stop + len(taps) - 1  # the results that these rows reach
            inputs = x[span][rows].float()
            grad_sums = grad[span][rows.start : stop].float()
            if silu:
                grad_sums = torch.ops.aten.silu_backward(
                    grad_sums, _sums(x[span], rows.start, stop, taps, bias)
                )
            total = torch.zeros_like(inputs)
            for delay, tap in enumerate(taps):
                later = grad_sums[delay : delay + len(inputs)]
                total[: len(later)].addcmul_(later, tap)
                grad_taps[delay] += (later * inputs[: len(later)]).sum(0)
            grad_x[span][rows] = total
            if bias is not None:
                grad_bias += grad_sums[: len(inputs)].sum(0)
    return grad_x, grad_taps.flip(0).T.contiguous(), grad_bias


def _spans(sequences: Sequences) -> Iterator[slice]:
    return (slice(*pair) for pair in pairwise(sequences.starts.tolist()))


def _by_delay(weight: Tensor) -> Tensor:
    return weight.float().T.flip(0).contiguous()


def _sums(x: Tensor, start: int, stop: int, taps: Tensor, bias: Tensor | None) -> Tensor:
    """Rows `start` to `stop` of one sequence's convolution, in float32."""
    before = min(start, len(taps) - 1)
    window = x[start - before : stop].float()
    y = window[before:] * taps[0]
    for delay in range(1, min(len(taps), len(window))):
        first = max(delay, before)
        y[first - before :].addcmul_(window[first - delay : len(window) - delay], taps[delay])
    return y if bias is None else y.add_(bias)
