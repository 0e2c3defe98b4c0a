"""Divided and offloaded training state on GPUs."""

import pytest
import torch
from torch import optim

from tests.support import on_gpus
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.on_ranks import Normalised
from tests.training import on_ranks
from tests.training.support import SAMPLES, check_training, expected_for, labelled, weights

ADAM = {"lr": 1e-2, "eps": 1e-3}
BUCKET_VALUES = 2000
IN_CI = [pytest.mark.slow, pytest.mark.ci]
OFFLOAD = {"trainable": True, "dtype": "float32", "offload": ["optimizer"]}


@pytest.fixture
def with_small_buckets(gpus):
    """Loads a model whose buckets cut its larger weights. It comes after `gpus`, and so ends before it."""
    changed = []

    def load(*arguments, **options):
        model = gpus.load(*arguments, **options)
        changed.append((model, model._client.call(on_ranks.set_bucket_values, BUCKET_VALUES)))
        return model

    yield load
    for model, earlier in reversed(changed):
        model._client.call(on_ranks.set_bucket_values, earlier)


def steps(model, optimizer, seeds):
    for seed in seeds:
        model.forward_backward(labelled(9, 4, seed=seed))
        optimizer.step(max_grad_norm=0.5)


@pytest.mark.parametrize(
    "options",
    [
        run({"pp": 2, "dp": 2, "pipeline": "zero-bubble"}, quick=False),
        run({"dp": 4, "expert_parallel": 2}, quick=False),
        run({"dp": 2, "shared": True}, quick=False),
    ],
)
def test_stacks_of_experts_are_divided_among_their_copies(gpus, options):
    model = gpus.load(tiny("gpt_oss").folder, trainable=True, dtype="float32", **options)
    check_training(model, "gpt_oss", microbatch_tokens=24)


@pytest.mark.parametrize(
    ("kind", "settings", "layout"),
    [
        pytest.param(optim.AdamW, ADAM | {"schedule": lambda step: 0.5**step}, {}, marks=IN_CI),
        run(optim.AdamW, ADAM, {"tp": 2, "dp": 2}, quick=False),
        run(optim.SGD, {"lr": 0.1, "momentum": 0.9}, {"pp": 2}, quick=False),
        run(optim.Adagrad, ADAM, {}, quick=False),
        run(optim.NAdam, ADAM, {}, quick=False),
        run(optim.Adafactor, {"lr": 0.01}, {"dp": 2}, quick=False),
    ],
)
def test_an_offloaded_optimizer_gives_the_same_weights_and_resumes(
    gpus, with_small_buckets, tmp_path, kind, settings, layout
):
    case = "llama/tied-biased"
    plain = gpus.load(tiny(case).folder, trainable=True, dtype="float32", **layout)
    steps(plain, plain.optimizer(kind, **settings), [0, 1, 2])

    model = with_small_buckets(tiny(case).folder, **OFFLOAD, **layout)
    optimizer = model.optimizer(kind, **settings)
    steps(model, optimizer, [0, 1])
    model.save(tmp_path, optimizer=optimizer)
    resumed = with_small_buckets(tmp_path, **OFFLOAD, **layout)
    steps(resumed, resumed.optimizer(kind, resume=tmp_path, **settings), [2])

    names = expected_for(case)[1]
    torch.testing.assert_close(weights(resumed, names), weights(plain, names))
    for held in resumed._client.call(on_ranks.held_bytes):
        assert held["state"] and not held["state_on_gpu"]


def test_a_gpu_holds_one_bucket_of_an_offloaded_optimizer(with_small_buckets):
    model = with_small_buckets(tiny("llama").folder, **OFFLOAD)
    optimizer = model.optimizer(optim.AdamW)
    for _ in range(2):
        model.forward_backward(SAMPLES[:2])
        model._client.call(on_gpus.start_peak)
        [(before, _)] = model._client.call(on_gpus.gpu_bytes)
        optimizer.step()
        [(_, peak)] = model._client.call(on_gpus.gpu_bytes)
        [held] = model._client.call(on_ranks.held_bytes)
        assert 0 < peak - before < held["state"] / 8


def test_a_class_that_may_need_all_weights_at_once_is_not_offloaded(gpus):
    model = gpus.load(tiny("llama").folder, **OFFLOAD)
    with pytest.raises(ValueError, match="Normalised may need all at once"):
        model.optimizer(Normalised, lr=0.1)


@pytest.mark.slow
def test_a_rank_never_holds_its_whole_stage_while_it_loads(gpus):
    pool = gpus.workers(4)
    if torch.cuda.device_count() < 4:
        pytest.skip("needs 4 GPUs")
    before = pool.call(on_ranks.start_gpu_peak)
    with pytest.warns(match="random"):
        model = gpus.load("llama", dp=4, trainable=True, config={"num_hidden_layers": 16})
    assert pool.call(on_ranks.gpu_peak) - before < 0.5 * 4 * model.blueprint.weight_count
