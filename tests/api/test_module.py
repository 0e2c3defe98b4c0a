"""`model.module` is whole or refuses, and no edit to it leaves inference stale."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support.families import MAIN_CASES, tiny
from tests.support.networks import network_of
from tests.support.tiny import Tiny, assert_close, random_prompts

(IDS,) = random_prompts(40)  # long enough to leave pages in the prefix cache
LORA = {"r": 2, "target_modules": ["down_proj"], "init_lora_weights": False}
KINDS = {"plain": {}, "trainable": {"trainable": True}, "lora": {"trainable": True, "lora": LORA}}
NORM = "model.layers.0.input_layernorm.weight"


def llama():
    """A reference that the test may change."""
    return Tiny(tiny("llama").folder, copy.deepcopy(tiny("llama").model))


def greedy(model, **options):
    return model.generate([IDS], max_tokens=6, temperature=0, **options)[0]


def assert_generates_as(model, reference):
    output = greedy(model)
    expected = reference.logits(IDS + output.token_ids[:-1])[len(IDS) - 1 :].log_softmax(-1).max(-1)
    assert output.token_ids == expected.indices.tolist()
    assert_close(torch.tensor(output.logprobs), expected.values)


def first_norm(model):
    return model.module.layers[0].attention.before


def reuses_its_prompt(model):
    before = model.stats()["cached_tokens"]
    greedy(model)
    return model.stats()["cached_tokens"] > before


def captured_steps(model):
    return model._client.call(lambda runtime: len(runtime.engine.runner.graphs.steps))


def test_a_trainable_models_parameters_are_whole(load):
    module = load(tiny("llama").folder, trainable=True).module
    count = tiny("llama").model.num_parameters()
    assert sum(weight.numel() for weight in module.parameters()) == count
    assert sum(weight.numel() for weight in module.state_dict().values()) == count


@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_parameters_that_would_lack_a_weight_are_refused(load, kind):
    model = load(tiny("llama").folder, **KINDS[kind])
    before = model.logits([IDS])[0]
    parts = [model.module, model.module.layers[1], model.module.head]
    for part in [*parts, model.module.final] if kind == "lora" else parts:
        for walk in part.state_dict, lambda: list(part.parameters()), lambda: part.load_state_dict({}):  # noqa: B023
            with pytest.raises(ValueError, match=r"would lack it; use get_weight"):
                walk()
    assert "Residual" in repr(model.module) and torch.equal(model.logits([IDS])[0], before)


@pytest.mark.parametrize("kind", ["plain", "trainable"])
def test_edits_in_place_reach_the_prefix_cache_and_captured_steps(load, kind):
    reference = llama()
    model = load(reference.folder, **KINDS[kind])
    assert_generates_as(model, reference)
    edits = [
        lambda weight: weight.detach().mul_(1.5),
        lambda weight: weight.data.neg_(),
        lambda weight: weight.data.copy_(weight.data.flip(0)),
        lambda weight: weight.detach().numpy().fill(0.7),
    ]
    for edit in edits:
        edit(first_norm(model).weight)
        edit(reference.model.get_parameter(NORM))
        assert_generates_as(model, reference)
        assert_close(model.logits([IDS])[0], reference.logits(IDS))
    assert reuses_its_prompt(model) and captured_steps(model)


def test_edits_to_matrices_are_followed_between_steps(load):
    reference = llama()
    model = load(reference.folder, trainable=True)
    original = {name: weight.clone() for name, weight in model.module.state_dict().items()}
    optimizer = model.optimizer(torch.optim.SGD, lr=0.5)
    model.forward_backward([{"input_ids": IDS, "labels": IDS}], activation_checkpointing=True)
    optimizer.step()
    assert [greedy(model).weight_versions[0] for _ in range(2)] == [1, 1]
    model.module.load_state_dict(original)
    assert_generates_as(model, reference)
    for weight in *model.module.parameters(), *reference.model.parameters():
        weight.data.neg_()
    assert_generates_as(model, reference)


def test_edits_to_loras_factors_are_followed_and_those_to_its_base_are_undone(load):
    model = load(tiny("llama").folder, **KINDS["lora"])
    assert greedy(model).logprobs != greedy(model, adapter=False).logprobs
    for layer in model.module.layers:
        layer.mlp.block.down.adapter.up.data.zero_()
    assert_generates_as(model, tiny("llama"))
    first_norm(model).weight.mul_(2)
    with pytest.raises(ValueError, match=r"before.weight is frozen.*update_weights"):
        greedy(model)
    assert_generates_as(model, tiny("llama"))
    reference = llama()
    model.update_weights({NORM: reference.model.get_parameter(NORM).data.mul_(2)})
    assert_generates_as(model, reference)


@pytest.mark.parametrize("kind", ["plain", "trainable"])
def test_a_replaced_tensor_is_put_back_and_refused(load, kind):
    model = load(tiny("llama").folder, **KINDS[kind])
    norm, down = first_norm(model), model.module.layers[0].mlp.block.down
    edits = [
        lambda: setattr(norm.weight, "data", norm.weight.data * 2),
        lambda: setattr(norm, "weight", nn.Parameter(norm.weight * 2)),
        lambda: setattr(down, "weight", nn.Parameter(torch.zeros(48, 51))),
        norm.half,
    ]
    for edit in edits:
        edit()
        with pytest.raises(ValueError, match="was given another tensor"):
            model.get_weight(NORM)
        assert_generates_as(model, tiny("llama"))


def test_hooks_and_settings_run_afresh_until_they_are_undone(load):
    def steer(module, inputs, output):
        return output + strength

    reference = llama()
    model = load(reference.folder)
    assert_generates_as(model, reference)
    hooks = [net.layers[0].register_forward_hook(steer) for net in (model.module, reference.model.model)]
    for strength in 0.5, -1.0:  # noqa: B007
        assert_generates_as(model, reference)
    for hook in hooks:
        hook.remove()
    eps = first_norm(model).eps
    for value in 0.5, 2.0, eps:
        first_norm(model).eps = value
        reference.model.model.layers[0].input_layernorm.variance_epsilon = value
        assert_generates_as(model, reference)
    assert reuses_its_prompt(model)


@pytest.mark.parametrize("kind", ["trainable", "lora"])
def test_a_hook_that_only_training_would_run_stops_inference(load, kind):
    model, calls = load(tiny("llama").folder, **KINDS[kind]), []
    before = greedy(model).token_ids
    with model.module.layers[1].register_forward_hook(lambda *_: calls.append(None)):
        model.forward_backward([{"input_ids": IDS, "labels": IDS}])
        for call in greedy, lambda model: model.logits([IDS]):
            with pytest.raises(ValueError, match=r"a hook on module.layers.1 .* runs on a copy"):
                call(model)
    assert len(calls) == 1 and greedy(model).token_ids == before


def test_a_request_that_joins_a_running_engine_sees_an_edit(load):
    reference = llama()
    model = load(reference.folder)
    norm = first_norm(model)
    greedy(model)
    running = [model.submit(IDS[:3], max_tokens=120, ignore_eos=True) for _ in range(20)]
    model.submit(IDS, max_tokens=1).result()
    for weight in norm.weight, reference.model.get_parameter(NORM):
        weight.data.mul_(2)
    assert_generates_as(model, reference)
    assert all(len(request.result().token_ids) == 120 for request in running)


def test_a_hook_that_a_shared_sum_would_skip_is_refused(load):
    def run_with_hook(runtime):
        mlp = runtime.module.layers[0].mlp.block
        with mlp.down.register_forward_hook(lambda *_: None), pytest.raises(ValueError) as caught:
            mlp.term(torch.ones(1, 48))
        return str(caught.value)

    assert "cannot run at tp=2" in load(tiny("llama").folder, 2)._client.call(run_with_hook)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("case", MAIN_CASES)
def test_zoo_takes_none_of_its_own_work_for_an_edit(load, case, trainable):
    model = load(tiny(case).folder, trainable=trainable)
    assert model.module is network_of(model)
    if trainable:
        model.forward_backward([{"input_ids": IDS, "labels": IDS}], activation_checkpointing=True)
    assert [greedy(model).weight_versions[0] for _ in range(2)] == [0, 0]
    assert not model._client.call(lambda runtime: runtime._is_altered)


RANKS = """
import json, sys, torch.distributed as dist, zoo

