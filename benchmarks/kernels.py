"""Each kernel beside the plain torch for the same job, in bf16. A part of the GPU benchmark."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.report import Row
from benchmarks.timing import best_seconds
from zoo.kernels import Kernels, choose_kernels, fused
from zoo.kernels.attention import PAGE, AttentionSpec, LayerCache, Sequences

Call = Callable[[], object]
Case = tuple[str, Call, Call]  # a name, our kernel, and torch's
_EPS = 1e-5
_EXPERTS = 8


@dataclass(frozen=True)
class Sizes:
    sequences: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int
    calls: int  # in one timing, so that waiting for the device is a small part of it


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _with_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]
    grad = torch.ones_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def _torch_attention(sequences: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.unflatten(0, (sequences, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def _torch_gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _torch_rotate(cos: Tensor, sin: Tensor, x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _cases(at: Sizes, ours: Kernels) -> Iterator[Case]:
    tokens, width = at.sequences * at.length, at.heads * at.head_size
    x, gain, bias = _randn(tokens, width), _randn(width), _randn(width)
    q, (k, v) = _randn(tokens, at.heads, at.head_size), _randn(2, tokens, at.kv_heads, at.head_size)
    cos, sin = torch.randn(2, tokens, at.head_size // 2)
    spec = AttentionSpec(at.heads, at.kv_heads, at.head_size, at.head_size**-0.5)
    starts = torch.arange(at.sequences + 1, dtype=torch.int32)
    whole = Sequences(starts * at.length, starts.diff() * at.length, at.length)
    attention = partial(_torch_attention, at.sequences)

    # For each: its inputs, its form with any of our back ends, and torch's form.
    layers: dict[str, tuple[tuple[Tensor, ...], Callable[..., Tensor], Callable[..., Tensor]]] = {
        "RMSNorm": (
            (x, gain),
            lambda on, *xs: on.rms_norm(*xs, _EPS),
            lambda x, w: F.rms_norm(x, [width], w, _EPS),
        ),
        "LayerNorm": (
            (x, gain, bias),
            lambda on, *xs: on.layer_norm(*xs, _EPS),
            lambda x, w, b: F.layer_norm(x, [width], w, b, _EPS),
        ),
        "Rotary": (
            (q,),
            lambda on, q: on.rotate(q, cos, sin),
            partial(_torch_rotate, cos[:, None].bfloat16(), sin[:, None].bfloat16()),
        ),
        "SwiGLU": ((_randn(tokens, 2 * at.mlp),), lambda on, x: on.gated(x, "silu"), _torch_gated),
        "Attention": ((q, k, v), lambda on, *xs: on.packed_attention(*xs, spec, whole), attention),
    }
    for name, (inputs, kernel, plain) in layers.items():
        yield name, partial(kernel, ours, *inputs), partial(plain, *inputs)
        trainable = partial(kernel, fused.FusedKernels())
        yield f"{name} with backward", _with_backward(trainable, *inputs), _with_backward(plain, *inputs)

    keys, values = _randn(2, tokens // PAGE, at.kv_heads, PAGE * at.head_size)
    cache, slots = LayerCache(keys, values, torch.ones(2)), torch.arange(tokens, dtype=torch.int32)
    rows, flat = slots.long(), _randn(2, *k.shape)
    yield (
        "Cache write",
        partial(ours.write_cache, k, v, cache, slots),
        lambda: (flat[0].index_copy_(0, rows, k), flat[1].index_copy_(0, rows, v)),
    )
    tables, last = slots[: len(keys)].view(at.sequences, -1), q[: at.sequences]
    decode = partial(ours.paged_attention, last, cache, tables, spec, Sequences(starts, whole.lengths, 1))
    yield "Paged decode attention", decode, partial(attention, last, k, v)

    experts, chosen = _randn(_EXPERTS, at.mlp, width), torch.rand(tokens, _EXPERTS).topk(2).indices
    routed, looped = (partial(on.pack(experts).routed_product, x, chosen) for on in (ours, Kernels()))
    yield "Routed product", routed, looped
    yield from _loss_cases(x, _randn(at.vocabulary, width) * width**-0.5)


def _loss_cases(hidden: Tensor, head: Tensor) -> Iterator[Case]:
    targets, logits = torch.randint(len(head), [len(hidden)]), hidden @ head.T

    def plain(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), targets, reduction="none")

    kernel = _with_backward(lambda logits: fused.cross_entropy(logits, targets), logits)
    yield "Cross-entropy with backward", kernel, _with_backward(plain, logits)
    unfused = _with_backward(lambda x, weight: plain(x @ weight.T), hidden, head)
    heads: dict[str, Callable[..., Tensor]] = {
        "cross-entropy": lambda x, weight: fused.linear_cross_entropy(x, weight, targets),
        "log-probs": lambda x, weight: fused.linear_logprobs(x, weight, targets)[0],
    }
    for name, function in heads.items():
        yield f"Head and {name} with backward", _with_backward(function, hidden, head), unfused


def kernel_rows(sizes: Sizes, device: str) -> list[Row]:
    def microseconds(call: Call) -> float:
        def run() -> None:
            for _ in range(sizes.calls):
                call()
            torch.get_device_module(device).synchronize()

        return 1e6 * best_seconds(run) / sizes.calls

    with torch.device(device):
        cases = list(_cases(sizes, choose_kernels("auto", torch.device(device))))
    return [Row(name, "µs", microseconds(ours), "torch", microseconds(plain)) for name, ours, plain in cases]
