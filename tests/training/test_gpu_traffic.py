"""What training and updates move and launch on GPUs, counted on the stand-in."""

from collections import Counter

import pytest
import torch

from parallel.transport import wire
from tests.support import on_gpus
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.tiny import assert_close
from tests.training.support import SAMPLES, expected_for

pytestmark = pytest.mark.filterwarnings("ignore:.*random")


def counts(model, work):
    """Each rank's events during `work`, by kind."""
    model._client.call(on_gpus.start_log)
    work()
    return [Counter(kind for kind, _ in events) for events in model._client.call(on_gpus.end_log)]


@pytest.mark.parametrize("tp", [1, run(2, quick=False)])
def test_an_optimizers_launches_do_not_grow_with_the_tensors(stand_in, tp):
    counts_by_depth = []
    for layers in 1, 3:
        model = stand_in.load("llama", tp, config={"num_hidden_layers": layers}, trainable=True)
        optimizer = model.optimizer()
        for _ in range(2):  # the first step makes the state
            model.forward_backward(SAMPLES[:1])
            events = counts(model, lambda: optimizer.step(max_grad_norm=1e-3))  # noqa: B023
        counts_by_depth.append(events)
    assert counts_by_depth[0] == counts_by_depth[1]
    assert all(events["launch"] < 16 and events["wait"] == 1 for events in counts_by_depth[0])


@pytest.mark.parametrize("layout", [(2, 1), run((4, 1), quick=False), run((2, 2), quick=False)])
def test_an_optimizer_makes_no_communicator(stand_in, layout):
    model = stand_in.load(tiny("llama/tied-biased").folder, *layout, trainable=True)
    model.forward_backward(SAMPLES[:2])
    before = model._client.call(on_gpus.communicators)
    model.optimizer(groups={"down_proj.weight": {"optimizer": torch.optim.Adafactor}}).step()
    assert model._client.call(on_gpus.communicators) == before


@pytest.mark.slow
def test_replicas_gather_16_bits_and_sum_float32_gradients(stand_in):
    models = [stand_in.load(tiny("llama").folder, dp=dp, dtype="bfloat16", trainable=True) for dp in (1, 2)]
    models[1]._client.call(on_gpus.watch_weight_types)
    for model in models:
        model.forward_backward(SAMPLES, microbatch_tokens=24)
    assert models[1]._client.call(on_gpus.weight_types) == {torch.bfloat16}
    for name, exact in expected_for("llama")[1].items():
        alone, replicated = (model.get_gradient(name) for model in models)
        assert replicated.dtype == torch.float32
        assert (replicated - exact).norm() < 2 * (alone - exact).norm()


@pytest.mark.parametrize(("tp", "dp"), [run(1, 1, quick=False), (2, 1), run(1, 2, quick=False)])
def test_an_update_from_a_gpu_never_touches_the_host(stand_in, tp, dp):
    model = stand_in.load(tiny("llama").folder, tp, dp=dp, trainable=dp > 1)
    weights = {name: -weight.cuda() for name, weight in tiny("llama").model.state_dict().items()}
    with stand_in.machine.log() as callers:
        ranks = counts(model, lambda: model.update_weights(weights))
    for events in Counter(kind for kind, _ in callers), *ranks:
        assert not events["download"] and not events["upload"]
    assert_close(model.get_weight("lm_head.weight"), weights["lm_head.weight"].cpu())


def test_a_worker_is_sent_only_its_slices(load, monkeypatch):
    model = load(tiny("llama").folder, 2, 2)
    weights = tiny("llama").model.state_dict()
    sizes = []
    dumps = wire.dumps

    def measured_dumps(value):
        data = dumps(value)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(wire, "dumps", measured_dumps)
    model.update_weights(weights)
    assert max(sizes) < sum(weight.nbytes for weight in weights.values()) / 2
