"""What only a GPU shows. The other kernel tests run there too, under the same `gpu` mark."""

import gc
from dataclasses import replace

import pytest
import torch

from loaders.quantized import LocalWeight, Quantized
from tests.kernels.attention_support import paged_step
from tests.kernels.quantized_support import CODES
from tests.kernels.targets import GPU, OTHER_GPU_TYPES, Target, on, unchecked
from zoo.kernels import Kernels, fused
from zoo.kernels.attention import PAGE, AttentionSpec, LayerCache, Sequences
from zoo.kernels.autograd import Differentiable
from zoo.kernels.backend import kernels_for
from zoo.kernels.quantized import quantized_matrix
from zoo.kernels.routing import Routing
from zoo.kernels.triton import TritonKernels, varlen

pytestmark = pytest.mark.gpu

HALF = Target("gpu", torch.bfloat16)
WIDTH = 4096
TOKENS = 2**31 // WIDTH + 16


@pytest.fixture(autouse=True)
def tritons_own_kernels():
    with unchecked():
        yield


def check_attention(target, size, fp8=False):
    """A decoding step, a mixed step, and training by torch's kernel, where it fits, and by ours."""
    spec = AttentionSpec(8, 2, size, size**-0.5)
    for step in [(1, 5000)], [(300, 1000), (70, 70), (1, 40)]:
        *arguments, sequences = paged_step(target, spec, step, fp8)
        arguments.append(replace(sequences, decoding=1))
        target.assert_close(
            TritonKernels().paged_attention(*arguments), Kernels().paged_attention(*arguments)
        )
    sequences = Sequences(target.ints([0, 700, 730]), target.ints([700, 30]), 700)
    for fits in () if fp8 else (varlen.fits, lambda *_: False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(varlen, "fits", fits)
            target.assert_same_function(
                lambda qkv: fused.packed_attention(*qkv.split([8, 2, 2], 1), spec, sequences),
                lambda qkv: Kernels().packed_attention(*qkv.split([8, 2, 2], 1), spec, sequences),
                target.randn(730, 12, size),
            )


@on(GPU)
@pytest.mark.parametrize(
    ("size", "fp8"), [(72, False), (128, False), (128, True), (256, False), (512, False)]
)
def test_attention_at_real_sizes(target, size, fp8):
    check_attention(target, size, fp8)


@on(OTHER_GPU_TYPES)
def test_attention_in_other_types(target):
    check_attention(target, 64)


@on(GPU)
@pytest.mark.parametrize(("tokens", "width"), [(1, 512), (100, 512), (900, 512), (900, 2048)])
def test_routed_products_at_real_sizes(target, tokens, width):
    """Each size of tile, and on Hopper torch's grouped products. The last expert gets no rows."""
    experts = target.ints(torch.randint(-1, 7, (tokens, 2)), torch.int64)
    target.assert_same_function(
        lambda x, weight: Differentiable(kernels_for).pack(weight).routed_product(x, experts),
        lambda x, weight: Kernels().pack(weight).routed_product(x, experts),
        target.randn(tokens, width),
        target.randn(8, width, width),
    )


def check_quantized(target, code, group, experts, rows):
    """Many steps in each program, so that the pipeline of loads runs."""
    shape = (256, 2048 // group)
    codes = torch.randint(2 ** CODES[code].bits, (256, 2048), dtype=torch.uint8)
    codes[CODES[code].levels(codes).isnan()] = 1
    zeros = torch.randint(16 if "int" in code else 1, shape, dtype=torch.uint8)
    part = Quantized(CODES[code], codes, torch.arange(2048) // group, torch.rand(shape) / 100, zeros)
    weight = LocalWeight(
        (*[experts] * (experts > 1), 256, 2048), [[part] * experts], torch.device(target.device)
    )
    matrix = quantized_matrix(weight, TritonKernels(), target.dtype)
    for x in (target.randn(count, 2048) for count in rows):
        chosen = target.ints(torch.randint(experts, (len(x), 1)), torch.int64)
        actual = matrix.routed_product(x, chosen)[:, 0] if experts > 1 else matrix.product(x)
        target.assert_close(actual, x.float() @ part.dense().to(target.device).T)


@on(GPU)
@pytest.mark.parametrize(("code", "group", "experts"), [("int4", 128, 1), ("fp8", 128, 1), ("mxfp4", 32, 4)])
def test_quantized_products_at_real_sizes(target, code, group, experts):
    check_quantized(target, code, group, experts, (1, 100, 600))


@on(OTHER_GPU_TYPES)
def test_quantized_products_in_other_types(target):
    check_quantized(target, "int4", 128, 1, (1, 600))


@on(GPU)
def test_a_precise_product(target):
    x, weight, bias = target.randn(3, 64), target.randn(50, 64), target.randn(50)
    actual = TritonKernels().pack(weight).product(x, bias, precise=True)
    torch.testing.assert_close(actual, x.float() @ weight.float().T + bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fp8", [False, True])
def test_replays_see_new_inputs(fp8):
    """A capture fails if anything in the step waits for the device."""
    kernels, spec = TritonKernels(), AttentionSpec(4, 2, 64, 0.1, slopes=(0.4, 0.3, 0.2, 0.1))
    q, cache, tables, _, sequences = paged_step(HALF, spec, [(1, 900), (1, 20), (1, 0)], fp8)
    gain, weight = HALF.randn(64), HALF.randn(4, 32, 256)
    cos, sin = HALF.randn(2, 3, 32, dtype=torch.float32)
    slots = HALF.ints([int(tables[0, 0]) * PAGE, -1, -1])

    def step():
        x = kernels.rotate(kernels.rms_norm(q, gain, 1e-5), cos, sin)
        kernels.write_cache(x[:, :2], x[:, 2:], cache, slots)
        x = kernels.paged_attention(x, cache, tables, spec, sequences).flatten(1)
        weights, experts = kernels.select_experts(x[:, :4], Routing(2))
        return kernels.combine(
            kernels.gated(kernels.pack(weight).routed_product(x, experts), "silu"), weights
        )

    for _ in range(2):  # the second time, the first pool is gone
        replays = [kernels.capture(step), kernels.capture(step)]
        for replay in replays * 2:
            q.normal_()
            sequences.lengths[0] -= 70
            assert torch.equal(replay(), step())
        del replay, replays
        gc.collect()


def test_released_replays_give_their_pool_back():
    kernels, x = TritonKernels(), HALF.randn(4096, 4096)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    replay = kernels.capture(lambda: x * 2)
    kernels.release_graphs()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before + x.nbytes // 2
    with pytest.raises(RuntimeError, match="released"):
        replay()


def attend(kernels, x, _):
    starts = HALF.ints(range(0, len(x) + 1, 16))
    x = x.unflatten(1, (-1, 128))
    return kernels.packed_attention(
        x, x, x, AttentionSpec(32, 32, 128, 0.01), Sequences(starts, starts.diff(), 16)
    )


def cross_entropy(kernels, x, _):
    targets = x.new_full((len(x),), WIDTH - 1, dtype=torch.int64)
    if isinstance(kernels, Differentiable):
        return fused.cross_entropy(x, targets)
    return torch.nn.functional.cross_entropy(x, targets, reduction="none")


def route(kernels, x, weight):
    experts = x.new_ones((len(x), 1), dtype=torch.int64)
    return kernels.pack(weight.view(2, -1, WIDTH)).routed_product(x, experts)


def rotate(kernels, x, _):
    cos = x.new_full((len(x), 64), 0.6, dtype=torch.float32)
    return kernels.rotate(x.unflatten(1, (-1, 128)), cos, cos + 0.2)


HUGE = {
    "rms_norm": lambda kernels, x, weight: kernels.rms_norm(x, weight[0], 1e-5),
    "layer_norm": lambda kernels, x, weight: kernels.layer_norm(x, weight[0], weight[1], 1e-5),
    "gated": lambda kernels, x, _: kernels.gated(x, "silu"),
    "rotate": rotate,
    "attention": attend,
    "cross_entropy": cross_entropy,
    "routed_product": route,
}


@pytest.mark.parametrize("name", HUGE)
def test_the_last_rows_of_more_than_2_to_the_31_elements(name):
    """Needs about 40 GB."""
    huge = torch.randn(TOKENS, WIDTH, dtype=HALF.dtype, device="cuda")

    def last_rows(kernels, x, weight):
        x = x.detach().requires_grad_()
        out = HUGE[name](kernels, x, weight)[-16:]
        torch.manual_seed(0)
        grad_x, grad_weight = torch.autograd.grad(
            out, (x, weight), HALF.randn(*out.shape).to(out.dtype), materialize_grads=True
        )
        return out, grad_x[-16:], grad_weight

    weight = HALF.randn(64, WIDTH, dtype=torch.float32).requires_grad_()
    ours, plain = (
        last_rows(Differentiable(kernels_for), huge, weight),
        last_rows(Kernels(), huge[-16:].float(), weight),
    )
    for pair in zip(ours, plain, strict=True):
        HALF.assert_close(*pair)


def test_the_last_page_of_more_than_2_to_the_31_elements():
    kernels, spec = TritonKernels(), AttentionSpec(8, 8, 128, 0.1)
    last = 2**31 // (8 * PAGE * 128)
    keys, values = torch.empty(2, last + 1, 8, PAGE * 128, dtype=HALF.dtype, device="cuda")
    cache, (q, k, v) = LayerCache(keys, values, keys.new_ones(2).float()), HALF.randn(3, PAGE, 8, 128)
    sequences = Sequences(HALF.ints([0, PAGE]), HALF.ints([PAGE]), PAGE)
    kernels.write_cache(k, v, cache, HALF.ints(range(last * PAGE, (last + 1) * PAGE)))
    actual = kernels.paged_attention(q, cache, HALF.ints([[last]]), spec, sequences)
    HALF.assert_close(actual, Kernels().packed_attention(q, k, v, spec, sequences))
