"""The forms in which makers publish these families, and their real sizes."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.models.vision.support import AUDIO, CONFIGS, check, logits_of, mixed, sample, tiny, with_tensors
from tests.support.matrix import run
from tests.support.on_ranks import always_draft
from tests.support.quantized import RECIPES, fp8, in_block, quantized
from tests.support.tiny import assert_close, randomize, saved
from zoo.verification.comparison import compare

LATER = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma4", "mistral3"]


def stored(case):
    return load_file(tiny(case).folder / "model.safetensors")


def stored_config(case):
    return json.loads((tiny(case).folder / "config.json").read_text())


def assert_saved_whole(model, tensors, folder):
    model.save(folder)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), tensors, atol=0, rtol=0)


def test_experts_stacked_as_inputs_by_outputs_are_read_and_saved_so(load, tmp_path):
    case, inputs = "qwen3_vl_moe", mixed("qwen3_vl_moe")[2]
    tensors = {
        name: value.mT.contiguous() if ".experts." in name else value
        for name, value in tiny(case).model.state_dict().items()
    }
    model = load(with_tensors(case, tensors), 2)
    assert_close(model.logits([inputs])[0], logits_of(tiny(case).model, inputs).detach())
    assert_saved_whole(model, tensors, tmp_path)


@pytest.mark.parametrize("case", ["qwen3_5", run("qwen3_5_moe", quick=False)])
def test_draft_layers_are_saved_and_a_stray_tensor_of_the_tower_is_refused(load, tmp_path, case):
    # The experts are stacked here, as the makers publish them.
    tensors = dict(tiny(case).model.state_dict())
    if CONFIGS[case].get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    draft = {
        "mtp.fc.weight": torch.ones(48, 96),
        "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(4, 48),
    }
    assert_saved_whole(load(with_tensors(case, tensors | draft)), tensors | draft, tmp_path)
    with pytest.raises(OSError, match=r"blocks\.3\.norm1.*no place"):
        load(with_tensors(case, tensors | {"model.visual.blocks.3.norm1.bias": torch.ones(24)}))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "tp", "pp"), [("qwen3_5", 1, 1), ("qwen3_5_moe", 2, 1)])
def test_draft_layers_change_no_token_after_an_image(load, case, tp, pp):
    tensors, layer = stored(case), "model.language_model.layers.1."
    draft = {name.replace(layer, "mtp.layers.0."): x for name, x in tensors.items() if name.startswith(layer)}
    draft |= {
        f"mtp.{name}.weight": torch.zeros(48)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    draft["mtp.fc.weight"] = torch.eye(48).repeat(1, 2)
    model = load(with_tensors(case, tensors | draft), tp, pp, draft="mtp")
    model._client.call(always_draft)
    check(model, tiny(case).model, mixed(case))
    assert model.stats()["drafted_tokens"]


@pytest.mark.parametrize("tower", [True, run(False, quick=False)])
def test_gemmas_audio_is_refused_and_its_weights_are_saved(load, tmp_path, tower):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
    fields = (
        copy.deepcopy(CONFIGS["gemma4"])
        | {"audio_config": sizes}
        | ({} if tower else {"vision_config": None})
    )
    config = transformers.AutoConfig.for_model("gemma4", **fields)
    made = saved(randomize(transformers.AutoModelForImageTextToText.from_config(config)))
    tensors, model = load_file(made.folder / "model.safetensors"), load(made.folder)
    assert any("audio_tower" in name for name in tensors) and any("embed_audio" in name for name in tensors)
    assert_saved_whole(model, tensors, tmp_path)
    for inputs in ({"input_ids": [3, 4], "input_features": torch.ones(1, 9, 128)}, [3, AUDIO, 4]):
        with pytest.raises(ValueError, match="takes no audio.*(input_features|token 98)"):
            model.logits([inputs])
    if not tower:
        with pytest.raises(ValueError, match="has no vision_config"):
            model.logits([sample("gemma4", 1, "image")])


def test_a_mistral_config_that_leaves_tying_to_its_language_model_is_followed(load):
    config = stored_config("mistral3")
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    check(
        load(with_tensors("mistral3", stored("mistral3"), config)),
        tiny("mistral3").model,
        [sample("mistral3", 9)],
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CONFIGS if case.partition("/")[0] in LATER])
def test_verify_finds_no_difference(case):
    report = compare(str(tiny(case).folder), 1, 1, device="cpu")
    assert [found for found in report.differences if not found.matches] == []


@pytest.mark.slow
@pytest.mark.parametrize("case", LATER)
def test_a_language_model_in_block_fp8_runs_beside_a_plain_tower(load, case):
    def chosen(layer):
        return "language_model" in layer and in_block(layer) and not layer.endswith("expert_gate")

    made = quantized(tiny(case), RECIPES["fp8/block"], chosen=chosen)
    check(load(made.folder, 2, 2), made.model, mixed(case)[1:])


@pytest.mark.slow
def test_experts_in_block_fp8_may_be_stacked_as_inputs_by_outputs(load):
    case, inputs = "qwen3_vl_moe", mixed("qwen3_vl_moe")[2]
    reference, tensors = copy.deepcopy(tiny(case).model), {}
    for name, value in reference.state_dict().items():
        tensors[name] = value
        if ".experts." in name:
            parts, values = zip(*(fp8(own.T, name, rows=16, columns=16) for own in value), strict=True)
            tensors[name] = torch.stack([own["weight"] for own in parts]).contiguous()
            tensors[f"{name}_scale_inv"] = torch.stack([own["weight_scale"] for own in parts])
            value.copy_(torch.stack(values).mT)
    config = stored_config(case) | {
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}
    }
    assert_close(
        load(with_tensors(case, tensors, config), 2).logits([inputs])[0],
        logits_of(reference, inputs).detach(),
    )
