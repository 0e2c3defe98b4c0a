"""A model that is saved and loaded again computes as it did."""

import json

import pytest
import torch
from safetensors.torch import load_file

import zoo
from tests.support.families import tiny
from tests.support.tiny import new_folder, random_model, random_prompts, saved

IDS = random_prompts(19)[0]


def written(model, **options):
    model.save(folder := new_folder(), **options)
    return folder


def test_master_weights_stay_float32_and_are_computed_with_as_in_training(load):
    model = load(tiny("llama").folder, trainable=True, dtype="bfloat16")
    folder = written(model)
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.float32}
    for again in (load(folder), load(written(load(folder, trainable=True)))):
        assert again.dtype == torch.bfloat16
        assert torch.equal(again.logits([IDS])[0], model.logits([IDS])[0])


def test_a_dtype_that_the_caller_names_wins(load):
    model = load(tiny("llama").folder, trainable=True, dtype="bfloat16")
    folder = written(model)
    assert load(folder, dtype="float32").dtype == torch.float32
    assert load(folder, config={"dtype": "float32"}).dtype == torch.float32
    assert load(written(load(folder, dtype="float32"))).dtype == torch.float32
    assert load(written(model, dtype="float32")).dtype == torch.float32


@pytest.mark.parametrize("activations", [None, "float"])
def test_a_quantised_save_keeps_its_activations(load, activations):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    source = saved(random_model("llama", **sizes)).folder
    model = load(source, quantize="int4", activations=activations)
    folder = written(model)
    for again in (load(folder), load(written(load(folder)))):
        torch.testing.assert_close(again.logits([IDS]), model.logits([IDS]), atol=1e-5, rtol=0)
    assert "zoo_compute" not in (written(model, dtype="float32") / "config.json").read_text()


def test_a_float16_checkpoint_trains_in_bfloat16(load):
    folder = written(load(tiny("llama").folder), dtype="float16")
    assert load(folder).dtype == torch.float16
    assert load(folder, trainable=True).dtype == torch.bfloat16
    assert load(folder, trainable=True, lora={"r": 2}).dtype == torch.bfloat16


def test_a_save_from_a_later_release_is_refused(load):
    file = written(load(tiny("llama").folder)) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"zoo_save_version": 99}))
    for call in (load, zoo.plan):
        with pytest.raises(OSError, match="zoo_save_version 99"):
            call(file.parent)
