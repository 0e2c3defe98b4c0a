"""What the common tests of the plain decoders leave out: older spellings, and a user's own definitions."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import zoo
from tests.support.checks import PROMPTS
from tests.support.families import tiny
from tests.support.rewritten import respelt
from tests.support.tiny import Tiny, assert_close, new_folder, random_model, saved
from zoo.models import registry
from zoo.models.phi import Phi

IDS = PROMPTS[-1]


def assert_computes(model, reference):
    assert_close(model.logits([IDS])[0], reference.logits(IDS))


@pytest.mark.filterwarnings("error::UserWarning")
def test_falcons_first_spelling_loads(load):
    folder = respelt(
        tiny("falcon/40b"),
        drop=["num_hidden_layers", "num_attention_heads", "num_kv_heads", "new_decoder_architecture"],
        architectures=["RWForCausalLM"],
        model_type="RefinedWeb",
        apply_residual_connection_post_layernorm=False,
        n_layer=3,
        n_head=6,
        n_head_kv=3,
    )
    assert_computes(load(folder), tiny("falcon/40b"))


@pytest.mark.parametrize("config", [{"parallel_attn": False}, {"new_decoder_architecture": False}])
def test_a_falcon_that_transformers_cannot_run_is_refused(load, config):
    with pytest.raises(ValueError, match="no Falcon has"):
        load(tiny("falcon/40b").folder, config=config)


def test_falcons_rounded_alibi_is_the_only_difference_and_is_warned_of(load, monkeypatch):
    pytest.importorskip("transformers", "5.27", reason="5.17 adds the bias twice in eager attention")
    from transformers.models.falcon import modeling_falcon

    def unrounded(mask, heads, dtype):
        slopes = rounded(mask.new_ones(1, 2), heads, dtype)[:, :, 1:]
        return slopes * torch.arange(mask.shape[1])

    rounded = modeling_falcon.build_alibi_tensor
    monkeypatch.setattr(modeling_falcon, "build_alibi_tensor", unrounded)
    reference = saved(random_model("falcon", alibi=True, num_attention_heads=12))
    with pytest.warns(UserWarning, match="rounds Falcon's ALiBi"):
        assert_computes(load(reference.folder), reference)


@pytest.mark.filterwarnings("error::UserWarning")
def test_pythias_spelling_and_buffers_load(load):
    reference = tiny("gpt_neox")
    folder = respelt(reference, drop=["rope_parameters"], rotary_pct=0.5, rotary_emb_base=500)
    tensors = load_file(file := folder / "model.safetensors")
    file.unlink()
    for name in ("bias", "masked_bias", "rotary_emb.inv_freq"):
        tensors[f"gpt_neox.layers.0.attention.{name}"] = torch.ones(2)
    save_file(tensors, file)
    assert_computes(load(folder), reference)


@pytest.mark.filterwarnings("error::UserWarning")
def test_minimax_turns_only_the_columns_that_its_published_config_counts(load):
    reference = tiny("minimax_m2")
    theta = reference.model.config.rope_parameters["rope_theta"]
    drop = ["rope_parameters", "partial_rotary_factor"]
    model = load(respelt(reference, drop=drop, rope_theta=theta, rotary_dim=6))
    assert_computes(model, reference)
    model.save(folder := new_folder())
    assert_computes(load(folder), reference)


def test_a_save_adds_no_older_spelling_that_would_change_rotary(load):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    reference = saved(random_model("gpt_neox", intermediate_size=51, rope_parameters=rope))
    load(reference.folder).save(folder := new_folder())
    reopened = Tiny(folder, transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert_close(reopened.logits(IDS), reference.logits(IDS))
    assert_computes(load(folder), reference)


@pytest.mark.parametrize("architecture", ["FalconForCausalLM", "RWForCausalLM"])
def test_a_users_definition_wins_under_all_the_names_of_ours(load, monkeypatch, architecture):
    registry.families()
    monkeypatch.setattr(registry, "_families", dict(registry._families))

    @zoo.register("FalconForCausalLM", model_type="falcon")
    class Own(Phi):
        @classmethod
        def complete(cls, fields):
            return Phi.complete(fields)

    folder = respelt(tiny("phi"), architectures=[architecture], model_type="falcon")
    assert_computes(load(folder), tiny("phi"))
    assert [each for each in registry.families() if each.model_type == "falcon"] == [Own]
