"""Training, when the cp ranks share each sample's tokens."""

from functools import partial
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zoo
from tests.support.encoders import SEQUENCES, encoder
from tests.support.exact import assert_same_bits
from tests.support.families import CASES, LLAMA, tiny
from tests.support.matrix import run
from tests.support.on_ranks import (
    distilled,
    hook_the_last_rank,
    kept_by_attention,
    pairwise,
    squared_score,
    third_logprob,
)
from tests.support.tiny import assert_close, random_model, random_prompts, saved
from tests.training.support import (
    ALL,
    SAMPLES,
    as_peft,
    assert_gradients,
    check_training,
    expected_for,
    gradients,
    labelled,
    logits_of,
    mean_loss,
    reference,
    train,
)
from zoo.blocks import MLP, Steps
from zoo.core.context import divide_documents
from zoo.models import registry
from zoo.models.llama import Llama

CI = [pytest.mark.ci, pytest.mark.slow]
# Grouped heads, a window and a soft cap, sinks, ALiBi, shared keys, and learned positions.
KINDS = ["llama/tied-biased", "gemma2", "gpt_oss", "baichuan", "gemma4_text", "gpt2"]
MIXES = [{"cp": 2, "tp": 2}, {"cp": 2, "pp": 2}, {"cp": 2, "dp": 2}]


@settings(max_examples=60)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=6), st.integers(1, 9))
def test_the_division_covers_every_token_once_and_balances_the_causal_work(lengths, ranks):
    spans_by_rank = divide_documents(lengths, ranks)
    tokens = [(document, at) for document, positions in chain(*spans_by_rank) for at in positions]
    assert sorted(tokens) == [(document, at) for document, n in enumerate(lengths) for at in range(n)]
    assert all(
        spans == sorted(spans, key=lambda s: (s.document, s.positions.start)) for spans in spans_by_rank
    )

    counts = [sum(len(positions) for _, positions in spans) for spans in spans_by_rank]
    assert max(counts) - min(counts) <= 1
    # A query meets the keys up to its own. In a document, ranks differ by less than two whole rows of keys.
    pairs = [sum(sum(positions) + len(positions) for _, positions in spans) for spans in spans_by_rank]
    assert max(pairs) - min(pairs) < 2 * sum(lengths)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *(pytest.param(case, {"cp": 3}, marks=() if case in KINDS[:2] else CI) for case in KINDS),
        ("gemma4_text", MIXES[1]),
        *(pytest.param(case, layout, marks=CI) for case, layout in zip(KINDS[::-1], MIXES * 2, strict=True)),
        *(run(case, {"cp": 2}, quick=False) for case in CASES),
    ],
    ids=str,
)
def test_the_loss_and_gradients_match_transformers(load, case, layout):
    model = load(tiny(case).folder, trainable=True, **layout)
    check_training(model, case, microbatch_tokens=12)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    "pipeline", [pytest.param(name, marks=CI) for name in ("1f1b", "interleaved", "zero-bubble")]
)
def test_shared_keys_cross_stages_under_every_schedule(load, pipeline, checkpointing):
    model = load(tiny("gemma4_text").folder, pp=2, cp=2, pipeline=pipeline, trainable=True)
    assert_close(model.evaluate(SAMPLES), expected_for("gemma4_text")[0])
    # The sample of one token is a micro-batch, in which a rank has only a filler.
    check_training(model, "gemma4_text", microbatch_tokens=1, activation_checkpointing=checkpointing)


def test_ranks_with_only_a_filler_add_nothing(load):
    samples = labelled(2)
    expected = reference("gpt_oss")
    loss = mean_loss(expected, samples)
    loss.backward()
    model = load(tiny("gpt_oss").folder, cp=4, trainable=True)
    assert_close(model.forward_backward(samples, activation_checkpointing=True), loss.item())
    assert_gradients(model, gradients(expected, "gpt_oss"))


