import pytest
import torch

from tests.kernels.cpu_support import (
    REFERENCE,
    Values,
    check,
    each_dtype,
    each_level,
    kernels_at,
)
from zoo.kernels.routing import Routing

each_shape = pytest.mark.parametrize("shape", [(0, 4), (1, 1), (3, 64), (5, 3, 37), (41, 577)])


@each_level
@each_dtype
@each_shape
def test_norms(level, dtype, shape):
    values = Values(dtype)
    x, weight, bias = values.strided(*shape), values(shape[-1]), values(shape[-1])
    check(level, "rms_norm", x, weight, 1e-5)
    check(level, "rms_norm", x, weight.float(), 0.1, 1)
    check(level, "layer_norm", x + 3, weight, bias, 1e-5)
    check(level, "layer_norm", x, values(*shape[1:]), None, 1e-5)
    check(level, "layer_norm", x, None, None, 0.1)


@each_level
@each_dtype
@each_shape
def test_arithmetic(level, dtype, shape):
    values = Values(dtype)
    x = values.strided(*shape)
    check(level, "add", x, values.strided(*shape))
    check(level, "add", x, values(shape[-1]), -0.3)
    check(level, "add", values(*shape[::-1]).transpose(0, -1), values(1, shape[-1]), 2)
    check(level, "scale", x, 1.7)
    check(level, "soft_cap", x * 20, 30)


@each_level
@each_dtype
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu", "quick_gelu"])
def test_activations(level, dtype, name):
    values = Values(dtype)
    extremes = torch.tensor([-6e4, -100, 0, 100, 6e4])
    check(level, "activate", torch.cat([torch.linspace(-12, 12, 999), extremes]).to(dtype)[None], name)
    check(level, "activate", torch.linspace(-20, 20, 4016).to(dtype)[None], name)  # whole vectors
    for width in (1, 32, 45, 80):
        check(level, "gated", values.strided(5, 2 * width, scale=2), name)
    assert kernels_at(level).activate(torch.full((1, 20), torch.nan, dtype=dtype), name).isnan().all()


@each_level
def test_gelu_is_within_its_stated_error(level):
    x = torch.cat([torch.linspace(-16, 16, 64000), torch.tensor([-3e38, -1e4, 1e4, 3e38] * 16)])
    found, exact = kernels_at(level).activate(x, "gelu").double(), x * torch.special.ndtr(x.double())
    torch.testing.assert_close(found, exact, rtol=2**-24, atol=2e-7)
    assert not found[x <= -14].any()


@each_level
def test_other_activations_fall_to_torch(level):
    check(level, "activate", Values()(3, 10), "mish")
    check(level, "gated", Values()(3, 10), "relu2")


@each_level
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(level, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]
    actual, expected = kernels_at(level).scale(x, 1.25), (x.float() * 1.25).to(dtype)
    # The bfloat16 instructions take values under 1.2e-38 for zero.
    torch.testing.assert_close(actual, expected, rtol=0, atol=1.2e-38, equal_nan=True)


@each_level
@each_dtype
@pytest.mark.parametrize(("width", "pairs"), [(2, 1), (64, 32), (80, 10), (75, 37)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate(level, dtype, width, pairs, interleaved):
    angles = Values()(7, pairs)
    check(level, "rotate", Values(dtype).strided(7, 3, width), angles.cos(), angles.sin(), interleaved)


@each_level
@each_dtype
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (8, 2), (5, 5), (67, 6)])
def test_route_and_combine(level, dtype, experts, k):
    values = Values(dtype)
    distinct = Values()(9, experts).argsort() / 8
    logits = values.strided(9, experts).copy_(distinct)
    for normalize in (False, True):
        weights, chosen = kernels_at(level).select_experts(logits, Routing(k, normalize))
        torch.testing.assert_close((weights, chosen), REFERENCE.select_experts(logits, Routing(k, normalize)))
    check(level, "combine", values.strided(9, k, 45), weights)
    weights, chosen = kernels_at(level).select_experts(logits * torch.nan, Routing(k, True))
    assert weights.isnan().all() and 0 <= chosen.min() <= chosen.max() < experts


@each_level
@pytest.mark.parametrize("width", [1, 7, 48, 50257])
def test_greedy(level, width):
    logits = Values().strided(5, width, scale=4)
    logits[1] -= 100
    logits[2, width // 2 :] = 30  # ties go to the first
    logits[3, :-1] = -torch.inf
    torch.testing.assert_close(kernels_at(level).greedy(logits), REFERENCE.greedy(logits))
    logits[:, width // 3] = torch.nan
    ids, logprobs = kernels_at(level).greedy(logits)
    assert logprobs.isnan().all() and 0 <= ids.min() <= ids.max() < width
