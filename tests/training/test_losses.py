"""The caller's loss functions, value heads and rollouts."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

import zoo
from tests.support.encoders import encoder
from tests.support.families import MAIN_CASES, sampled, tiny
from tests.support.on_ranks import fails_backward, pairwise, weighted
from tests.support.tiny import assert_close, random_model, random_prompts, saved
from tests.training.support import (
    SAMPLES,
    assert_gradients,
    gradients,
    labelled,
    logits_of,
    mean_loss,
    reference,
)

LAYOUTS = [(1, 1, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2)]


@pytest.mark.parametrize(("tp", "pp", "dp"), LAYOUTS)
@pytest.mark.parametrize("case", ["gemma2", "granite"])
def test_logprobs_and_entropy_at_a_temperature_have_the_plain_gradients(load, case, tp, pp, dp):
    samples = [
        {"input_ids": ids, "weights": torch.linspace(-1, 2, len(ids) - 1)} for ids in random_prompts(2, 9, 20)
    ]
    expected = reference(case)
    total = 0
    entropies = 0
    for sample in samples:
        tokens = torch.distributions.Categorical(logits=logits_of(expected, sample)[:-1] / 0.6)
        logprobs = tokens.log_prob(torch.tensor(sample["input_ids"][1:]))
        entropy = tokens.entropy()
        total += (logprobs * sample["weights"]).mean() - 0.1 * entropy.square().mean()
        entropies += entropy.sum().item()
    (total / 2).backward()
    model = load(tiny(case).folder, tp, pp, dp=dp, trainable=True)
    assert_close(model.evaluate(samples, loss=weighted, temperature=0.6), total.item())
    assert model.get_gradient("model.norm.weight") is None
    assert_close(model.forward_backward(samples, loss=weighted, temperature=0.6, scale=0.5), total.item())
    assert_close(model.metrics, {"samples": 3.0, "entropy": entropies})
    assert_gradients(model, gradients(expected))


def test_nothing_crosses_between_packed_samples(load):
    model = load(tiny("llama").folder, trainable=True)
    seen = []
    a, other, b = ({"input_ids": ids} for ids in random_prompts(9, 9, 6))
    for first in (a, other):
        model.evaluate([first, b], loss=lambda out, _: seen.append(out.logprobs) or 0)
    assert [len(logprobs) for logprobs in seen] == [8, 5, 8, 5]
    assert torch.equal(seen[1], seen[3])


@pytest.mark.parametrize(("tp", "pp", "dp"), LAYOUTS)
def test_a_reward_model_learns_from_groups_and_is_saved_for_transformers(load, tmp_path, tp, pp, dp):
    auto = transformers.AutoModelForSequenceClassification
    checkpoint = saved(random_model("llama", auto, num_labels=2, intermediate_size=51))
    expected = checkpoint.model
    prompts = random_prompts(3, 11, 7, 5, 1, 8)
    scores = torch.cat([expected(torch.tensor([ids])).logits for ids in prompts])
    loss = -F.logsigmoid(scores[::2] - scores[1::2] - 0.5).sum()
    loss.backward()
    model = load(checkpoint.folder, tp, pp, dp=dp, trainable=True)
    groups = [[{"input_ids": ids, "margin": 0.5} for ids in prompts[i : i + 2]] for i in (0, 2, 4)]
    assert_close(model.forward_backward(groups, loss=pairwise, microbatch_tokens=4), loss.item())
    assert_gradients(model, gradients(expected))

    model.optimizer(torch.optim.SGD, lr=0.01).step()
    model.save(tmp_path)
    assert (model.score(prompts) - scores).abs().max() > 0.01
    assert_close(load(tmp_path, 3).values(prompts), model.values(prompts))
    reopened = auto.from_pretrained(tmp_path)
    assert_close(reopened(torch.tensor(prompts[1:2])).logits, model.score(prompts[1:2]))


@pytest.mark.parametrize(("tp", "pp", "dp"), [(2, 2, 1), (1, 2, 2)])
def test_an_encoder_learns_from_its_pooled_token_and_token_types(load, tp, pp, dp):
    checkpoint = saved(encoder("bert", transformers.AutoModelForSequenceClassification))
    samples = [
        {"input_ids": ids, "token_type_ids": [0, 0, 1, 1, 1]} for ids in ([2, 9, 3, 40, 3], [2, 7, 3, 8, 3])
    ]
    batch = {key: torch.tensor([sample[key] for sample in samples]) for key in samples[0]}
    loss = checkpoint.model(**batch).logits.square().sum()
    loss.backward()
    model = load(checkpoint.folder, tp, pp, dp=dp, trainable=True)
    assert_close(
        model.forward_backward(samples, loss=lambda out, _: out.values[0].square().sum()), loss.item()
    )
    assert_gradients(model, gradients(checkpoint.model))


@pytest.mark.parametrize("case", sampled(MAIN_CASES))
def test_every_family_trains_a_fresh_head_on_the_values_that_it_serves(load, case):
    model = load(tiny(case).folder, task="value", new_head=3, trainable=True)
    prompts = [sample["input_ids"] for sample in SAMPLES]

    def served():
        return sum((values - 1).square().mean().item() for values in model.values(prompts))

    before = served()
    assert_close(
        model.forward_backward(SAMPLES, loss=lambda out, _: (out.values - 1).square().mean()), before
    )
    model.optimizer(torch.optim.SGD, lr=0.02).step(max_grad_norm=1.0)
    assert served() < before


@pytest.mark.parametrize(("tp", "pp", "dp"), LAYOUTS)
def test_rollouts_use_the_new_weights_and_training_reproduces_their_logprobs(load, tp, pp, dp):
    model = load(tiny("qwen3").folder, tp, pp, dp=dp, trainable=True)
    optimizer = model.optimizer(torch.optim.SGD, lr=0.5)
    prompts = random_prompts(40, 5)

    def gap(out, sample):
        return (out.logprobs[-8:] - torch.tensor(sample["rollout"])).abs().max()

    earlier = None
    for _ in range(3):  # the long prompt's pages would be reused, had the cache kept them
        outputs = model.generate(prompts, max_tokens=8, temperature=0.6, seed=0, ignore_eos=True)
        samples = [
            {"input_ids": ids + o.token_ids, "rollout": o.logprobs}
            for ids, o in zip(prompts, outputs, strict=True)
        ]
        assert model.evaluate(samples, loss=gap, temperature=0.6) < 1e-4
        assert earlier is None or model.evaluate(earlier, loss=gap, temperature=0.6) > 0.1
        earlier = samples
        model.forward_backward(SAMPLES)
        optimizer.step()


@pytest.mark.parametrize(("tp", "pp", "dp"), [*LAYOUTS[:3], pytest.param(2, 1, 2, marks=pytest.mark.slow)])
@pytest.mark.after_quick
def test_a_failing_loss_function_leaves_the_gradients_as_they_were(load, tp, pp, dp):
    model = load(tiny("qwen3").folder, tp, pp, dp=dp, trainable=True)
    expected = reference("qwen3")
    mean_loss(expected, SAMPLES).backward()
    model.forward_backward(SAMPLES, scale=0.5)
    samples = [sample | {"weight": 1.0} for sample in labelled(9, 8, 7, 6)] + labelled(5)
    for function, message in [
        (lambda out, sample: out.logprobs.sum() * sample["weight"], "on sample 4: KeyError: 'weight'"),
        (lambda out, _: out.logprobs, r"must be one number, not a tensor of shape \[\d\]"),
        (lambda out, _: None, "must be one number, not None"),
        (lambda out, _: (out.logprobs.sum(), {"name": "text"}), "name must be one number"),
        (lambda out, _: out.values.sum(), "values"),
        (fails_backward, "in its backward pass"),
        (lambda out, _: 2, "is 2, but has no gradient"),
        (lambda out, _: out.logprobs.sum().item(), "has no gradient"),
        (lambda out, _: out.logprobs.detach().requires_grad_().sum(), "has no gradient"),
        (lambda out, s: out.logprobs.sum() if "weight" in s else out.logprobs.sum().detach(), "of sample 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.forward_backward(samples, loss=function, microbatch_tokens=9)
    assert model.evaluate(samples, loss=lambda out, _: 2) == 10
    assert model.forward_backward(samples, loss=lambda out, s: 0 if "weight" in s else torch.zeros(())) == 0
    model.forward_backward(SAMPLES, scale=0.5)
    assert_gradients(model, gradients(expected))


@pytest.fixture(scope="module")
def untouched():
    with zoo.load(tiny("llama").folder, device="cpu", trainable=True) as model:
        yield model


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "samples is empty"),
        (SAMPLES[0], {}, "must be a list"),
        (["text"], {}, "sample 0 must be a dict with input_ids"),
        ([SAMPLES[0], []], {}, "sample 1 is an empty group"),
        ([[SAMPLES[0], {"input_ids": [1]}]], {}, r"sample 0\[1\] has no labels"),
        ([{"input_ids": [], "labels": []}], {}, "sample 0 is empty"),
        ([{"input_ids": [1, 101], "labels": [1, 1]}], {}, "token id 101"),
        ([{"input_ids": [1, 2], "labels": [1, 101]}], {}, "label 101"),
        ([{"input_ids": [1, 2], "labels": [1, -1]}], {}, "label -1"),
        ([{"input_ids": [1, 2], "labels": [1, 2.5]}], {}, "must be token ids"),
        ([{"input_ids": [1, 2], "labels": [1, None]}], {}, "must be token ids"),
        ([{"input_ids": [1, 2], "labels": [2]}], {}, r"2 tokens, but labels of shape \[1\]"),
        (labelled(129), {}, "129 tokens, past the limit of 128"),
        (SAMPLES, {"microbatch_tokens": 0}, "microbatch_tokens"),
        (SAMPLES, {"temperature": -1}, "temperature"),
        (SAMPLES, {"dropout": 2}, "dropout"),
        (SAMPLES, {"loss": "mean"}, "loss must be a function"),
        (SAMPLES, {"router_loss": 0.1}, "needs a model with experts"),
    ],
)
def test_bad_samples_and_options_are_named(untouched, samples, options, message):
    with pytest.raises(ValueError, match=message):
        untouched.forward_backward(samples, **options)
    assert untouched.get_gradient("model.norm.weight") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "trainable=True"),
        ({"trainable": True, "task": "embed"}, "task='embed'"),
        ({"trainable": True, "task": "value", "new_head": 1}, "default loss.*task='value'"),
    ],
)
def test_a_model_that_cannot_take_the_call_says_why(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny("llama").folder, **options).forward_backward(SAMPLES)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), pytest.param(2, 2, 2, marks=pytest.mark.slow)])
def test_float16_loses_neither_small_gradients_nor_large_ones(load, tp, pp, dp):
    expected = reference("llama")
    for sample in SAMPLES:
        logprobs = logits_of(expected, sample)[:-1].log_softmax(-1)
        logprobs.gather(1, torch.tensor(sample["input_ids"])[1:, None]).sum().backward()
    plain = gradients(expected)
    model = load(tiny("llama").folder, tp, pp, dp=dp, trainable=True, dtype="float16")
    optimizer = model.optimizer()
    for size, scale in (1e-8, 1), (1, 1e-9), (1e5, 1):
        for _ in range(2):
            loss = partial(lambda size, out, _: size * out.logprobs.sum(), size)
            model.forward_backward(SAMPLES, loss=loss, scale=scale / 2)
        for name, gradient in plain.items():
            error = model.get_gradient(name) / (size * scale) - gradient
            assert error.norm() < 0.01 * gradient.norm(), (size, name)
        optimizer.zero_grad()
    assert model.forward_backward(SAMPLES, loss=lambda out, _: out.logprobs.sum() * torch.inf) != 0
    assert not model.get_gradient("model.norm.weight").isfinite().any()


def test_each_thread_sees_what_its_own_call_measured(load):
    model = load(tiny("mixtral").folder, trainable=True)

    def measure(length):
        model.evaluate(labelled(length), loss=lambda out, _: (0, {"all": out.logprobs, "n": length}))

    def seen():
        routed = [int(load.sum()) for load in model.expert_load.values()]
        return model.metrics, [len(output["all"]) for output in model.outputs], routed

    with ThreadPoolExecutor(1) as other:
        measure(5)
        assert other.submit(seen).result() == ({}, [], [])
        other.submit(measure, 9).result()
        assert seen() == ({"n": 5}, [4], [10] * 3)
        assert other.submit(seen).result() == ({"n": 9}, [8], [18] * 3)


def test_dropout_does_not_share_torchs_generator_with_the_program(load):
    quiet, drawing = (load(tiny("llama").folder, trainable=True) for _ in range(2))
    drawn = []
    drawing.module.embedding.register_forward_hook(lambda *_: drawn.append(torch.rand(())))
    for model in quiet, drawing:
        model.forward_backward(SAMPLES, dropout=0.3, activation_checkpointing=model is drawing)
    assert_close(*(model.get_gradient("model.embed_tokens.weight") for model in (quiet, drawing)))
    drawing.evaluate(SAMPLES, dropout=0.3)
    drawing.evaluate(SAMPLES, dropout=0.3)
    assert len(set(map(float, drawn))) == 3
