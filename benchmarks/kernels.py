"""Each kernel beside the plain torch for the same job, in bf16. A part of the GPU benchmark."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.report import Row
from benchmarks.timing import best_seconds
from loaders.quantized import Code, LocalWeight, Quantized
from zoo.kernels import Kernels, choose_kernels, fused
from zoo.kernels.attention import PAGE, AttentionSpec, LayerCache, Sequences
from zoo.kernels.autograd import Differentiable
from zoo.kernels.backend import kernels_for
from zoo.kernels.quantized import quantized_matrix
from zoo.kernels.routing import Routing

Call = Callable[[], object]
Case = tuple[str, Call, Call]  # a name, our kernel, and torch's
_EPS = 1e-5
_GROUP = 128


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
        trainable = partial(kernel, Differentiable(kernels_for))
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

    # One prompt among decoding rows, beside the two as separate steps.
    mixed_starts = F.pad(starts[:-1] + at.length, (1, 0))
    mixed = Sequences(mixed_starts, whole.lengths, at.length, decoding=at.sequences - 1)
    step = partial(ours.paged_attention, q[: at.length + at.sequences - 1], cache, tables, spec, mixed)
    prompt = [x[: at.length] for x in (q, k, v)]
    yield "Paged mixed step", step, lambda: (_torch_attention(1, *prompt), attention(last, k, v))

    fusing = partial(ours.add_and_rms_norm, x, x, 1.0, gain, _EPS)
    yield "Add and RMSNorm", fusing, lambda: F.rms_norm(x + x, [width], gain, _EPS)
    yield from _expert_cases(ours, x, 8, 2, at.mlp)  # as Mixtral's
    yield from _expert_cases(
        ours, x[:, : width // 2].contiguous(), 128, 8, width * 3 // 16
    )  # as Qwen3-30B-A3B's
    yield from _quantized_cases(ours, x, 2 * at.mlp)
    yield from _loss_cases(x, _randn(at.vocabulary, width) * width**-0.5)


def _expert_cases(ours: Kernels, x: Tensor, count: int, chosen: int, inner: int) -> Iterator[Case]:
    gate_up, down = _randn(count, 2 * inner, x.shape[1]), _randn(count, x.shape[1], inner)
    logits = _randn(len(x), count)

    def layer(on: Kernels, rows: int) -> Call:
        first, second = on.pack(gate_up), on.pack(down)

        def call() -> Tensor:
            weights, experts = on.select_experts(logits[:rows], Routing(chosen))
            experts = on.sort_choices(experts, count)
            hidden = on.gated(first.routed_product(x[:rows], experts), "silu")
            return on.combine(second.routed_product(hidden, experts), weights)

        return call

    for name, rows in ("one token", 1), ("prefill", len(x)):
        yield f"{chosen} of {count} experts, {name}", layer(ours, rows), layer(Kernels(), rows)


def _quantized_cases(ours: Kernels, x: Tensor, outputs: int) -> Iterator[Case]:
    """Beside the product in bf16. A graph hides the cost of the launches, as it does in a decode step."""
    inputs, dense = x.shape[1], _randn(outputs, x.shape[1])
    for name, code in ("4-bit", Code(4)), ("FP8", Code(8, fp8=True)):
        with torch.device("cpu"):
            groups = torch.arange(inputs) // _GROUP
            zeros = torch.zeros(outputs, int(groups[-1]) + 1, dtype=torch.uint8)
            codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
            part = Quantized(code, codes, groups, torch.rand(zeros.shape), zeros)
            matrix = quantized_matrix(LocalWeight((outputs, inputs), [[part]], x.device), ours, x.dtype)
        for size, rows in ("one token", 1), ("64 tokens", 64), ("prefill", len(x)):
            calls = [partial(matrix.product, x[:rows]), partial(F.linear, x[:rows], dense)]
            kernel, plain = map(ours.capture, calls) if x.is_cuda and rows < len(x) else calls
            yield f"{name} product, {size}", kernel, plain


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

    cases, rows = _cases(sizes, choose_kernels("auto", torch.device(device))), []
    while True:
        with torch.device(device):  # only while a case is made, for it slows every call
            if (case := next(cases, None)) is None:
                return rows
        name, ours, plain = case
        rows.append(Row(name, "µs", microseconds(ours), "torch", microseconds(plain)))
