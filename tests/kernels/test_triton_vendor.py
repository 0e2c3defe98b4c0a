"""Which calls go to torch's own GPU kernels, and the glue around those."""

from contextlib import contextmanager
from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.attention_support import ATTENTION
from tests.kernels.targets import GPU, HOPPER, STAND_IN, Target, on
from zoo.kernels import Kernels
from zoo.kernels.attention import AttentionSpec, Sequences
from zoo.kernels.autograd import Differentiable
from zoo.kernels.backend import kernels_for
from zoo.kernels.triton import TritonKernels, grouped, hardware, varlen

FLASH = ["_flash_attention_forward", "_flash_attention_backward"]
GROUPED = "_grouped_mm"
LENGTHS = [3, 70]


class _Calls(TorchDispatchMode):
    """Notes the calls of torch's GPU kernels, whether they are real or the stand-in's."""

    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports it, which takes seconds

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if (name := operator.overloadpacket.__name__) in (*FLASH, GROUPED):
            self.names.append(name)
        with torch._C.DisableTorchFunction():  # the stand-in would take this for a call of the program's
            return operator(*args, **kwargs or {})


@contextmanager
def expect_calls(names):
    with _Calls() as calls:
        yield
    assert calls.names == names


def sequences_of(target, lengths, reach=None):
    return Sequences(target.ints([0, *accumulate(lengths)]), target.ints(lengths), max(lengths), reach)


def check_attention(target, spec, finish=lambda out, _: out):
    def through(kernels):
        layout = spec, sequences_of(target, LENGTHS)
        return lambda qkv: finish(*kernels.packed_attention_lse(*qkv.split([2, 1, 1], 1), *layout))

    qkv = target.randn(sum(LENGTHS), 4, spec.head_size)
    target.assert_same_function(through(Differentiable(kernels_for)), through(Kernels()), qkv)


@on(STAND_IN + GPU)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 1, 9, 69, 70])
def test_flash_attention(target, causal, window):
    spec = AttentionSpec(2, 1, 72, 0.1, window, causal=causal)
    q, k, v = target.randn(sum(LENGTHS), 4, 72).split([2, 1, 1], 1)
    arguments = q, k, v, spec, sequences_of(target, LENGTHS)
    with expect_calls([*FLASH, FLASH[0]]):
        check_attention(target, spec)
        results = TritonKernels().packed_attention_lse(*arguments)
    for actual, expected in zip(results, Kernels().packed_attention_lse(*arguments), strict=True):
        assert actual.is_contiguous() and actual.dtype == expected.dtype
        target.assert_close(actual, expected)


@on(HOPPER + GPU)
def test_our_backward_follows_flash_for_a_gradient_of_the_lse(target):
    with expect_calls(FLASH[:1]):
        check_attention(target, AttentionSpec(2, 1, 16, 0.2), lambda out, lse: out * lse[..., None])


@on(HOPPER)
def test_our_backward_follows_flash_where_results_must_repeat(target):
    torch.use_deterministic_algorithms(True)
    try:
        with expect_calls(FLASH[:1]):
            check_attention(target, AttentionSpec(2, 1, 16, 0.2))
    finally:
        torch.use_deterministic_algorithms(False)


@on(STAND_IN + GPU)
def test_a_call_that_does_not_reach_flash_is_noticed(target):
    spec, (q, k, v) = AttentionSpec(1, 1, 16, 0.2), target.randn(3, sum(LENGTHS), 1, 16)
    with pytest.raises(AssertionError, match=FLASH[0]), expect_calls(FLASH[:1]):
        Kernels().packed_attention(q, k, v, spec, sequences_of(target, LENGTHS))


def test_what_flash_cannot_do_stays_with_triton(monkeypatch):
    def fits(
        generation=9, size=64, dtype=torch.bfloat16, view=lambda x: x, lengths=(64,), reach=None, **spec
    ):
        monkeypatch.setattr(hardware, "generation", lambda _: generation)
        x = torch.empty(sum(lengths), 6, size, dtype=dtype, device="meta")
        sequences = sequences_of(Target("torch", dtype), lengths, reach)
        return varlen.fits(
            view(x), view(x), view(x), AttentionSpec(6, 6, size, **{"scale": 0.1} | spec), sequences
        )

    assert fits() and fits(generation=8) and fits(size=256) and fits(size=72, view=lambda x: x[:, 1:])
    refused = [{"generation": 7}, {"generation": 8, "size": 256}, {"size": 512}, {"size": 36}, {"scale": -1}]
    refused += [{"dtype": torch.float32}, {"soft_cap": 9.0}, {"slopes": ATTENTION["capped alibi"]["slopes"]}]
    refused += [{"reach": torch.arange(64)}, {"lengths": (1,) * 64}, {"lengths": (32,) * 2**16}]
    refused += [{"size": 68, "view": lambda x: x[..., :64]}, {"size": 72, "view": lambda x: x[..., 4:68]}]
    refused += [{"lengths": (2**23,)}]
    assert [case for case in refused if fits(**case)] == []


@on(STAND_IN + GPU)
@pytest.mark.parametrize("own_inputs", [False, True])
def test_grouped_products(target, own_inputs):
    """The expert 1 gets no rows, and some choices are another rank's."""
    experts = target.ints([[2, 0 if token % 3 else -1] for token in range(97)], torch.int64)
    x, weight = target.randn(97, *[2] * own_inputs, 24), target.randn(3, 40, 24, dtype=torch.float32)

    def through(kernels):
        return lambda x, weight: kernels.pack(weight).routed_product(x, kernels.sort_choices(experts, 3))

    calls = [GROUPED] * 3 if torch.cuda.get_device_capability()[0] == 9 else []  # only Hopper takes them
    with expect_calls(calls), pytest.MonkeyPatch.context() as patches:
        patches.setattr(grouped, "_SMALLEST_SIDE", 1)
        patches.setattr(grouped, "_BLOCK", 64)
        target.assert_same_function(through(Differentiable(kernels_for)), through(Kernels()), x, weight)


def test_what_grouped_products_cannot_do_stays_with_triton(monkeypatch):
    def fits(generation=9, shape=(8, 4096, 4096), dtype=torch.bfloat16, tokens=2**16, view=lambda x: x):
        monkeypatch.setattr(hardware, "generation", lambda _: generation)
        with torch.device("meta"):
            weight = view(torch.empty(shape, dtype=dtype))
            return grouped.fits_product(
                weight.new_empty(tokens, weight.shape[2]), weight, torch.empty(tokens, 2)
            )

    assert fits() and fits(view=lambda x: x.mT)
    refused = [{"generation": 8}, {"generation": 10}, {"dtype": torch.float16}, {"tokens": 16}]
    refused += [
        {"shape": shape} for shape in [(1024, 4096, 4096), (8, 4100, 4096), (8, 4096, 4100), (8, 4096, 64)]
    ]
    refused += [{"view": lambda x: x[..., 4:4092]}]
    assert [case for case in refused if fits(**case)] == []
