"""What lies around a load: torch's defaults, leftover files, and mistakes in a config or a family."""

import json
import shutil
from contextlib import contextmanager

import pytest
import torch

import zoo
from tests.support.adapters import adapted
from tests.support.families import MAIN_CASES, tiny
from tests.support.matrix import run
from tests.support.tiny import assert_close, new_folder, random_prompts
from zoo.blocks import Steps
from zoo.models import registry
from zoo.models.llama import Llama

PROMPTS = random_prompts(3, 19)
SETTINGS = {"dtype": (torch.bfloat16, torch.float32), "device": ("meta", None)}


@contextmanager
def unusual(setting):
    change, (other, usual) = getattr(torch, f"set_default_{setting}"), SETTINGS[setting]
    change(other)
    try:
        yield
        assert str(getattr(torch, f"get_default_{setting}")()) == str(other)
    finally:
        change(usual)


def results(load, folder, tp=1):
    model, sampling = load(folder, tp), {"max_tokens": 6, "ignore_eos": True, "temperature": 0.9, "seed": 1}
    outputs = model.generate(PROMPTS, top_p=0.9, repetition_penalty=1.2, **sampling)
    outputs.append(model.submit(PROMPTS[1][::-1], **sampling).result())
    model.save(saved := new_folder())
    tensors = [*model.logits(PROMPTS), *model.logprobs(PROMPTS), load(saved, task="embed").embed(PROMPTS)]
    return outputs, [(tensor.dtype, tensor.tolist()) for tensor in tensors], str(zoo.plan(folder, tp))


@pytest.mark.parametrize("case", [run(case, quick=case == "llama") for case in MAIN_CASES])
def test_torchs_defaults_change_nothing_and_are_left_as_they_were(load, case):
    expected = results(load, folder := tiny(case).folder)
    for setting in SETTINGS:
        with unusual(setting):
            assert results(load, folder) == expected


def test_torchs_defaults_change_neither_random_weights_nor_a_split_model(load):
    def both():
        with pytest.warns(UserWarning, match="random") as caught:
            logits = load("llama").logits(PROMPTS)[1].tolist()
        assert caught[0].filename.endswith("conftest.py")  # the caller of zoo.load
        return logits, results(load, folder, 2)

    folder = tiny("llama").folder
    expected = both()
    for setting in SETTINGS:
        with unusual(setting):
            assert both() == expected


def test_an_update_that_overflows_float16_changes_no_weight(load):
    model = load(tiny("llama").folder, dtype="float16")
    before = model.get_weight("lm_head.weight")
    large = torch.ones(48, dtype=torch.bfloat16).index_fill(0, torch.tensor(47), -1e5)
    with pytest.raises(ValueError, match=r"model\.norm\.weight has values too large"):
        model.update_weights({"lm_head.weight": before + 1, "model.norm.weight": large})
    assert torch.equal(model.get_weight("lm_head.weight"), before)


@pytest.mark.parametrize("name", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("value", [[], 3, "nn", "float7", {"": []}])
def test_a_configs_dtype_that_is_none_is_named(load, name, value):
    with pytest.raises(ValueError, match=f"the config's {name} is"):
        load(tiny("llama").folder, config={name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("id2label", []), ("num_labels", "a"), ("quantization_config", 3)]
)
def test_a_field_that_transformers_trips_over_is_named(load, name, value):
    with pytest.raises(ValueError, match=f"not valid: ({name}=|Validation error for field '{name}')"):
        load(tiny("llama").folder, config={name: value})


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_an_unversioned_save_left_behind_is_not_applied_twice(load):
    reference, ids = adapted(tiny("llama"), target_modules=["q_proj"]), PROMPTS[1]

    def beside_the_adapter(model, versioned):
        model.save(folder := new_folder())
        shutil.copytree(reference.folder, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        if not versioned:
            del config["zoo_save_version"]
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    merged = beside_the_adapter(load(reference.folder), versioned=False)
    with pytest.raises(OSError, match="may or may not have it merged in.*adapter=False"):
        load(merged)
    models = [load(merged, adapter=False)]
    base = load(tiny("llama").folder)
    models.append(load(beside_the_adapter(base, versioned=True)))
    unmerged = beside_the_adapter(base, versioned=False)
    models.append(load(unmerged, adapter=unmerged))
    for model in models:
        assert_close(model.logits([ids])[0], reference.logits(ids))


def test_a_plain_parameter_in_a_family_is_refused_by_name(load, monkeypatch):
    class Gained(Llama):
        def final(self, at):
            steps = Steps(super().final(at))
            steps.gain = torch.nn.Parameter(torch.ones(self.width))
            return steps

    registry.families()
    monkeypatch.setitem(registry._families, "gained", Gained)
    with pytest.raises(ValueError, match=r"final\.gain is a plain nn\.Parameter"):
        load("gained", weights=tiny("llama").folder)
