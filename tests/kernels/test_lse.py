"""The log-sum-exp that every back end gives beside its attention."""

import pytest
import torch

from tests.kernels.attention_support import ATTENTION, paged_step, reach_of
from tests.kernels.cpu_support import REFERENCE, Values, best_kernels, each_dtype, each_level, kernels_at
from tests.kernels.targets import TORCH, TRITON, on
from zoo.kernels.attention import FP8, NO_KEYS, PAGE, AttentionSpec, LayerCache, Sequences
from zoo.kernels.autograd import Differentiable
from zoo.kernels.backend import kernels_for
from zoo.kernels.triton import TritonKernels

SPEC = AttentionSpec(6, 2, 12, 0.3, **ATTENTION["capped alibi"])


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_lse(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_the_reference_is_the_log_of_the_softmaxs_denominator():
    q, k, v = Values()(3, 9, 2, 4)
    spec, sequences = AttentionSpec(2, 2, 4, 0.3, window=5), Sequences(int32([0, 9]), int32([9]), 9)
    terms = (torch.einsum("qhd,khd->hqk", q, k) * 0.3).exp().tril().triu(-4)
    assert_lse(REFERENCE.packed_attention_lse(q, k, v, spec, sequences)[1], terms.sum(-1).log().T)


@each_level
@each_dtype
def test_the_c_kernels_without_a_cache(level, dtype):
    q, k, v = Values(dtype)(303, 10, 12).split([6, 2, 2], 1)
    arguments = q, k, v, SPEC, Sequences(int32([0, 1, 303]), int32([1, 302]), 302)
    out, lse = kernels_at(level).packed_attention_lse(*arguments)
    assert torch.equal(out, kernels_at(level).packed_attention(*arguments))
    assert_lse(lse, REFERENCE.packed_attention_lse(*arguments)[1])


def cached_step(kernels, stored):
    """A decoding row whose keys are cut in two, a padding row, a prompt's chunk and a short decoding row."""
    values, tables = Values(), torch.arange(40, dtype=torch.int32).expand(4, -1)
    cache = LayerCache(*torch.zeros(2, 40, 2, PAGE * 12).to(stored), torch.tensor([0.02, 0.01]))
    kernels.write_cache(*values(2, 600, 2, 12), cache, torch.arange(600, dtype=torch.int32))
    sequences = Sequences(int32([0, 1, 2, 22, 23]), int32([600, 0, 290, 7]), 20)
    return values(23, 6, 12), cache, tables, SPEC, sequences


@each_level
@pytest.mark.parametrize("stored", [torch.float32, FP8], ids=str)
def test_the_c_kernels_with_a_cache(level, stored):
    kernels = kernels_at(level)
    arguments = cached_step(kernels, stored)
    out, lse = kernels.paged_attention_lse(*arguments)
    assert torch.equal(out, kernels.paged_attention(*arguments))
    assert_lse(lse, REFERENCE.paged_attention_lse(*cached_step(REFERENCE, stored))[1])
    assert (lse[1] == NO_KEYS).all()


@torch.inference_mode()
def test_a_captured_step_gives_the_new_queries_lse():
    kernels = best_kernels()
    q, *rest = cached_step(kernels, torch.float32)

    def step():
        return kernels.paged_attention_lse(q, *rest)[1].sigmoid()

    replay = kernels.capture(step)
    q *= -2
    assert replay is not step and torch.equal(replay(), step())


@on(TRITON)
@pytest.mark.parametrize("step", [[(1, 0), (1, 150)], [(9, 20), (1, 0)]], ids=["split", "whole"])
def test_triton_with_a_cache(target, step):
    arguments = paged_step(target, SPEC, step)
    actual, expected = (
        kernels.paged_attention_lse(*arguments)[1] for kernels in (TritonKernels(), REFERENCE)
    )
    assert_lse(actual, expected)


@on(TORCH + TRITON)
@pytest.mark.parametrize("case", ["causal", "capped alibi", "reach in a window"])
def test_both_results_are_differentiable(target, case):
    lengths = [1, 140] if target.place == "torch" else [1, 19]  # more than one block of queries
    reach = target.ints(torch.cat([reach_of(length) for length in lengths])) if "reach" in case else None
    sequences = Sequences(target.ints([0, 1, sum(lengths)]), target.ints(lengths), max(lengths), reach)
    spec = AttentionSpec(6, 2, 12, 0.3, **ATTENTION[case])

    def check(combine):
        def through(kernels):
            return lambda qkv: combine(
                *kernels.packed_attention_lse(*qkv.split([6, 2, 2], 1), spec, sequences)
            )

        qkv = target.randn(sum(lengths), 10, 12)
        target.assert_same_function(through(Differentiable(kernels_for)), through(REFERENCE), qkv)

    check(lambda out, lse: torch.cat([out, lse[..., None]], -1))
    if case == "causal":
        check(lambda _, lse: lse)
