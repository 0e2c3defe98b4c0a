"""The differentiable operations against float32 autograd through the reference."""

from itertools import accumulate

import pytest
import torch

from tests.kernels.attention_support import ATTENTION, reach_of
from tests.kernels.targets import TORCH, TRITON, TRITON_LONG, on
from zoo.kernels import Kernels, fused
from zoo.kernels.activations import GATES
from zoo.kernels.attention import AttentionSpec, Sequences
from zoo.kernels.autograd import Differentiable
from zoo.kernels.backend import kernels_for

everywhere = on(TORCH + TRITON)


def check(target, operation, *inputs):
    result = target.assert_same_function(
        lambda *xs: operation(Differentiable(kernels_for), *xs),
        lambda *xs: operation(Kernels(), *xs),
        *inputs,
    )
    assert result.dtype == inputs[0].dtype


def saved_bytes(function):
    storages = {}

    def pack(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        function()
    return sum(storages.values())


@everywhere
@pytest.mark.parametrize(("shape", "offset"), [((70, 37), 0.0), ((5, 3, 24), 1.0), ((1, 1100), 0.0)])
def test_rms_norm(target, shape, offset):
    x = target.randn(*shape[:-1], shape[-1] + 5)[..., 5:]
    weight = target.randn(shape[-1], dtype=torch.float32)
    check(target, lambda kernels, x, weight: kernels.rms_norm(x, weight, 1e-2, offset), x, weight)


@everywhere
@pytest.mark.parametrize("parameters", [[], [(20,)], [(20,), (20,)], [(3, 20), (3, 20)]], ids=str)
def test_layer_norm(target, parameters):
    def layer_norm(kernels, x, weight=None, bias=None):
        return kernels.layer_norm(x, weight, bias, 1e-2)

    x = (target.randn(7, 5, 20) + 3)[:, 1:4]
    check(target, layer_norm, x, *(target.randn(*shape) for shape in parameters))


@everywhere
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("share", [1, 0.25])
def test_rotary(target, share, interleaved):
    cos, sin = target.randn(2, 4, int(12 * share), dtype=torch.float32)
    x = target.randn(4, 5, 24)[:, 1:4]
    check(target, lambda kernels, x: kernels.rotate(x, cos, sin, interleaved), x)


@everywhere
@pytest.mark.parametrize("name", [*GATES, "relu2"])
def test_gated(target, name):
    check(target, lambda kernels, x: kernels.gated(x, name), target.randn(2, 2, 2 * 1030) * 3)


@everywhere
def test_gated_with_separate_halves(target):
    target.assert_same_function(
        lambda gate, up: fused.gated(gate, "silu", up),
        lambda gate, up: torch.nn.functional.silu(gate) * up,
        target.randn(3, 9),
        target.randn(9, 3).T,
    )


@on(TORCH)
def test_inputs_of_several_chunks(target):
    tokens = 1100 * torch.get_num_threads()
    cos, sin = target.randn(2, tokens, 8, dtype=torch.float32)

    def chain(kernels, x, weight):
        return kernels.gated(kernels.rotate(kernels.rms_norm(x, weight, 1e-5), cos, sin).flatten(1), "silu")

    check(target, chain, target.randn(tokens, 4, 64), target.randn(64))


@on(TORCH + TRITON_LONG)
@pytest.mark.parametrize("case", ATTENTION)
def test_packed_attention(target, case):
    lengths = [3, 1, 70] if target.place == "interpreter" else [3, 1, 300, 70]
    spec = AttentionSpec(6, 2, 12, 0.3, **ATTENTION[case])
    if target.place == "interpreter" and target.dtype == torch.float32:
        lengths[-1] = 35  # its tiles are smaller
    reach = target.ints(torch.cat([reach_of(n) for n in lengths])) if "reach" in case else None
    sequences = Sequences(target.ints([0, *accumulate(lengths)]), target.ints(lengths), max(lengths), reach)

    def attend(kernels, qkv):
        return kernels.packed_attention(*qkv.split([6, 2, 2], 1), spec, sequences)

    check(target, attend, target.randn(sum(lengths), 10, 12))


@on(TRITON_LONG)
@pytest.mark.parametrize(("size", "value_size"), [(72, 72), (192, 128)])
def test_packed_attention_with_heads_in_two_parts(target, size, value_size):
    spec = AttentionSpec(2, 1, size, 0.1)
    sequences = Sequences(target.ints([0, 19, 19, 21]), target.ints([19, 0, 2]), 19)

    def padded(q, k, v):
        v = torch.nn.functional.pad(v, (0, size - value_size))
        return Kernels().packed_attention(q, k, v, spec, sequences)[..., :value_size]

    inputs = target.randn(21, 2, size), target.randn(21, 1, size), target.randn(21, 1, value_size)
    target.assert_same_function(lambda *qkv: fused.packed_attention(*qkv, spec, sequences), padded, *inputs)


@on(TORCH)
@pytest.mark.parametrize("case", ["causal", "capped alibi"])
def test_attention_keeps_only_its_inputs_and_output(target, case):
    qkv = target.randn(500, 10, 12).requires_grad_()
    spec = AttentionSpec(6, 2, 12, 0.3, **ATTENTION[case])
    sequences = Sequences(target.ints([0, 500]), target.ints([500]), 500)
    saved = saved_bytes(lambda: fused.packed_attention(*qkv.split([6, 2, 2], 1), spec, sequences))
    assert saved == qkv.nbytes + qkv[:, :6].nbytes + 500 * 6 * 4


@on(TORCH)
def test_no_copy_is_kept_for_backward(target):
    kernels = Differentiable(kernels_for)
    x, gain = target.randn(50, 16).requires_grad_(), torch.randn(16, requires_grad=True)
    weight = torch.randn(8, 16, requires_grad=True)
    assert saved_bytes(lambda: kernels.rms_norm(x, gain, 1e-5)) == x.nbytes + gain.nbytes
    assert saved_bytes(lambda: kernels.gated(x, "silu")) == x.nbytes
    assert saved_bytes(lambda: kernels.pack(weight).product(x)) == x.nbytes + weight.nbytes
    assert saved_bytes(lambda: kernels.pack(weight.detach()).product(x)) == weight.nbytes


@everywhere
def test_product_with_float32_weights(target):
    weight, bias = target.randn(7, 12, dtype=torch.float32), target.randn(7, dtype=torch.float32)
    check(target, lambda kernels, x, w, b: kernels.pack(w).product(x, b), target.randn(5, 12), weight, bias)


@everywhere
@pytest.mark.parametrize("shape", [(1, 70), (75, 70), (75, 2, 70)], ids=str)
def test_routed_product(target, shape):
    experts = target.ints([[4, (0, 3, 2, -1)[token % 4]] for token in range(shape[0])], torch.int64)
    weight = target.randn(5, 67, 70, dtype=torch.float32)
    check(
        target, lambda kernels, x, w: kernels.pack(w).routed_product(x, experts), target.randn(*shape), weight
    )


def test_an_unknown_gate_is_refused():
    with pytest.raises(ValueError, match="'relu'"):
        fused.gated(torch.zeros(1, 2), "relu")
