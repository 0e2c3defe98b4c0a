"""Steps give the weights of the same torch optimizer on the transformers model."""

import math
from functools import partial

import pytest
import torch
from torch import optim

from tests.support.families import tiny
from tests.support.on_ranks import Normalised, own_regions
from tests.support.tiny import assert_close
from tests.training.support import SAMPLES, assert_weights, labelled, mean_loss, reference, train, weights

TIED = "llama/tied-biased"
# Adam divides by the gradient's size, which for a key's bias is rounding error alone.
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}


def follow(model, optimizer, expected, expected_optimizer, steps=3, max_norm=0.5):
    for step in range(steps):
        samples = labelled(9, 17, 4, seed=step)
        loss_and_norm = model.forward_backward(samples), optimizer.step(max_grad_norm=max_norm)
        assert_close(loss_and_norm, train(expected, expected_optimizer, samples, max_norm))
    assert_weights(model, expected)


@pytest.mark.parametrize(
    ("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), (4, 1, 1), (1, 2, 2), (2, 1, 2), (1, 1, 3)]
)
def test_clipped_steps_of_a_tied_qwen3_match_and_leave_all_copies_identical(load, tp, pp, dp):
    model = load(tiny("qwen3").folder, tp, pp, dp=dp, trainable=True)
    expected = reference("qwen3")
    follow(model, model.optimizer(optim.AdamW, **ADAM), expected, optim.AdamW(expected.parameters(), **ADAM))
    first = {}
    assert all(torch.equal(first.setdefault(region, x), x) for region, x in model._client.call(own_regions))


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), (2, 1, 2)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        (optim.Adagrad, {"lr": 0.01, "eps": 1e-3}),
        (optim.Adafactor, {"lr": 0.01}),
        (Normalised, {"lr": 0.01}),
    ],
)
def test_any_class_is_right_and_resumes_at_another_layout(load, tmp_path, kind, options, tp, pp, dp):
    model = load(tiny("qwen3").folder, tp, pp, dp=dp, trainable=True)
    expected = reference("qwen3")
    optimizer = model.optimizer(kind, **options)
    theirs = kind(expected.parameters(), **options)
    follow(model, optimizer, expected, theirs, steps=2)
    model.save(tmp_path, optimizer=optimizer)
    model = load(tmp_path, 3, trainable=True)
    follow(model, model.optimizer(kind, resume=tmp_path, **options), expected, theirs, steps=1)


def test_muon_takes_the_matrices_while_adamw_takes_the_rest(load):
    model = load(tiny("llama").folder, 2, 2, trainable=True)
    expected = reference("llama")
    with pytest.raises(ValueError, match="Muon refused.*2D"):
        model.optimizer(optim.Muon)
    optimizer = model.optimizer(**ADAM, groups={r"_proj\.weight": {"optimizer": optim.Muon, "lr": 0.02}})
    before = {name: weight.detach().clone() for name, weight in expected.named_parameters()}
    model.forward_backward(SAMPLES)
    for name, weight in expected.named_parameters():
        weight.grad = model.get_gradient(name)  # to the bit, since Muon rounds them to bfloat16
        (optim.Muon([weight], lr=0.02) if "_proj" in name else optim.AdamW([weight], **ADAM)).step()
        assert not torch.equal(weight, before[name])
    optimizer.step()
    assert_weights(model, expected)


@pytest.mark.parametrize(
    ("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), pytest.param(1, 2, 2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("frozen", [["k_proj", "lm_head"], [r"embed_tokens|layers\.[01]\."]])
def test_groups_and_frozen_weights(load, frozen, tp, pp, dp):
    model = load(tiny(TIED).folder, tp, pp, dp=dp, trainable=True)
    expected = reference(TIED)
    named = dict(expected.named_parameters())
    fixed = ("k_proj", "embed_tokens") if "k_proj" in frozen else ("embed_tokens", "layers.0", "layers.1")
    before = weights(model, [name for name in named if any(part in name for part in fixed)])
    for name in before:
        named.pop(name).requires_grad_(False)
    groups = [
        {"params": [weight for weight in named.values() if weight.dim() > 1]},
        {"params": [weight for weight in named.values() if weight.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = model.optimizer(**ADAM, frozen=frozen, groups={"norm|bias": {"weight_decay": 0.0}})
    follow(model, optimizer, expected, optim.AdamW(groups, **ADAM))
    assert all(torch.equal(model.get_weight(name), weight) for name, weight in before.items())
    model.forward_backward(SAMPLES)
    assert all(model.get_gradient(name) is None for name in before)

    optimizer.zero_grad()
    thawed = model.optimizer(optim.SGD, lr=0.1)
    follow(model, thawed, expected.requires_grad_(), optim.SGD(expected.parameters(), lr=0.1), steps=1)
    with pytest.raises(ValueError, match="replaced"):
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"schedule": lambda step: 1 / (1 + step)}, [0.6, 0.3, 0.2]),
        ({"scheduler": partial(optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)}, [0.6, 0.6, 0.3]),
    ],
)
@pytest.mark.after_quick
def test_schedules_set_the_rate_and_resume(load, tmp_path, options, rates):
    model = load(tiny("gpt2").folder, pp=2, trainable=True)
    expected = reference("gpt2")
    optimizer = model.optimizer(optim.SGD, lr=0.6, **options)
    for rate in rates:
        assert optimizer.lr == pytest.approx(rate)
        follow(model, optimizer, expected, optim.SGD(expected.parameters(), lr=rate), steps=1)
        model.save(tmp_path, optimizer=optimizer)
        optimizer = model.optimizer(optim.SGD, lr=0.6, resume=tmp_path, **options)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), (1, 1, 2)])
