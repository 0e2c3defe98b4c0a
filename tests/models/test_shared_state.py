"""Keys that layers share, the bundle between stages, and several attentions in a layer, in whole models."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from tests.support.cases.gemma4 import FULL, SHARING, SLIDING, gemma4_text
from tests.support.checks import PROMPTS, check, final_states
from tests.support.families import LLAMA, tiny
from tests.support.matrix import run
from tests.support.on_ranks import captured_steps
from tests.support.tiny import Tiny, assert_close, new_folder, random_model, random_prompts
from tests.training.support import SAMPLES, assert_gradients, check_training, gradients, mean_loss
from zoo import blocks

GEMMA = "gemma4_text"


@zoo.register("TwoAttentionsForCausalLM", model_type="two_attentions")
class TwoAttentions(zoo.Family):
    """Each layer has a windowed attention, a full one and an MLP."""

    def __init__(self, config):
        super().__init__(config)
        self.rotary = blocks.Rotary(config, self.heads.size)

    def branch(self, at, norm, block):
        return blocks.Residual(at, block, before=blocks.RMSNorm(at / norm, self.width, 1e-6))

    def attention(self, at, window):
        block = blocks.Attention(at / "self_attn", self.width, self.heads, rotary=self.rotary, window=window)
        return self.branch(at, "input_layernorm", block)

    def layer(self, at, index):
        mlp = blocks.GatedMLP(at / "1.mlp", self.width, self.config.size("intermediate_size"), "silu")
        return blocks.Layer(
            near=self.attention(at / 0, self.config.size("sliding_window")),
            far=self.attention(at / 1, None),
            mlp=self.branch(at / 1, "post_attention_layernorm", mlp),
        )

    def final(self, at):
        return blocks.RMSNorm(at / "model.norm", self.width, 1e-6)


def paired(tensors):
    """Layers 2i and 2i + 1 as the halves of layer i, whose first half has no MLP."""
    found = {}
    for name, value in tensors.items():
        if not name.startswith("model.layers."):
            found[name] = value
            continue
        number, rest = name.removeprefix("model.layers.").split(".", 1)
        layer, half = divmod(int(number), 2)
        if half or rest.startswith(("self_attn", "input_layernorm")):
            found[f"model.layers.{layer}.{half}.{rest}"] = value
    return found


@cache
def two_attentions():
    """The reference has twice the layers, and every other MLP of it gives zeros."""
    shape = {"num_hidden_layers": 6, "head_dim": 8, "sliding_window": 5}
    model = random_model("ministral", **LLAMA, **shape, layer_types=[SLIDING, FULL] * 3)
    for layer in model.model.layers[::2]:
        layer.mlp.down_proj.weight.detach().zero_()
    read = (*LLAMA, *shape, "vocab_size", "hidden_size", "num_attention_heads", "max_position_embeddings")
    config = {name: getattr(model.config, name) for name in (*read, "rope_parameters")}
    folder = new_folder()
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "two_attentions", "num_hidden_layers": 3})
    )
    save_file(paired(model.state_dict()), folder / "model.safetensors")
    return Tiny(folder, model)


def check_serving(model, reference):
    check(model, reference)
    before = model.stats()["cached_tokens"]
    check(model, reference, [[*PROMPTS[2][:34], 7, 8, 9]])
    assert model.stats()["cached_tokens"] - before == 32
    assert all(model._client.call(captured_steps))


# At pp=3 a stage lies between a layer that makes keys and one that reads them. Those at tp=4 are copied.
@pytest.mark.parametrize(
    ("tp", "pp"),
    [(1, 3), *(run(*layout, quick=False) for layout in [(1, 1), (2, 2), (1, 5), (2, 3), (4, 1)])],
)
def test_shared_keys_and_per_layer_rows_are_served_across_stages(load, tp, pp):
    check_serving(load(tiny(GEMMA).folder, tp, pp, chunk_tokens=7), tiny(GEMMA))


@pytest.mark.parametrize(
    ("tp", "pp", "dp", "recomputed"),
    [
        (1, 3, 1, True),
        *(
            run(*own, quick=False)
            for own in [(1, 5, 1, False), (2, 3, 1, False), (1, 2, 2, True), (2, 1, 2, False)]
        ),
    ],
)
def test_their_gradients_come_back_through_the_stages(load, tp, pp, dp, recomputed):
    model = load(tiny(GEMMA).folder, tp, pp, dp=dp, trainable=True)
    check_training(model, GEMMA, microbatch_tokens=14, activation_checkpointing=recomputed)


def test_a_plan_counts_shared_keys_once_on_each_stage_that_needs_them():
    def stages(pp):
        return [(rank.layers, rank.token_bytes) for rank in zoo.plan(tiny(GEMMA).folder, 1, pp).ranks]

    sliding, full = (2 * 3 * size * 4 for size in (8, 16))
    assert stages(1) == [(range(5), sliding + full)]
    assert stages(3) == [(range(2), sliding + full), (range(2, 4), sliding), (range(4, 5), full)]


def test_a_table_of_per_layer_rows_takes_no_layers_from_the_first_stage():
    def first_stage(rows):
        return zoo.plan(tiny(GEMMA).folder, 1, 2, config={"vocab_size_per_layer_input": rows}).ranks[0].layers

    assert first_stage(10**6) == first_stage(101)


def test_a_windowed_layer_gives_its_pages_back(load):
    # Each sequence ends at 7 pages. A page here is one full layer's, so without windows it would need 14.
    page = 16 * 2 * 3 * 16 * 4
    model = load(tiny(GEMMA).folder, cache_bytes=10 * page, chunk_tokens=16)
    check(model, tiny(GEMMA), random_prompts(100))
    unwindowed = load(
        tiny(GEMMA).folder, cache_bytes=10 * page, chunk_tokens=16, config={"sliding_window": 128}
    )
    with pytest.raises(ValueError, match="cache"):
        unwindowed.generate(random_prompts(100), max_tokens=8)


@pytest.mark.parametrize(("tp", "pp"), [(2, 2), run(1, 1, quick=False), run(4, 1, quick=False)])
def test_two_attentions_in_a_layer_each_keep_their_own_keys(load, tp, pp):
    reference = two_attentions()
    model = load(reference.folder, tp, pp, chunk_tokens=7, trainable=True)
    check_serving(model, reference)
    reference.model.zero_grad()
    loss = mean_loss(reference.model, SAMPLES)
    loss.backward()
    assert_close(model.forward_backward(SAMPLES, microbatch_tokens=24), loss.item())
    assert_gradients(model, paired(gradients(reference.model)))


def test_key_weights_in_layers_that_read_anothers_are_kept_by_a_save(load, tmp_path):
    folder, stray = new_folder(), {"model.layers.4.self_attn.k_proj.weight": torch.ones(48, 48)}
    (folder / "config.json").write_bytes((tiny(GEMMA).folder / "config.json").read_bytes())
    save_file(
        stored := load_file(tiny(GEMMA).folder / "model.safetensors") | stray, folder / "model.safetensors"
    )
    model = load(folder)
    model.save(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), stored, atol=0, rtol=0)
    with pytest.raises(ValueError, match="inputs_embeds.*needs the ids"):
        model.logits([{"inputs_embeds": torch.ones(3, 48)}])


def test_global_heads_are_read_in_their_published_spelling(load):
    reference = tiny(f"{GEMMA}/experts")
    folder, config = new_folder(), json.loads((reference.folder / "config.json").read_text())
    del config["per_layer_config"]
    (folder / "config.json").write_text(
        json.dumps(config | {"global_head_dim": 16, "num_global_key_value_heads": 2})
    )
    (folder / "model.safetensors").symlink_to(reference.folder / "model.safetensors")
    assert_close(load(folder).logits(PROMPTS[2:])[0], reference.logits(PROMPTS[2]))


@pytest.mark.parametrize("window", [6, run(7, quick=False)])
def test_attention_in_both_directions_has_the_window_of_transformers(load, window):
    reference = gemma4_text(**SHARING | {"use_bidirectional_attention": "all", "sliding_window": window})
    ((states,),) = load(reference.folder, task="embed").hidden_states(PROMPTS[2:], layers=[-1])
    assert_close(states, final_states(reference.model, PROMPTS[2]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers=4 leaves no full_attention layer"),
        ({"vocab_size_per_layer_input": 50}, "vocab_size_per_layer_input=50"),
        ({"per_layer_config": {"0": {"sliding_window": 3}}}, "per_layer_config sets sliding_window"),
        ({"per_layer_config": {"0": {"head_dim": 4}}}, "sliding_attention layers both"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        zoo.plan(tiny(GEMMA).folder, config=change)


@pytest.mark.slow
def test_an_fp8_cache_gives_readers_the_scales_of_the_layer_that_makes_their_keys(load, tmp_path):
    folder, ids = tiny(GEMMA).folder, PROMPTS[2]
    load(folder).calibrate(PROMPTS, tmp_path / "scales.json")
    options = {"kv_cache_dtype": "fp8", "kv_scales": tmp_path / "scales.json"}
    # The same chunks, so that both round the same values to FP8.
    whole, split = (load(folder, 1, pp, chunk_tokens=7, **options) for pp in (1, 3))
    shared, copied = (
        m.generate([ids], max_tokens=8, temperature=0, ignore_eos=True)[0] for m in (whole, split)
    )
    assert_close(copied.logprobs, shared.logprobs)
    # Scoring rounds as the cache does, but a value at a tie may fall the other way.
    scored, exact = (m.logprobs([ids + copied.token_ids])[0][-8:] for m in (whole, load(folder)))
    assert (torch.tensor(copied.logprobs) - scored).norm() < (exact - scored).norm() / 10


@pytest.mark.slow
def test_heads_of_the_released_sizes(load):
    reference = gemma4_text(**SHARING | {"head_dim": 256, "global_head_dim": 512})
    check_serving(load(reference.folder, 2, 2, chunk_tokens=16), reference)
