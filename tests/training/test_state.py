"""Master weights, gradients and optimizer state are divided among all ranks that hold a copy."""

import pytest
import torch
from torch import optim

from tests.support.families import tiny, to_stored
from tests.support.tiny import assert_close, random_model, saved
from tests.training import on_ranks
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
    weights,
)

ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
IN_CI = [pytest.mark.slow, pytest.mark.ci]
SLOW = [pytest.mark.slow]


def layout(marks, *values, **options):
    name = "-".join([*map(str, values), *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(*values, options, marks=marks, id=name)


@pytest.mark.parametrize(
    ("case", "checkpointing", "options"),
    [
        layout([], "gpt_oss", False, tp=2, dp=2),
        layout(IN_CI, "mixtral", True, tp=4, expert_parallel=2),
        layout(IN_CI, "gpt_oss", True, dp=4, expert_parallel=2),
        layout(IN_CI, "olmoe/one", False, dp=4, expert_parallel=2),
        layout(IN_CI, "deepseek_v3", False, pp=2, dp=2, pipeline="zero-bubble"),
        layout(IN_CI, "deepseek_v4", False, dp=3),
        layout(SLOW, "olmoe/one", False, dp=3),
        layout(SLOW, "mixtral", True, pp=2, cp=2, pipeline="interleaved"),
        layout(SLOW, "mixtral", False, pp=2, dp=2, expert_parallel=2, pipeline="zero-bubble"),
        layout(SLOW, "olmoe/one", False, pp=2, dp=4, expert_parallel=2, pipeline="zero-bubble"),
        layout(SLOW, "gpt_oss", False, tp=2, dp=3, expert_parallel=3),
    ],
)
def test_gradients_norms_and_adamw_steps_match_transformers(load, case, checkpointing, options):
    expected = reference(case)
    theirs = optim.AdamW(expected.parameters(), **ADAM)
    model = load(tiny(case).folder, trainable=True, **options)
    ours = model.optimizer(optim.AdamW, **ADAM)
    for step in range(2):
        loss = mean_loss(expected, SAMPLES)
        loss.backward()
        found = model.forward_backward(SAMPLES, microbatch_tokens=12, activation_checkpointing=checkpointing)
        assert_close(found, loss.item())
        if step == 0:
            assert_gradients(model, gradients(expected, case))
        norm = torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        assert_close(ours.step(max_grad_norm=0.5), norm.item())
        theirs.step()
        theirs.zero_grad()
    stored = to_stored(case, {name: weight.detach() for name, weight in expected.named_parameters()})
    assert_close(weights(model, stored), stored)


@pytest.mark.parametrize(
    "options",
    [layout([], dp=4), layout(IN_CI, tp=4, expert_parallel=2), layout(IN_CI, dp=4, expert_parallel=2)],
)
def test_each_rank_holds_its_share_of_two_experts(load, options):
    sizes = {
        "num_local_experts": 2,
        "intermediate_size": 1024,
        "num_key_value_heads": 3,
        "num_hidden_layers": 1,
    }
    checkpoint = saved(random_model("mixtral", **sizes))
    model = load(checkpoint.folder, trainable=True, **options)
    optimizer = model.optimizer(optim.AdamW)
    model.forward_backward(labelled(9, 5))
    gradient_bytes = [held["gradients"] for held in model._client.call(on_ranks.held_bytes)]
    optimizer.step()
    share = model.blueprint.weight_count  # four bytes for each weight, over four ranks
    for held, gradients_held in zip(model._client.call(on_ranks.held_bytes), gradient_bytes, strict=True):
        for size in held["weights"], gradients_held, held["state"] / 2:
            assert size == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        layout([], dp=2, pipeline="zero-bubble"),
        layout(IN_CI, dp=2, pipeline="1f1b"),
        layout(IN_CI, cp=2, pipeline="interleaved"),
    ],
)
def test_a_stage_has_whole_weights_and_gradients_of_one_layer_at_a_time(load, options):
    layers = [3, 0] if options["pipeline"] == "1f1b" else [2, 0, 1, 0]
    model = load(tiny("mixtral").folder, 1, 2, trainable=True, layers=layers, **options)
    model._client.call(on_ranks.watch_layers)
    samples = labelled(5, 6, 7)  # at dp=2, one replica gets an empty micro-batch
    model.forward_backward(samples, microbatch_tokens=1)
    watch = model._client.call(on_ranks.stop_watching_layers)
    assert watch["most_gathered"] == watch["most_with_gradients"] == 1
    # Every gradient is summed once for each micro-batch, and zero-bubble keeps back no matrix's.
    microbatch_count = 2 if "dp" in options else 3
    assert watch["summed_values"] == microbatch_count * watch["padded_values"]
    assert watch["held_back_dims"] == ({1} if options["pipeline"] == "zero-bubble" else set())


@pytest.mark.slow
@pytest.mark.ci
def test_experts_that_were_frozen_in_the_first_pass_train_later_in_sixteen_bits(load):
    model = load(tiny("mixtral").folder, dp=2, trainable=True, dtype="bfloat16")
    optimizer = model.optimizer(optim.SGD, lr=0, frozen="experts")
    model.forward_backward(SAMPLES)
    optimizer.step()
    optimizer = model.optimizer(optim.SGD)
    model.forward_backward(SAMPLES)
    assert optimizer.step() == pytest.approx(norm_of(expected_for("mixtral")[1]), rel=0.05)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("options", [layout([], dp=4, expert_parallel=2), layout(SLOW, tp=2, pp=2)])
def test_an_optimizer_of_whole_tensors_gathers_each_expert(load, options):
    model = load(tiny("mixtral").folder, trainable=True, **options)
    optimizer = model.optimizer(optim.Adafactor, lr=0.01)
    expected = {name: torch.nn.Parameter(x) for name, x in weights(model, expected_for("mixtral")[1]).items()}
    model.forward_backward(SAMPLES)
    for name, weight in expected.items():
        weight.grad = model.get_gradient(name)
    optim.Adafactor(expected.values(), lr=0.01).step()
    optimizer.step()
    assert_close(weights(model, expected), {name: weight.detach() for name, weight in expected.items()})


@pytest.mark.slow
@pytest.mark.ci
def test_a_cpu_rank_takes_the_offload_of_its_optimizer(load):
    model = load(tiny("llama").folder, dp=2, trainable=True, offload=["optimizer"])
    check_training(model, "llama")
