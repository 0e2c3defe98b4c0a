"""The recurrent part of the GPU back end, and the step form of a recurrence."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.core.batch import Sequences
from zoo.core.state import SlotRows
from zoo.kernels.activations import GATES
from zoo.kernels.recurrent import KEY_EPS, Dynamics, RecurrentKernels
from zoo.kernels.triton.common import aligned, below_if, indices, launch, load_float, program, slot_arguments
from zoo.kernels.triton.convolution import convolve
from zoo.kernels.triton.elementwise import gated
from zoo.kernels.triton.scan import scan

_COLUMNS = 32
_SLOT_ALIGN = 4  # values. The cache begins each block's part of a slot at a multiple of 16 bytes


class TritonRecurrentKernels(RecurrentKernels):
    def modulate(self, x: Tensor, gate: Tensor, name: str) -> Tensor:
        if name == "linear":
            return x * gate
        if name not in GATES:
            return super().modulate(x, gate, name)
        return gated(gate.flatten(1), x.flatten(1), name).view(x.shape)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        sequences: Sequences,
        slots: SlotRows | None = None,
    ) -> Tensor:
        return convolve(x, weight, bias, silu, sequences, slots)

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
        is_decoding = slots is not None and sequences.longest_query == 1 and tokens == len(sequences.lengths)
        if not (is_decoding or self.steps_prompts):
            return super().recur(q, k, v, steps, betas, dynamics, sequences, slots)
        out = v.new_empty(v.shape)
        columns = min(triton.next_power_of_2(width), _COLUMNS)
        has_slots = int(slots is not None)
        if slots is None:
            slots = _unread_slots(v)
        launch(
            _step,
            (len(sequences.lengths), heads, triton.cdiv(width, columns)),
            *(q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2], steps, steps.stride(0)),
            *(betas, 0 if betas is None else betas.stride(0), out, *slot_arguments(sequences, slots)),
            has_slots,
            *(dynamics.log_rates, dynamics.step_biases, dynamics.skips, *map(float, dynamics.step_limits)),
            *(KEY_EPS, heads // groups, size, width, triton.next_power_of_2(size), columns),
            SLOT_ALIGN=math.gcd(_SLOT_ALIGN, slots.values.stride(0)),
        )
        return out

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decays: Tensor,
        gains: Tensor,
        delta: bool,
        sequences: Sequences,
        slots: SlotRows | None,
    ) -> Tensor:
        return scan(q, k, v, log_decays, gains, delta, sequences, slots)[0]


def _unread_slots(v: Tensor) -> SlotRows:
    """What stands in for absent slots, so that generation and training run the same binary.

    Triton would compile a kernel without slots apart, lay its state out otherwise, and sum in another order.
    """
    return SlotRows(v.new_empty(1, _SLOT_ALIGN, dtype=torch.float32), v.new_empty(1, dtype=torch.int64))


@triton.jit
def _softplus(x):
    """The series keeps small time steps precise, which `log(1 + exp(x))` would not."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.06, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["slot_stride", "slot_rows", "has_slots"])
def _step(
    q, q_stride, q_head_stride, k, k_stride, k_head_stride, v, v_stride, v_head_stride, steps, steps_stride,
    betas, betas_stride, out, starts, lengths, slots, slot_stride, slot_rows, has_slots,
    log_rates, step_biases, skips, least, most,
    EPS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, SLOT_ALIGN: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state stay in registers while a sequence's tokens pass."""
    sequence = program(0)
    head = program(1)
    key = indices(KEYS)
    column = program(2) * COLUMNS + indices(COLUMNS)
    slot_row = tl.load(slot_rows + sequence, has_slots != 0, other=0)
    slot = slots + slot_row * aligned(slot_stride, SLOT_ALIGN)
    slot += (head * SIZE + key[:, None]) * WIDTH + column[None, :]
    has_slot = has_slots * tl.load(lengths + sequence) > 0  # a padding row has length 0
    slot_mask = below_if(key[:, None], SIZE, has_slot) & (column[None, :] < WIDTH)
    state = load_float(slot, slot_mask)
    for token in range(tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)):
        query = load_float(q + token * q_stride + head // GROUP * q_head_stride + key, key < SIZE)
        token_key = load_float(k + token * k_stride + head // GROUP * k_head_stride + key, key < SIZE)
        value = load_float(v + token * v_stride + head * v_head_stride + column, column < WIDTH)
        step = tl.load(steps + token * steps_stride + head).to(tl.float32) + tl.load(step_biases + head)
        step = tl.minimum(tl.maximum(_softplus(step), least), most)
        state *= tl.exp(-tl.exp(tl.load(log_rates + head)) * step)
        if betas is None:
            written = step * value
        else:
            query /= tl.sqrt(tl.sum(query * query, 0) + EPS)
            token_key *= tl.sqrt(SIZE / (tl.sum(token_key * token_key, 0) + EPS))
            gain = tl.sigmoid(tl.load(betas + token * betas_stride + head).to(tl.float32)) / SIZE
            written = gain * (value - tl.sum(state * token_key[:, None], 0))
        state += token_key[:, None] * written[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skips is not None:
            result += tl.load(skips + head) * value
        tl.store(out + (token * tl.num_programs(1) + head) * WIDTH + column, result, column < WIDTH)
    tl.store(slot, state, slot_mask)
