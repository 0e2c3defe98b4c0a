"""The families with latent attention, from folders laid out as their makers publish them."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from tests.support.cases import latent
from tests.support.checks import PROMPTS, check
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.on_ranks import holdings
from tests.support.quantized import RECIPES, in_block, quantized
from tests.support.tiny import Tiny, assert_close, new_folder

pytestmark = [
    pytest.mark.filterwarnings("error:the config has"),
    pytest.mark.filterwarnings("ignore:the checkpoint asks for quantised activations"),
]
# Fields of the makers' own code, which they ship beside the config.
OWN_FIELDS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
OWN_FIELDS |= {"seq_aux": True, "aux_loss_alpha": 0.001, "auto_map": {"AutoConfig": "missing.Config"}}


def stored(folder):
    return load_file(folder / "model.safetensors")


def rewritten(reference, tensors, fields=(), dropped=()):
    folder, config = new_folder(), json.loads((reference.folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if name not in dropped} | dict(fields)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Tiny(folder, reference.model)


def with_draft_layer(tensors, last="model.layers.2.", draft="model.layers.3."):
    own = {name.replace(last, draft): tensor for name, tensor in tensors.items() if name.startswith(last)}
    return tensors | own | {f"{draft}enorm.weight": torch.arange(48.0)}


def assert_saved_whole(model, folder, source):
    model.save(folder)
    before, after = stored(source), stored(folder)
    assert {name: each.dtype for name, each in after.items()} == {
        name: each.dtype for name, each in before.items()
    }
    for name, tensor in before.items():
        assert torch.equal(after[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name


def as_published_v4(tensors):
    names = {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc_": "hc_head_",
        r"attn\.norm": "attn.kv_norm",
    }
    for pattern, new in names.items():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    return with_draft_layer(tensors, "layers.2.", "mtp.0.")


@pytest.mark.parametrize("case", [run(case, quick=case == "deepseek_v3") for case in list(latent.CASES)[:4]])
def test_block_fp8_with_a_draft_layer_runs_as_planned_and_is_saved_whole(load, tmp_path, case):
    packed = quantized(tiny(case), RECIPES["fp8/block"])
    reference = rewritten(packed, with_draft_layer(stored(packed.folder)), OWN_FIELDS)
    model = load(reference.folder, 2, 2, chunk_tokens=16)
    check(model, reference, PROMPTS[1:])
    planned = zoo.plan(reference.folder, 2, 2, device="cpu").ranks
    assert model._client.call(holdings) == [(list(rank.layers), rank.weight_bytes) for rank in planned]
    assert_saved_whole(model, tmp_path, reference.folder)


@pytest.mark.parametrize("dropped", [(), ("architectures",)])
def test_kimi_k2_loads_without_its_code(load, dropped):
    reference = tiny("deepseek_v3")
    scaling = reference.model.config.rope_parameters.copy()
    scaling["type"], theta = scaling.pop("rope_type"), scaling.pop("rope_theta")
    fields = OWN_FIELDS | {"model_type": "kimi_k2", "rope_scaling": scaling, "rope_theta": theta}
    fields |= {"num_nextn_predict_layers": 0}
    dropped = ("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim", *dropped)
    kimi = rewritten(reference, stored(reference.folder), fields, dropped)
    assert_close(load(kimi.folder).logits(PROMPTS[2:])[0], reference.logits(PROMPTS[2]))


def test_glm_5_takes_its_shared_layers_from_a_frequency(load):
    reference = tiny("glm_moe_dsa")
    fields = OWN_FIELDS | {"index_topk_freq": 3, "index_skip_topk_offset": 1, "indexer_rope_interleave": True}
    dropped = ("indexer_types", "mlp_layer_types", "layer_types")
    published = rewritten(reference, stored(reference.folder), fields, dropped)
    assert_close(load(published.folder).logits(PROMPTS[2:])[0], reference.logits(PROMPTS[2]))


def test_v4_under_its_makers_names_and_fields_is_saved_whole(load, tmp_path):
    reference = tiny("deepseek_v4")
    fields = {"compress_ratios": [128, 0, 4, 0], "compress_rate_hca": 20}
    fields |= {"topk_method": "noaux_tc"}
    dropped = ("layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
    fields["rope_scaling"] = {name: value for name, value in latent.YARN.items() if name != "rope_theta"}
    published = rewritten(reference, as_published_v4(stored(reference.folder)), fields, dropped)
    model = load(published.folder, 2, 2)
    assert_close(model.logits(PROMPTS[2:])[0], reference.logits(PROMPTS[2]))
    assert_saved_whole(model, tmp_path, published.folder)


@pytest.mark.parametrize("task", ["generate", run("embed", quick=False)])
def test_v4_under_the_names_in_transformers_memory(load, task):
    reference = tiny("deepseek_v4")
    model = load(rewritten(reference, reference.model.state_dict()).folder, task=task)
    expected = reference.model.model(torch.tensor(PROMPTS[2:])).last_hidden_state[0].detach()
    assert_close(model.hidden_states(PROMPTS[2:], layers=[-1])[0][0], expected)


@pytest.mark.slow
def test_v4_in_block_fp8(load):
    packed = quantized(
        tiny("deepseek_v4"), RECIPES["fp8/block"], chosen=lambda name: in_block(name) and ".w" in name
    )
    check(load(packed.folder, 4), packed)


def test_a_table_of_experts_stays_exact_and_in_range(load):
    name, reference = "model.layers.0.ffn.gate.tid2eid", tiny("deepseek_v4")
    table = stored(reference.folder)[name]
    with pytest.raises(ValueError, match=f"{name} holds 5, but must stay from 0 to 4"):
        load(rewritten(reference, stored(reference.folder) | {name: table + 1}).folder)
    with pytest.warns(UserWarning, match="random"):
        fields = {"n_routed_experts": 300, "moe_intermediate_size": 2, "num_hidden_layers": 1}
        model = load("deepseek_v4", config=fields, dtype="bfloat16")
    table = torch.full((256, 2), 299)  # which bfloat16 would round
    model.update_weights({name: table})
    assert torch.equal(model.get_weight(name), table)
    with pytest.raises(ValueError, match="must hold integers"):
        model.update_weights({name: table.float()})
    with pytest.raises(ValueError, match="needs the ids"):
        model.logits([{"inputs_embeds": torch.zeros(2, 128)}])
