"""Each vision-language family against transformers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import zoo
from tests.models.vision.support import (
    CONFIGS,
    FAMILIES,
    check,
    each,
    logits_of,
    mixed,
    random_model,
    sample,
    tiny,
    with_tensors,
)
from tests.support.matrix import run
from tests.support.tiny import assert_close
from zoo.core.config import Config
from zoo.models import registry

# One case for each tower. The quick tests run the others at (2, 2) alone.
TOWERS = ["llava", "gemma3", "qwen2_5_vl", "mllama"]
SLOW = ["qwen3_5_moe", "qwen3_vl_moe", "gemma4/experts", "mistral3/ministral3"]
RUNS = [
    run(case, *layout, quick=(layout == (2, 2) and case not in SLOW) or case in TOWERS)
    for case in CONFIGS
    for layout in [(1, 1), (2, 2), (4, 1)]
]


def reopened(folder):
    auto = transformers.AutoModelForImageTextToText
    model, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    # Weights mapped from a file are aligned otherwise, which changes the last bits of torch's products.
    return copy.deepcopy(model)


def released_name(case, name):
    """What a tensor of a `state_dict()` is called in the checkpoints of transformers 4."""
    if case.startswith(("qwen3", "gemma4")):  # these came later
        return name
    if case == "mistral3":
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        return name.replace("lm_head", "language_model.lm_head")
    if case.startswith("qwen"):
        return name.replace("model.visual", "visual").replace("model.language_model", "model")
    name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    return name.replace("vision_tower.", "vision_tower.vision_model.").replace(
        "lm_head", "language_model.lm_head"
    )


def test_every_family_that_sees_images_has_a_case():
    assert {family.model_type for family in registry.families() if family.sees_images} == set(FAMILIES)


@pytest.mark.parametrize(("case", "tp", "pp"), RUNS)
def test_logits_and_greedy_tokens_match_transformers(load, case, tp, pp):
    check(load(tiny(case).folder, tp, pp, chunk_tokens=16), tiny(case).model, mixed(case))


@pytest.mark.parametrize("case", each())
def test_the_plain_kernels_match_transformers(load, case):
    check(load(tiny(case).folder, kernels="torch"), tiny(case).model, mixed(case))


@pytest.mark.parametrize("case", each(["qwen2_5_vl", "mllama", "qwen3_vl", "gemma4"]))
def test_later_stages_get_positions_and_image_states(load, case):
    check(load(tiny(case).folder, 1, 4, chunk_tokens=5), tiny(case).model, mixed(case))


@pytest.mark.parametrize("seconds", [0.7, 3.4])
def test_video_time_is_not_rounded_and_text_follows_the_last_frame(load, seconds):
    pytest.importorskip("transformers", "5.27", reason="5.17 places videos otherwise")
    inputs = sample("qwen2_5_vl", 2, "video", 3) | {"second_per_grid_ts": torch.tensor([seconds])}
    check(load(tiny("qwen2_5_vl").folder), tiny("qwen2_5_vl").model, [inputs])


def test_paligemma_2_caps_its_logits(load):
    case, inputs = "paligemma/2", mixed("paligemma/2")[1]
    text = CONFIGS[case]["text_config"] | {"final_logit_softcapping": 2.0}
    (logits,) = load(tiny(case).folder, config={"text_config": text}).logits([inputs])
    assert_close(logits, 2 * (logits_of(tiny(case).model, inputs).detach() / 2).tanh())


@pytest.mark.parametrize("case", each())
@torch.no_grad()
def test_bfloat16_is_as_close_as_in_transformers(load, case):
    inputs, reference = mixed(case)[2], tiny(case).model
    exact = logits_of(reference, inputs)
    theirs = logits_of(copy.deepcopy(reference).bfloat16(), inputs)
    (ours,) = load(tiny(case).folder, dtype="bfloat16").logits([inputs])
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize("case", each())
@torch.no_grad()
def test_logprobs_and_embeddings_match_transformers(load, case):
    inputs, reference = mixed(case)[2], tiny(case).model
    # A placeholder that the head has no row for counts as certain.
    expected = F.pad(logits_of(reference, inputs).log_softmax(-1), (0, 1)).gather(
        1, inputs["input_ids"][0, 1:, None]
    )
    assert_close(load(tiny(case).folder).logprobs([inputs])[0], expected[:, 0])
    last = reference.model(**inputs, use_cache=False).last_hidden_state[:, -1]
    assert_close(load(tiny(case).folder, 1, 2, task="embed").embed([inputs]), F.normalize(last))


@pytest.mark.parametrize("case", each())
def test_both_generations_of_names_load(load, case):
    reference, inputs = tiny(case).model, mixed(case)[1]
    current = reference.state_dict()
    released = {released_name(case, name): value for name, value in current.items()}
    expected = logits_of(reference, inputs).detach()
    for tensors in (current, released, {f"module.{name}": value for name, value in current.items()}):
        assert_close(load(with_tensors(case, tensors)).logits([inputs])[0], expected)
    backbone = load(with_tensors(case, reference.model.state_dict()), task="embed")
    assert_close(backbone.embed([inputs]), load(tiny(case).folder, task="embed").embed([inputs]))


def test_qwen_configs_of_transformers_4_are_read(load):
    case, config = "qwen2_5_vl", copy.deepcopy(CONFIGS["qwen2_5_vl"])
    config |= config.pop("text_config") | {"model_type": case}
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    folder = with_tensors(case, load_file(tiny(case).folder / "model.safetensors"), config)
    check(load(folder), tiny(case).model, mixed(case))


def test_a_flat_qwen_config_ties_the_head():
    flat = {
        "hidden_size": 128,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    }
    kind = registry.find("qwen2_vl")
    assert kind(Config(kind.complete(flat))).tied


def test_a_missing_tensor_of_the_tower_is_named(load):
    tensors = tiny("llava").model.state_dict()
    name = next(
        name for name in tensors if "vision_tower" in name and name.endswith("layers.1.self_attn.v_proj.bias")
    )
    with pytest.raises(OSError, match=r"vision_tower.*layers\.1\.self_attn\.v_proj\.bias"):
        load(with_tensors("llava", {key: value for key, value in tensors.items() if key != name}))


@pytest.mark.parametrize("case", each(CONFIGS))
def test_updated_weights_are_saved_for_transformers(load, case, tmp_path):
    model, other, inputs = load(tiny(case).folder, 2, 2), random_model(case, seed=1), mixed(case)[2]
    model.update_weights(other.state_dict())
    model.save(tmp_path)
    assert (
        load_file(tmp_path / "model.safetensors").keys()
        == load_file(tiny(case).folder / "model.safetensors").keys()
    )
    assert torch.equal(logits_of(reopened(tmp_path), inputs), logits_of(other, inputs))


@pytest.mark.parametrize("case", each())
def test_text_only_use_skips_the_tower_and_still_saves_it(load, case, tmp_path):
    model = load(tiny(case).folder, 1, 2, vision=False)
    keys = model.blueprint.inventory.shapes
    assert not [key for key in keys if "vis" in key or "modal" in key or "cross" in key]
    with pytest.raises(ValueError, match="vision=False"):
        model.logits([sample(case, 1, "image", 2)])
    check(model, tiny(case).model, [sample(case, 9)])
    model.save(tmp_path)
    stored, saved = (load_file(folder / "model.safetensors") for folder in (tiny(case).folder, tmp_path))
    torch.testing.assert_close(saved, stored, atol=0, rtol=0)


@pytest.mark.parametrize("case", each())
def test_a_name_alone_gives_a_small_model_that_transformers_opens(load, case, tmp_path):
    with pytest.warns(UserWarning, match="random"):
        model = load(case)
    assert model.blueprint.weight_count < 5e6
    model.save(tmp_path)
    inputs = sample(case, 9)
    assert_close(model.logits([inputs])[0], logits_of(reopened(tmp_path), inputs).detach())


def test_the_tower_counts_in_the_balance_of_stages():
    config = copy.deepcopy(CONFIGS["llava"])
    config["text_config"]["num_hidden_layers"] = 8

    def first_stage(tower_layers):
        config["vision_config"]["num_hidden_layers"] = tower_layers
        return zoo.plan("llava", 1, 2, config=config).ranks[0].layers

    assert (first_stage(2), first_stage(16)) == (range(4), range(2))