def test_a_rank_keeps_only_its_share_for_the_backward_pass(load):
    alone, shared = (load(tiny("llama").folder, cp=cp, trainable=True) for cp in (1, 4))
    (whole,) = alone._client.call(kept_by_attention, 128)
    assert whole > 0 and shared._client.call(kept_by_attention, 128) == [whole // 4] * 4


@pytest.mark.slow
@pytest.mark.ci
def test_a_long_sample_goes_a_few_heads_at_a_time(load):
    """Three KV heads make two unequal groups. The reference is one rank, which is quicker at this length."""
    samples = labelled(*[120] * 70)
    for case in "baichuan", "gpt_oss":
        alone, shared = (load(tiny(case).folder, cp=cp, trainable=True) for cp in (1, 2))
        losses = [model.forward_backward(samples, microbatch_tokens=9000) for model in (alone, shared)]
        assert_close(*losses)
        assert_gradients(shared, {name: alone.get_gradient(name) for name in expected_for(case)[1]})


@pytest.mark.parametrize(
    "rope",
    [
        pytest.param({"rope_type": "dynamic", "factor": 2.0}, marks=CI),
        run({"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}, quick=False),
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_follows_the_length_of_the_whole_sample(load, rope):
    rope = rope | {"rope_theta": 1e4}
    if rope["rope_type"] == "dynamic":
        fields = {"max_position_embeddings": 16}
    else:
        fields = {}
        rope |= {"original_max_position_embeddings": 16, "factor": 8.0}
    checkpoint = saved(random_model("llama", **LLAMA, **fields, rope_parameters=rope))
    samples = labelled(9, 30)
    loss = mean_loss(checkpoint.model, samples)
    loss.backward()
    model = load(checkpoint.folder, cp=3, trainable=True, max_length=32)
    assert_close(model.forward_backward(samples), loss.item())
    assert_gradients(model, gradients(checkpoint.model))


@pytest.mark.parametrize("layout", [{"cp": 3}, *(pytest.param(mix, marks=CI) for mix in MIXES)], ids=str)
def test_a_loss_function_sees_its_whole_sample_and_may_fail(load, layout):
    generator = torch.Generator().manual_seed(0)
    samples = []
    for count, ids in enumerate(random_prompts(2, 9, 20), 1):
        target_ids = torch.randint(101, (len(ids) - 1, count), generator=generator)
        samples.append({"input_ids": ids, "target_ids": target_ids})
    expected = reference("gemma2")
    total = 0
    all_logprobs = []
    for sample in samples:
        tokens = torch.distributions.Categorical(logits=logits_of(expected, sample)[:-1])
        all_logprobs.append(tokens.log_prob(torch.tensor(sample["input_ids"][1:])))
        total += all_logprobs[-1].cumsum(0).mean() + tokens.entropy().max()
        total += tokens.logits.gather(1, sample["target_ids"]).mean()
    total.backward()

    model = load(tiny("gemma2").folder, trainable=True, **layout)
    assert_close(model.forward_backward(samples, loss=distilled, microbatch_tokens=1), total.item())
    assert_close([output["logprobs"] for output in model.outputs], all_logprobs)
    assert model.metrics["samples"] == 3
    with pytest.raises(ValueError, match="the loss function failed on sample 2: IndexError"):
        model.forward_backward(samples[::-1], loss=third_logprob, microbatch_tokens=1)
    assert_gradients(model, gradients(expected))


@pytest.mark.parametrize(
    "layout", [pytest.param({"cp": 3}, marks=CI), *(run(mix, quick=False) for mix in MIXES)], ids=str
)
def test_a_reward_model_learns_from_groups(load, layout):
    checkpoint = saved(random_model("llama", SEQUENCES, num_labels=2, intermediate_size=51))
    prompts = random_prompts(3, 11, 7, 5, 1, 1)
    scores = torch.cat([checkpoint.model(torch.tensor([ids])).logits for ids in prompts])
    loss = -F.logsigmoid(scores[::2] - scores[1::2] - 0.5).sum()
    loss.backward()
    model = load(checkpoint.folder, trainable=True, **layout)
    groups = [[{"input_ids": ids, "margin": 0.5} for ids in prompts[i : i + 2]] for i in (0, 2, 4)]
    assert_close(model.forward_backward(groups, loss=pairwise, microbatch_tokens=1), loss.item())
    assert_gradients(model, gradients(checkpoint.model))


@pytest.mark.parametrize(
    ("kind", "fields", "layout"),
    [
        ("modernbert", {"classifier_pooling": "mean"}, {"cp": 3}),
        pytest.param("mpnet", {}, MIXES[1], marks=CI),
        pytest.param("roberta", {}, MIXES[0], marks=CI),
        run("bert", {}, {"cp": 3}, quick=False),
    ],
    ids=str,
)
def test_an_encoder_learns(load, kind, fields, layout):
    checkpoint = saved(encoder(kind, SEQUENCES, **fields))
    samples = [{"input_ids": ids} for ids in ([9], [*range(2, 33)], [9, 3, 9, 5])]
    if kind == "bert":
        samples[1]["token_type_ids"] = [0] * 13 + [1] * 18
    loss = 0
    for sample in samples:
        inputs = {key: torch.tensor([values]) for key, values in sample.items()}
        loss += checkpoint.model(**inputs).logits.square().sum()
    loss.backward()
    model = load(checkpoint.folder, trainable=True, **layout)
    assert_close(model.forward_backward(samples, loss=squared_score, microbatch_tokens=2), loss.item())
    assert_gradients(model, gradients(checkpoint.model))


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("settings", [ALL, ALL | {"target_modules": ["q_proj"], "layers_to_transform": [1]}])
def test_a_lora_learns_as_in_peft(load, tmp_path, settings):
    base = tiny("llama")
    model = load(base.folder, cp=3, trainable=True, lora=settings)
    model.save(tmp_path)
    expected = as_peft(base, tmp_path)
    theirs = torch.optim.SGD([weight for weight in expected.parameters() if weight.requires_grad], lr=0.3)
    ours = model.optimizer(torch.optim.SGD, lr=0.3)
    for step in range(3):
        loss = model.forward_backward(SAMPLES, microbatch_tokens=8, activation_checkpointing=step == 1)
        assert_close((loss, ours.step(max_grad_norm=1.0)), train(expected, theirs, SAMPLES, 1.0))


@pytest.mark.slow
@pytest.mark.ci
def test_a_layer_that_runs_again_drops_the_same_values(load):
    results = []
    for checkpointing in False, True:
        model = load(tiny("llama").folder, cp=3, trainable=True)
        loss = model.forward_backward(SAMPLES, dropout=0.3, activation_checkpointing=checkpointing)
        results.append((loss, model.get_gradient("model.layers.0.self_attn.k_proj.weight")))
    assert_close(*results)
    assert loss != pytest.approx(expected_for("llama")[0])


@pytest.mark.slow
@pytest.mark.ci
def test_float16_recovers_from_an_overflow_on_all_ranks_together(load):
    name = "model.layers.0.self_attn.v_proj.weight"
    model = load(tiny("llama").folder, cp=3, dtype="float16", trainable=True)
    model.forward_backward(SAMPLES, scale=1e4, microbatch_tokens=8)
    expected = expected_for("llama")[1][name]
    assert (model.get_gradient(name) / 1e4 - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        pytest.param("gpt_oss", {"cp": 3}, marks=CI),
        *(run(case, mix, quick=False) for case in KINDS for mix in MIXES),
    ],
    ids=str,
)
def test_exact_bits_are_those_of_one_rank(load, case, layout):
    options = {"exact": True, "dtype": "bfloat16"}
    folder = tiny(case).folder
    assert_same_bits(load(folder, **options), load(folder, trainable=True, **options, **layout), 0)


@pytest.mark.slow
@pytest.mark.ci
def test_exact_bits_hold_in_a_window_of_a_long_sample(load):
    fields = LLAMA | {"max_position_embeddings": 2048, "sliding_window": 300}
    folder = saved(random_model("mistral", **fields)).folder
    alone, shared = (load(folder, cp=cp, exact=True, trainable=cp > 1) for cp in (1, 3))
    assert_same_bits(alone, shared, 0, lengths=(250, 1100))


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class Shifting(Doubling):
    def forward(self, x):
        return x.roll(1, 0)


class Renamed(MLP):
    def __init__(self, at):
        super().__init__(at, 8, 8, "silu", up="up", down="down")


class ShiftedTerm(Renamed):
    def term(self, x, batch=None):
        return super().term(x.roll(1, 0))


@pytest.mark.filterwarnings("ignore:.*random")
def test_a_block_that_zoo_does_not_know_must_say_that_it_suits_a_share(monkeypatch):
    def plan_with(block, **layout):
        monkeypatch.setattr(Llama, "final", lambda self, at: Steps(block(at)))
        return zoo.plan("llama", **layout)

    plan_with(lambda at: Doubling(), dp=2)
    plan_with(Renamed, cp=2)
    with pytest.raises(ValueError, match=r"cp=2 does not cover .* final.0 runs the code of Doubling"):
        plan_with(lambda at: Doubling(), cp=2)
    with pytest.raises(ValueError, match="the code of ShiftedTerm"):
        plan_with(ShiftedTerm, cp=2)
    monkeypatch.setattr(Doubling, "context_parallel", True, raising=False)
    plan_with(lambda at: Doubling(), cp=2)
    with pytest.raises(ValueError, match="the code of Shifting"):  # a subclass must say so again
        plan_with(lambda at: Shifting(), cp=2)


def test_a_hook_that_would_see_only_a_share_is_refused(load):
    model = load(tiny("llama").folder, cp=2, trainable=True)
    model._client.call(hook_the_last_rank)
    for call in partial(model.logits, [[1, 2, 3]]), partial(model.forward_backward, SAMPLES):
        with pytest.raises(
            ValueError, match=r"a hook on module.final .* cp=2 would give it only some tokens"
        ):
            call()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*random")
def test_the_blocks_of_every_family_are_known():
    for family in registry.families():
        if family.__module__.startswith("zoo."):
            assert zoo.plan(family.model_type, cp=2).ranks