def test_a_step_with_gradients_that_are_not_finite_changes_nothing(load, tp, pp, dp):
    model = load(tiny(TIED).folder, tp, pp, dp=dp, trainable=True)
    expected = reference(TIED)
    optimizer = model.optimizer(**ADAM, schedule=lambda step: 1 if step < 2 else 0)
    for skipped, poison in enumerate([math.nan, math.inf], 1):
        samples = [sample | {"poison": poison} for sample in SAMPLES]
        model.forward_backward(samples, loss=lambda out, sample: out.logprobs.sum() * sample["poison"])
        with pytest.warns(RuntimeWarning, match="not finite"):
            assert not math.isfinite(optimizer.step(max_grad_norm=1.0))
        assert (optimizer.steps, optimizer.skipped) == (0, skipped)
    follow(model, optimizer, expected, optim.AdamW(expected.parameters(), **ADAM), steps=2)


def test_the_third_skipped_step_in_a_row_is_an_error_even_across_a_save(load, tmp_path):
    model = load(tiny("llama").folder, trainable=True)
    optimizer = model.optimizer(**ADAM)

    def step(factor):
        model.forward_backward(SAMPLES[:1], loss=lambda out, _: out.logprobs.sum() * factor)
        return optimizer.step()

    with pytest.warns(RuntimeWarning, match="not finite"):
        for factor in math.nan, math.nan, 1, math.nan, math.nan:
            step(factor)
    model.save(tmp_path, optimizer=optimizer)
    optimizer = model.optimizer(**ADAM, resume=tmp_path)
    for count in 3, 4:
        with pytest.raises(RuntimeError, match=f"not finite {count} times in a row"):
            step(math.nan)
    assert math.isfinite(step(1)) and (optimizer.steps, optimizer.skipped) == (2, 6)


def test_a_call_without_targets_is_refused_and_its_step_changes_nothing(load):
    model = load(tiny(TIED).folder, pp=2, trainable=True)
    optimizer = model.optimizer(**ADAM)
    for call in model.forward_backward, model.evaluate:
        with pytest.raises(ValueError, match="no targets"):
            call([{"input_ids": [1, 2, 3], "labels": [5, -100, -100]}])
    assert optimizer.step() == 0 and optimizer.steps == 0
    assert_weights(model, tiny(TIED).model)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 2, 1), (2, 1, 2)])
def test_updated_weights_are_the_ones_trained(load, tp, pp, dp):
    model = load(tiny(TIED).folder, tp, pp, dp=dp, trainable=True)
    expected = reference(TIED)
    optimizer = model.optimizer(optim.SGD, lr=0.1)
    model.logits([[1, 2]])
    with torch.no_grad():
        for weight in expected.parameters():
            weight.mul_(0.9)
        model.update_weights(expected.state_dict())
        assert_close(model.logits([[1, 2]])[0], expected(torch.tensor([[1, 2]])).logits[0])
        assert_close(model.evaluate(SAMPLES), mean_loss(expected, SAMPLES).item())
    follow(model, optimizer, expected, optim.SGD(expected.parameters(), lr=0.1), steps=1)


def test_a_bad_optimizer_is_refused_and_the_earlier_one_stays(load):
    model = load(tiny("llama").folder, 2, trainable=True)
    optimizer = model.optimizer()
    for options, message in [
        ({"kind": optim.LBFGS}, "LBFGS is not supported"),
        ({"kind": optim.SparseAdam}, "SparseAdam is not supported"),
        ({"kind": "adam"}, "must be a class.*'adam'"),
        ({"learning_rate": 1}, "AdamW refused.*learning_rate"),
        ({"lr": -1}, "AdamW refused.*-1"),
        ({"frozen": "q_prj"}, "'q_prj' matches no weight"),
        ({"frozen": "*.bias"}, "not a regular expression"),
        ({"frozen": "."}, "no weight to train"),
        ({"groups": [{"lr": 1}]}, "groups must map"),
        ({"schedule": lambda: 1}, "schedule failed"),
        ({"scheduler": optim.lr_scheduler.ReduceLROnPlateau}, "ReduceLROnPlateau"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.optimizer(**options)
        model.forward_backward(SAMPLES[:1])
        assert optimizer.step() > 0
