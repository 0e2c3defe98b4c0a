"""The one routine that every text family goes through."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checks import PROMPTS, check, final_states
from tests.support.families import CASES, MAIN_CASES, at_layouts, sampled, tiny, to_stored
from tests.support.tiny import Tiny, assert_close, new_folder, randomize, saved
from zoo.models import registry

# 6 heads in 3 KV groups, over 3 layers: (3, 1) divides, (2, 2) does not, and (4, 1) copies a KV head.
RUNS = at_layouts(CASES, (2, 2)) + at_layouts(MAIN_CASES, (1, 1), (3, 1), (4, 1))


@pytest.mark.parametrize(("case", "tp", "pp"), RUNS)
def test_logits_and_cached_decoding_match_transformers(load, case, tp, pp):
    check(load(tiny(case).folder, tp, pp, chunk_tokens=16), tiny(case))


@pytest.mark.parametrize("case", sampled(CASES))
def test_the_plain_kernels_match_transformers(load, case):
    check(load(tiny(case).folder, kernels="torch"), tiny(case))


@pytest.mark.parametrize("case", sampled(MAIN_CASES))
def test_embeddings_are_the_last_tokens_states(load, case):
    expected = torch.stack([final_states(tiny(case).model, ids)[-1] for ids in PROMPTS])
    embeddings = load(tiny(case).folder, 2, 2, task="embed").embed(PROMPTS)
    assert_close(embeddings, torch.nn.functional.normalize(expected))


def classifier(case):
    """A checkpoint with a value head, and that head's values for some ids."""
    reference = tiny(case)
    config, auto = copy.deepcopy(reference.model.config), transformers.AutoModelForSequenceClassification
    if config.model_type == case and type(config) in auto._model_mapping:
        config.num_labels = 2
        made = saved(randomize(auto.from_config(config, attn_implementation="eager")))
        return made.folder, lambda ids: made.model.score(final_states(made.model, ids)).detach()
    folder, score = new_folder(), torch.linspace(-1, 1, 2 * config.hidden_size).view(2, -1)
    (folder / "config.json").write_bytes((reference.folder / "config.json").read_bytes())
    tensors = load_file(reference.folder / "model.safetensors")
    backbone = {name: value for name, value in tensors.items() if not name.startswith("lm_head.")}
    save_file(backbone | {"score.weight": score}, folder / "model.safetensors")
    return folder, lambda ids: final_states(reference.model, ids) @ score.T


@pytest.mark.parametrize("case", sampled(MAIN_CASES))
def test_values_come_from_a_classification_checkpoint(load, case):
    folder, expected = classifier(case)
    for values, ids in zip(load(folder, 2, 2, task="value").values(PROMPTS), PROMPTS, strict=True):
        assert_close(values, expected(ids))


@pytest.mark.parametrize("case", sampled(MAIN_CASES))
def test_a_name_alone_gives_a_small_model_that_is_the_same_at_any_layout(load, case):
    with pytest.warns(UserWarning, match="random"):
        whole, split = load(case, config={}), load(case, 3, config={})
    assert sum(weight.numel() for weight in whole.blueprint.whole.parameters()) < 5e6
    assert_close(split.logits(PROMPTS[1:2])[0], whole.logits(PROMPTS[1:2])[0])


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "internlm2", "baichuan"])
def test_weights_are_read_and_replaced_in_their_stored_form(load, case):
    model = load(tiny(case).folder, 4)
    model.generate(PROMPTS, max_tokens=8, ignore_eos=True)  # so that captured steps must see the update
    other = Tiny(None, randomize(copy.deepcopy(tiny(case).model), seed=1))
    stored = to_stored(case, other.model.state_dict())
    assert stored.keys() == load_file(tiny(case).folder / "model.safetensors").keys()
    # Experts also go in stacked, as transformers holds them.
    model.update_weights(other.model.state_dict() if case in ("mixtral", "qwen3_moe") else stored)
    check(model, other)
    for name, value in stored.items():
        if ".layers." not in name or ".layers.0." in name:
            assert torch.equal(model.get_weight(name), value), name


@pytest.mark.parametrize("case", ["gemma", "granite"])
def test_given_embeddings_are_scaled_as_in_transformers(load, case):
    embeds = torch.linspace(-1, 1, 5 * 48).view(5, 48).sin()
    expected = tiny(case).model(inputs_embeds=embeds[None]).logits[0].detach()
    assert_close(load(tiny(case).folder).logits([{"inputs_embeds": embeds}])[0], expected)


def test_every_text_family_has_a_case():
    built_in = [family for family in registry.families() if family.__module__.startswith("zoo.models.")]
    text = [family for family in built_in if "generate" in family.tasks and not family.sees_images]
    assert {family.model_type for family in text} == set(MAIN_CASES)
