"""The loss, the norm and every gradient are transformers', however the work is split."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from parallel.mesh import Layout
from tests.support.families import CASES, at_layouts, tiny
from tests.support.matrix import run
from tests.support.tiny import assert_close, random_model, random_prompts, saved
from tests.training.support import (
    SAMPLES,
    assert_gradients,
    check_training,
    expected_for,
    gradients,
    labelled,
    mean_loss,
    norm_of,
    reference,
)
from zoo.training.packing import pack

TIED = "llama/tied-biased"


# 6 heads in 3 KV groups, over 3 layers: (2, 2) divides neither, and (4, 1) copies a KV head.
@pytest.mark.parametrize(("case", "tp", "pp"), at_layouts(CASES, (1, 1), (2, 2), (4, 1)))
@pytest.mark.after_quick
def test_every_family_matches_transformers(load, case, tp, pp):
    check_training(load(tiny(case).folder, tp, pp, trainable=True), case, microbatch_tokens=24)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 4), (2, 1, 2), (1, 2, 2)])
@pytest.mark.parametrize("case", [run("gpt2", quick=False), "qwen3", "qwen3_moe"])
def test_replicas_match_transformers(load, case, tp, pp, dp):
    model = load(tiny(case).folder, tp, pp, dp=dp, trainable=True)
    assert_close(model.evaluate(SAMPLES), expected_for(case)[0])
    check_training(model, case, microbatch_tokens=12)
    loss = model.forward_backward(SAMPLES[3:4])  # leaves some replicas idle
    assert loss == pytest.approx(model.evaluate(SAMPLES[3:4]))


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (1, 3, 1), (2, 1, 2), (1, 2, 2)])
@pytest.mark.parametrize("tokens", [1, 4096])
def test_checkpointing_and_the_size_of_microbatches_change_nothing(load, tp, pp, dp, tokens):
    model = load(tiny(TIED).folder, tp, pp, dp=dp, trainable=True)
    check_training(model, TIED, microbatch_tokens=tokens, activation_checkpointing=True)


def test_checkpointing_keeps_only_the_layers_inputs(load):
    model = load(tiny("llama").folder, trainable=True)

    def kept(**options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            model.forward_backward(labelled(100, 100), **options)
        return sum(sizes)

    assert kept(activation_checkpointing=True) < kept() / 4


@pytest.mark.parametrize(("tp", "pp", "dp"), [(2, 1, 1), (2, 1, 2)])
def test_one_kv_head_is_copied_and_its_gradients_summed(load, tp, pp, dp):
    checkpoint = saved(
        random_model("llama", num_attention_heads=3, num_key_value_heads=1, intermediate_size=51)
    )
    mean_loss(checkpoint.model, SAMPLES).backward()
    model = load(checkpoint.folder, tp, pp, dp=dp, trainable=True)
    model.forward_backward(SAMPLES)
    expected = gradients(checkpoint.model)
    assert_gradients(model, expected)
    assert_close(model.optimizer(torch.optim.SGD).step(), norm_of(expected))


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("tokens", [10, 100])
def test_targets_weigh_the_same_and_a_masked_microbatch_adds_nothing(load, pp, tokens):
    samples = [{"input_ids": ids, "labels": ids} for ids in random_prompts(2, 10)]
    expected = reference("llama")
    loss = mean_loss(expected, samples)
    loss.backward()
    model = load(tiny("llama").folder, pp=pp, trainable=True)
    masked = {"input_ids": [1] * 10, "labels": [-100] * 10}
    assert_close(model.forward_backward([*samples, masked], microbatch_tokens=tokens), loss.item())
    assert model.metrics == {"targets": 10}
    assert_gradients(model, gradients(expected))


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), (2, 1, 2), (1, 2, 2)])
def test_calls_accumulate(load, tp, pp, dp):
    expected = reference(TIED)
    other = labelled(9, 4, seed=1)
    (mean_loss(expected, SAMPLES) + mean_loss(expected, other) / 4).backward()
    model = load(tiny(TIED).folder, tp, pp, dp=dp, trainable=True)
    model.forward_backward(SAMPLES)
    model.evaluate(other)
    model.get_gradient("lm_head.weight")
    assert_close(model.forward_backward(other, scale=0.25), mean_loss(expected, other).item())
    assert_gradients(model, gradients(expected))


def test_padded_tensors_count_as_their_real_tokens(load):
    model = load(tiny("llama").folder, trainable=True)
    sample = SAMPLES[1]
    padded = {key: torch.tensor([[0, 0, *values]]) for key, values in sample.items()}
    padded["attention_mask"] = torch.tensor([[0, 0] + [1] * 13])
    assert model.evaluate([padded]) == model.evaluate([sample])


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)])
def test_bfloat16_computes_close_to_float32_on_float32_weights(load, tp, pp):
    loss, expected = expected_for(TIED)
    model = load(tiny(TIED).folder, tp, pp, trainable=True, dtype="bfloat16")
    assert model.forward_backward(SAMPLES) == pytest.approx(loss, rel=0.01)
    errors = {name: model.get_gradient(name) - gradient for name, gradient in expected.items()}
    assert 0 < norm_of(errors) < 0.05 * norm_of(expected)
    before = model.get_weight("model.norm.weight")
    model.optimizer(torch.optim.AdamW, lr=1e-5, weight_decay=0).step()
    # Such a step would vanish in bfloat16.
    assert (model.get_weight("model.norm.weight") - before).abs().median() == pytest.approx(1e-5, rel=0.02)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), (1, 2, 2)])
@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe"])
def test_the_router_loss_is_that_of_transformers_over_the_whole_call(load, case, tp, pp, dp):
    expected = reference(case)
    outputs = [expected(torch.tensor([s["input_ids"]]), output_router_logits=True) for s in SAMPLES]
    logits = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
    imbalance = load_balancing_loss_func(logits, 5, 2)
    loss = mean_loss(expected, SAMPLES) + 0.7 * imbalance
    loss.backward()
    model = load(tiny(case).folder, tp, pp, dp=dp, trainable=True)
    options = {"router_loss": 0.7, "microbatch_tokens": 16, "activation_checkpointing": pp > 1}
    assert_close(model.evaluate(SAMPLES, **options), loss.item())
    assert_close(model.forward_backward(SAMPLES, **options), loss.item())
    assert_close(model.metrics["router_loss"], imbalance.item())
    assert_gradients(model, gradients(expected, case))


def test_dropout_has_one_mask_on_all_tp_ranks_and_a_new_one_for_each_call(load):
    alone, split = (load(tiny(TIED).folder, tp, trainable=True) for tp in (1, 2))
    plain, names = expected_for(TIED)
    random_state = torch.get_rng_state()
    loss = alone.forward_backward(SAMPLES, dropout=0.3)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(split.forward_backward(SAMPLES, dropout=0.3, activation_checkpointing=True), loss)
    assert_gradients(split, {name: alone.get_gradient(name) for name in names})
    others = [alone.evaluate(SAMPLES, dropout=0.3, seed=seed) for seed in (0, 1)]
    assert len({round(value, 4) for value in (plain, loss, *others)}) == 4


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1), st.integers(1, 100), st.integers(1, 4), st.integers(1, 4))
def test_packing_keeps_every_item_within_the_budget_and_the_replicas_in_step(sizes, budget, pp, dp):
    batches = pack(sizes, budget, Layout(1, pp, dp))
    assert sorted(item for batch in batches for item in batch) == list(range(len(sizes)))
    assert all(len(batch) == 1 or sum(sizes[item] for item in batch) <= budget for batch in batches)
    assert len(batches) % dp == 0 and len(batches) >= min(pp * dp, len(sizes))
    assert sum(sizes) > budget or len(batches) <= pp * dp
    assert dp > 1 or all(batches)
