"""The Triton kernels of a mixture of experts against the reference."""

from unittest.mock import patch

import pytest
import torch

from tests.kernels.targets import TORCH, TRITON, TRITON_LONG, on
from zoo.kernels import Kernels
from zoo.kernels.autograd import Differentiable
from zoo.kernels.backend import kernels_for
from zoo.kernels.routing import Gate, Routing
from zoo.kernels.triton import TritonKernels, routing

ROUTINGS = {
    "softmax": Routing(3),
    "unnormalized": Routing(1, normalize=False, score="sigmoid"),
    "groups": Routing(4, score="sigmoid", groups=5, kept_groups=2, scale=2.5),
}
GATES = {"gpt-oss": Gate("silu", 1.5, 1.702, 1.0, True), "clamped": Gate("gelu_tanh", 0.5)}


@on(TRITON)
@pytest.mark.parametrize("case", ROUTINGS)
def test_the_router(target, case):
    logits = (torch.rand(4, 17).argsort() / 4 - 2).to(target.device, target.dtype)[:, 2:]  # without ties
    extras = target.randn(2, 15, dtype=torch.float32) if case == "groups" else ()
    (weights, experts), expected = (
        kernels.select_experts(logits, ROUTINGS[case], *extras) for kernels in (TritonKernels(), Kernels())
    )
    assert torch.equal(experts, expected[1])
    torch.testing.assert_close(weights, expected[0])


@on(TRITON)
@pytest.mark.parametrize("case", ["softmax", "groups"])
def test_logits_that_are_not_finite_choose_distinct_experts_that_exist(target, case):
    logits = target.randn(3, 17)[:, 2:]
    logits[0], logits[1], logits[2, 1:] = torch.nan, torch.inf, -torch.inf
    extras = target.randn(2, 15, dtype=torch.float32) if case == "groups" else ()
    for row in TritonKernels().select_experts(logits, ROUTINGS[case], *extras)[1].tolist():
        assert len(set(row) & set(range(15))) == ROUTINGS[case].chosen


@on(TRITON)
def test_the_sort_is_stable_and_puts_absent_experts_last(target):
    experts = target.ints(torch.randint(-1, 3, (700, 3)), torch.int64)[:, 1:]
    order, bounds = routing.by_expert(experts, 4)
    keys = experts.flatten() % 5
    assert torch.equal(order, keys.argsort(stable=True))
    assert bounds.tolist() == [int((keys < expert).sum()) for expert in range(6)]


@on(TRITON)
def test_a_layer_with_whole_experts_and_biases_sorts_once(target):
    x, chosen = target.randn(3, 20), target.ints([[5, 0], [3, 2], [6, 2]], torch.int64)
    up, down, biases = target.randn(4, 20, 20), target.randn(4, 20, 20), target.randn(4, 20)
    weights = target.randn(3, 2, dtype=torch.float32)

    def layer(kernels):
        experts = kernels.sort_choices(kernels.local_experts(chosen, range(2, 6)), 4)
        inner = kernels.add_expert_biases(kernels.pack(up).routed_product(x, experts), biases, experts)
        outputs = kernels.pack(down).routed_product(kernels.activate(inner, "relu2"), experts)
        return kernels.combine(outputs, weights)

    with patch.object(routing, "launch", wraps=routing.launch) as sorts:
        target.assert_close(layer(TritonKernels()), layer(Kernels()))
    assert sorts.call_count == 1


@on(TRITON)
def test_choices_that_are_filled_again_are_sorted_again(target):
    experts = target.ints([[1], [0]], torch.int64)
    TritonKernels().sort_choices(experts, 2)
    experts[0] = 0
    assert routing.by_expert(experts, 2)[1].tolist() == [0, 2, 2, 2]


@on(TRITON_LONG)
@pytest.mark.parametrize("tokens", [30, 150])
def test_larger_tiles_and_several_bands_of_them(target, tokens):
    experts = target.ints(torch.randint(-1, 4, (tokens, 2)), torch.int64)

    def through(kernels):
        return lambda x, weight: kernels.pack(weight).routed_product(x, experts)

    inputs = target.randn(tokens, 20), target.randn(4, 35, 20, dtype=torch.float32)
    target.assert_same_function(through(Differentiable(kernels_for)), through(Kernels()), *inputs)


@on(TORCH + TRITON)
@pytest.mark.parametrize("case", GATES)
def test_clamped_gates(target, case):
    def through(kernels):
        return lambda x: kernels.gated_by(x, GATES[case])

    x = target.randn(2, 2, 2 * 1030) * 2
    target.assert_same_function(through(Differentiable(kernels_for)), through(Kernels()), x)
    if target.place != "torch":
        target.assert_close(through(TritonKernels())(x), through(Kernels())(x))


@on(TORCH + TRITON)
def test_combining(target):
    inputs = target.randn(2, 3, 1035)[..., 5:], target.randn(2, 3, dtype=torch.float32)
    target.assert_same_function(Differentiable(kernels_for).combine, Kernels().combine, *inputs)
