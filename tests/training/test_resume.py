"""Optimizer state on disk."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loaders.saving.export import optimizer_folder
from tests.models.vision import support as vision
from tests.support.families import MAIN_CASES, tiny
from tests.support.tiny import assert_close
from tests.training.support import SAMPLES, labelled

ADAM = {"lr": 1e-2, "eps": 1e-3, "schedule": lambda step: 0.8**step}
NORM = "model.norm.weight"
LORA = {"r": 2, "target_modules": "all-linear"}


def run(model, optimizer, steps, **options):
    losses = []
    for step in steps:
        losses.append(model.forward_backward(labelled(9, 17, 4, seed=step), **options))
        optimizer.step(max_grad_norm=1.0)
    return losses


def contents(folder):
    state = optimizer_folder(folder)
    return load_file(folder / "model.safetensors") | load_file(state / "model.safetensors")


@pytest.mark.parametrize(
    ("before", "after"), [((2, 1, 1), (1, 2, 1)), ((1, 2, 2), (4, 1, 1)), ((1, 1, 1), (2, 1, 2))]
)
@pytest.mark.parametrize("case", ["gpt2", "qwen3", "mixtral"])
@pytest.mark.after_quick
def test_a_run_resumed_at_another_layout_is_the_unbroken_one(load, tmp_path, case, before, after):
    unbroken = load(tiny(case).folder, trainable=True)
    optimizer = unbroken.optimizer(**ADAM)
    expected = run(unbroken, optimizer, range(4))
    unbroken.save(tmp_path / "unbroken", optimizer=optimizer)

    folder = tmp_path / "resumed"
    losses = []
    for source, (tp, pp, dp), steps in [(tiny(case).folder, before, (0, 1)), (folder, after, (2, 3))]:
        model = load(source, tp, pp, dp=dp, trainable=True)
        optimizer = model.optimizer(**ADAM, resume=folder if losses else None)
        losses += run(model, optimizer, steps)
        model.save(folder, optimizer=optimizer)
    assert optimizer.steps == 4
    assert_close(losses, expected)
    assert_close(contents(folder), contents(tmp_path / "unbroken"))


def test_dropout_goes_on_where_it_was(load, tmp_path):
    model = load(tiny("llama").folder, trainable=True)
    optimizer = model.optimizer(**ADAM)
    run(model, optimizer, [0], dropout=0.2)
    model.save(tmp_path, optimizer=optimizer)
    resumed = load(tmp_path, trainable=True)
    resumed_results = run(resumed, resumed.optimizer(**ADAM, resume=tmp_path), [1, 2], dropout=0.2)
    assert_close(resumed_results, run(model, optimizer, [1, 2], dropout=0.2))


@pytest.fixture
def version_one(tmp_path):
    """A checkpoint with momentum for one weight, written out as the docs describe it."""
    shutil.copytree(tiny("llama").folder, tmp_path, dirs_exist_ok=True)
    state = tmp_path / "optimizer-0123abcd"
    state.mkdir()
    weights = load_file(tiny("llama").folder / "model.safetensors")
    save_file(
        weights, tmp_path / "model.safetensors", {"format": "pt", "zoo_optimizer": "optimizer-0123abcd"}
    )
    save_file({"model.norm.weight/momentum_buffer": torch.arange(48.0)}, state / "model.safetensors")
    (state / "optimizer.json").write_text(
        """{"version": 1, "steps": 7, "skipped": 2, "passes": 9, "weights":
        {"model.norm.weight": {"optimizer": "SGD", "tensors": ["momentum_buffer"], "values": {}}}}"""
    )
    return tmp_path


def test_version_one_opens(load, version_one):
    model = load(version_one, 2, dp=2, trainable=True)
    optimizer = model.optimizer(torch.optim.SGD, lr=0.1, momentum=0.5, resume=version_one)
    assert (optimizer.steps, optimizer.skipped) == (7, 2)
    model.forward_backward(SAMPLES)
    expected = model.get_weight(NORM) - 0.1 * (model.get_gradient(NORM) + 0.5 * torch.arange(48.0))
    optimizer.step()
    assert_close(model.get_weight(NORM), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"steps": 10**18}, "steps=1000000000000000000"),
        ({"loss_scale": 0}, "loss_scale=0"),
        ({"weights": None}, "lists no weights"),
        ({"weights": {NORM: 3}}, "damaged entry"),
        (
            {"weights": {"other": {"optimizer": "SGD", "tensors": [], "values": {}}}},
            "other, which this model lacks",
        ),
        ({"weights": {NORM: {"optimizer": "SGD", "tensors": ["sum"], "values": {}}}}, f"lacks {NORM}/sum"),
        ({"weights": {NORM: {"optimizer": "Adam", "tensors": [], "values": {}}}}, "Adam's, not SGD's"),
    ],
)
def test_state_that_does_not_fit_is_refused(load, version_one, changes, message):
    path = optimizer_folder(version_one) / "optimizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    model = load(version_one, pp=2, trainable=True)
    with pytest.raises(ValueError, match=message):
        model.optimizer(torch.optim.SGD, resume=version_one)
    assert model.evaluate(SAMPLES) > 0


def test_state_of_another_shape_is_refused(load, version_one):
    save_file(
        {f"{NORM}/momentum_buffer": torch.ones(64)}, optimizer_folder(version_one) / "model.safetensors"
    )
    with pytest.raises(OSError, match=r"shape \[64\], not \[48\]"):
        load(version_one, trainable=True).optimizer(torch.optim.SGD, resume=version_one)


def test_weights_saved_alone_have_no_state_to_resume(load, tmp_path):
    model = load(tiny("llama").folder, trainable=True)
    model.save(tmp_path, optimizer=model.optimizer())
    assert model.optimizer(resume=tmp_path).steps == 0
    model.save(tmp_path, overwrite=True)
    with pytest.raises(OSError, match="no optimizer state"):
        model.optimizer(resume=tmp_path)


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 1, 2)])
def test_version_one_is_refused_for_weights_that_differ_in_one_entry(load, version_one, tp, pp, dp):
    model = load(version_one, tp, pp, dp=dp, trainable=True)
    kept = model.optimizer(torch.optim.SGD, resume=version_one)
    name = "model.layers.2.mlp.up_proj.weight"
    changed = model.get_weight(name)
    changed[-1, -1] += 1e-6
    model.update_weights({name: changed})
    with pytest.raises(ValueError, match=f"belongs to other weights.*{name} differs"):
        model.optimizer(torch.optim.SGD, resume=version_one)
    assert kept.step() == 0 and kept.steps == 7


@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.after_quick
def test_a_state_goes_with_its_own_weights_in_any_dtype_and_with_no_others(load, tmp_path, lora, dtype):
    base = tiny("mixtral").folder
    model = load(base, trainable=True, lora=lora)
    optimizer = model.optimizer(**ADAM)
    run(model, optimizer, [0])
    model.save(tmp_path / "run", optimizer=optimizer, dtype=dtype)
    model.save(tmp_path / "rounded", dtype="bfloat16")
    for folder in tmp_path / "run", tmp_path / "rounded":
        reloaded = load(folder, trainable=True, lora=lora and folder)
        assert reloaded.optimizer(resume=tmp_path / "run").steps == 1
    optimizer = model.optimizer(**ADAM, resume=tmp_path / "run")

    run(model, optimizer, [1])
    untrained = load(base, trainable=True, lora=lora)
    other_kind = load(base, trainable=True, lora=None if lora else LORA)
    for other in model, untrained, other_kind:
        with pytest.raises(ValueError, match="belongs to other weights"):
            other.optimizer(resume=tmp_path / "run")


def test_a_float16_run_goes_on_to_the_bit(load, tmp_path):
    model = load(tiny("llama").folder, trainable=True, dtype="float16")
    optimizer = model.optimizer(**ADAM)
    model.forward_backward(SAMPLES, loss=lambda out, _: 1e3 * out.logprobs.sum())  # which lowers the scale
    optimizer.step(max_grad_norm=1.0)
    model.save(tmp_path, optimizer=optimizer)
    resumed = load(tmp_path, trainable=True, dtype="float16")
    run(resumed, resumed.optimizer(**ADAM, resume=tmp_path), [1])
    run(model, optimizer, [1])
    name = "model.layers.0.self_attn.q_proj.weight"
    assert torch.equal(resumed.get_weight(name), model.get_weight(name))


KINDS_OF_RUN = [
    *((tiny, case, {}) for case in MAIN_CASES),
    *((vision.tiny, case, {}) for case in vision.FAMILIES),
    (vision.tiny, "llava", {"vision": False}),
    (vision.tiny, "qwen2_vl", {"lora": LORA}),
    (tiny, "llama", {"task": "value", "new_head": 2}),
    (tiny, "llama", {"task": "value", "new_head": 2, "lora": LORA}),
    (tiny, "gpt2", {"lora": LORA}),
    (tiny, "gpt_oss", {"lora": LORA | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}}),
    (tiny, "llama", {"lora": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("make", "case", "options"), KINDS_OF_RUN)
def test_every_kind_of_model_knows_its_saved_weights(load, tmp_path, make, case, options):
    model = load(make(case).folder, trainable=True, **options)
    model.save(tmp_path, optimizer=model.optimizer())
    again = {"lora": tmp_path} if "lora" in options else {}
    resumed = load(tmp_path, 2, trainable=True, vision=options.get("vision", True), **again)
    assert model.optimizer(resume=tmp_path).steps == resumed.optimizer(resume=tmp_path).steps == 0
