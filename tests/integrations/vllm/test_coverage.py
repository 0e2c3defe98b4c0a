"""Which models the plugin runs, and which it leaves to vLLM's own definitions."""

import pytest

import zoo
from parallel.mesh import Layout
from tests.integrations.vllm.support import lacking_in, serving_classes
from tests.support.encoders import encoder
from tests.support.families import tiny
from tests.support.tiny import random_model, saved
from zoo import blocks
from zoo.integrations.vllm.checkpoint import check_layout, open_checkpoint
from zoo.integrations.vllm.coverage import LeftToVllm, lacking
from zoo.models import registry
from zoo.models.llama import Llama


def small(kind):
    return kind(zoo.Config(kind.complete(kind.small({}))))


class WithSinks(Llama):
    def attention(self, at, index):
        attention = super().attention(at, index)
        attention.attend = blocks.Sinks(at, self.heads, attention.attend)
        return attention


@pytest.mark.parametrize(
    ("name", "need"),
    [
        ("falcon", None),
        ("modernbert", None),
        ("lfm2", "a state for each sequence"),
        ("deepseek_v3", "a cache of its own kind"),
        ("mpnet", "a bias on attention's scores"),
        ("llava", "images"),
    ],
)
def test_what_a_family_needs_comes_from_its_blocks(name, need):
    assert lacking(small(registry.find(name))) == need


def test_only_a_built_in_family_is_left_to_vllm(monkeypatch):
    with pytest.raises(LeftToVllm, match="Lfm2ForCausalLM needs a state for each sequence"):
        open_checkpoint(tiny("lfm2").folder, None)
    monkeypatch.setitem(registry._families, "LlamaForCausalLM", WithSinks)
    with pytest.raises(ValueError, match="needs attention's log-sum-exp") as refusal:
        open_checkpoint(tiny("llama").folder, None)
    assert not isinstance(refusal.value, LeftToVllm)


def test_a_bundle_cannot_cross_vllms_stages():
    class Passing(Llama):
        def layer(self, at, index):
            layer = super().layer(at, index)
            layer.extra = (
                blocks.BundleReader("first") if index else blocks.BundleWriter(at, "first", self.width)
            )
            return layer

    check_layout(small(Passing), Layout(2))
    with pytest.raises(ValueError, match="takes only pp=1"):
        check_layout(small(Passing), Layout(1, 2))


@pytest.mark.vllm
def test_vllm_runs_its_own_definition_with_a_line_that_says_so(engine, vllm, capfd):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "block_ff_dim": 96}
    folder = saved(random_model("lfm2", full_attn_idxs=[1], conv_dim=128, block_dim=128, **sizes)).folder
    assert lacking_in(folder)
    llm = engine(folder, enforce_eager=True, dtype="bfloat16")
    assert serving_classes(llm) == ["Lfm2ForCausalLM"]
    assert "so it is left to vLLM's own definition" in "".join(capfd.readouterr())


@pytest.mark.vllm
def test_a_model_that_neither_can_run_is_sent_to_zoos_engine(engine):
    with pytest.raises(ValueError, match="vLLM has no definition of its own.*--engine zoo"):
        engine(saved(encoder("mpnet")).folder)