folder, out, ids = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
dist.init_process_group("gloo")
found = []
for layout in {"pp": 2}, {"dp": 2}, {"dp": 2, "lora": {"r": 2, "target_modules": ["q_proj"]}}:
    with zoo.load(folder, device="cpu", trainable=True, **layout) as model:
        module = model.module if dist.get_rank() == 0 or "dp" in layout else None
        model.forward_backward([{"input_ids": ids, "labels": ids}] * 2)
        model.evaluate([{"input_ids": ids, "labels": ids}] * 2)
        model.generate([ids] * 2, max_tokens=6, temperature=0)
        if module and "lora" not in layout:
            module.layers[0].attention.before.weight.data.mul_(3)
        found.append(model.generate([ids] * 2, max_tokens=6, temperature=0)[1].token_ids)
open(f"{out}/{dist.get_rank()}.json", "w").write(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.ci
def test_every_launched_rank_follows_an_edit_on_one(tmp_path):
    reference = llama()
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    program = [tmp_path / "ranks.py", reference.folder, tmp_path, json.dumps(IDS)]
    subprocess.run([*torchrun, *rendezvous, *program], check=True)
    before = reference.greedy(IDS, 6)
    reference.model.get_parameter(NORM).data.mul_(3)
    after = reference.greedy(IDS, 6)
    assert after != before
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [after, after, before]
