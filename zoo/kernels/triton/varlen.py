"""torch's FlashAttention for packed sequences, where it fits.

`torch.nn.attention.varlen` wraps the same two operators, but its arguments differ between torch's releases.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.kernels.attention import AttentionSpec, Sequences
from zoo.kernels.triton.common import alignment
from zoo.kernels.triton.hardware import on_hopper, since_ampere

_MOST_SEQUENCES = 65535  # they are the second axis of its grid
_SHORTEST_MEAN = 32  # its backward pass pads each sequence's float32 gradient with 128 tokens


def fits(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, sequences: Sequences) -> bool:
    count = len(sequences.starts) - 1
    size = q.shape[2]
    # It places a window as if the queries were the last of the keys.
    has_shifted_window = sequences.key_starts is not None and spec.window and not spec.causal
    return (
        since_ampere(q)
        and not (spec.soft_cap or spec.slopes or (spec.causal and sequences.reach is not None))
        and not has_shifted_window
        and spec.scale > 0
        and q.dtype == k.dtype == v.dtype != torch.float32
        and size == v.shape[2] <= (256 if on_hopper(q) else 192)
        and size % 8 == 0
        and alignment(q, k, v) == 8
        and all(x.storage_offset() % 8 == 0 and len(x) * x.stride(0) < 2**31 for x in (q, k, v))
        and 0 < count <= min(len(q) // _SHORTEST_MEAN, _MOST_SEQUENCES)
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    layout, options = _arguments(spec, sequences)
    out, lse, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *layout, False, **options)
    return out.contiguous(), lse.T.contiguous()


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spec: AttentionSpec,
    sequences: Sequences,
) -> tuple[Tensor, Tensor, Tensor]:
    layout, options = _arguments(spec, sequences)
    grad = grad.clone() if grad.storage_offset() % 8 else grad
    seed = q.new_empty(2, dtype=torch.uint64)  # read only with dropout
    tensors = grad, q, k, v, out, lse.T.contiguous()
    return torch.ops.aten._flash_attention_backward(*tensors, *layout, seed, seed, **options)


def _arguments(spec: AttentionSpec, sequences: Sequences) -> tuple[tuple[Any, ...], dict[str, Any]]:
    starts = sequences.starts.contiguous()
    longest = sequences.longest_query
    key_starts = starts
    longest_key = longest
    if sequences.key_starts is not None:
        key_starts = sequences.key_starts.contiguous()
        longest_key = sequences.longest_key
    behind = spec.window - 1 if spec.window and spec.window < longest_key else -1  # -1 is no limit
    window = {"window_size_left": behind, "window_size_right": 0 if spec.causal else behind}
    dropout = 0.0
    causal = spec.causal and behind < 0
    return (starts, key_starts, longest, longest_key, dropout, causal), {"scale": float(spec.scale), **window}
