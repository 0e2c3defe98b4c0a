import contextlib
import json
import os
import pickle
import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import zoo
from parallel import PPMissingLayer
from parallel.mesh import Layout, Mesh
from tests.support.families import LLAMA, tiny
from tests.support.tiny import JSON_VALUES, assert_close, new_folder, random_model, random_prompts, saved
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.kernels.interface import Kernels

IDS = random_prompts(19)[0]


def rewritten(case, folder, change=lambda tensors: tensors, **fields):
    """A copy of a tiny checkpoint, with its tensors and config changed."""
    shutil.copytree(tiny(case).folder, folder, dirs_exist_ok=True)
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def renamed(rename):
    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def assert_computes(model, reference):
    assert_close(model.logits([IDS])[0], reference.logits(IDS))


@pytest.mark.parametrize(
    ("case", "rename"),
    [
        ("llama", lambda name: name.removeprefix("model.")),
        ("opt", lambda name: name.removeprefix("model.")),
        ("gpt2", lambda name: name.removeprefix("transformer.")),
        ("llama", lambda name: f"module._orig_mod.{name}"),
        ("llama", lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
        ("llama/tied-biased", lambda name: name.replace("model.embed_tokens", "lm_head")),
    ],
)
def test_other_spellings_of_names_give_the_same_model(load, tmp_path, case, rename):
    assert_computes(load(rewritten(case, tmp_path, renamed(rename)), 2, 2), tiny(case))


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("part", ["self_attn.v_proj.weight", "mlp.up_proj.weight", "self_attn.k_proj.bias"])
def test_a_missing_tensor_is_named(load, tmp_path, part, tp, pp):
    name = f"model.layers.2.{part}"
    folder = rewritten("llama/tied-biased", tmp_path, lambda all: {k: v for k, v in all.items() if k != name})
    with pytest.raises(OSError, match=f"lacks {name}"):
        load(folder, tp, pp)


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(51)}, "up_proj.bias, which the model has no place"),
        ({"model.layers.3.input_layernorm.weight": torch.ones(48)}, "layers.3.input_layernorm"),
        ({"model.norm.weight": torch.ones(47)}, r"model.norm.weight has shape \[47\].*\[48\]"),
        ({"norm.weight": torch.ones(48)}, "both .*norm.weight and .*norm.weight"),
        ({"lm_head.weight": torch.ones(101, 48, dtype=torch.int8)}, "lm_head.weight is torch.int8"),
    ],
)
def test_a_tensor_that_does_not_belong_is_named(load, tmp_path, added, cause):
    with pytest.raises(OSError, match=cause):
        load(rewritten("llama", tmp_path, lambda tensors: tensors | added))


def test_a_tied_model_may_store_its_head_only_if_it_equals_the_embedding(load, tmp_path):
    def with_head(factor):
        return lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * factor}

    case = "llama/tied-biased"
    assert_computes(load(rewritten(case, tmp_path, with_head(1)), pp=3), tiny(case))
    with pytest.raises(OSError, match="values differ.*tie_word_embeddings"):
        load(rewritten(case, tmp_path, with_head(2)))
    untied = load(tmp_path, config={"tie_word_embeddings": False})
    assert_close(untied.logits([IDS])[0], 2 * tiny(case).logits(IDS))


def write_pickles(folder, tensors, shards, **options):
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return
    files = {name: f"pytorch_model-{index % shards}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file, **options)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (3, True), (1, False)])
def test_pickled_checkpoints_load(load, tmp_path, shards, zipped):
    state = tiny("gpt2").model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4).bool()}
    write_pickles(rewritten("gpt2", tmp_path), state, shards, _use_new_zipfile_serialization=zipped)
    assert_computes(load(tmp_path, 2, 2), tiny("gpt2"))


def test_a_checkpoints_code_is_never_run(load, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    folder = rewritten("llama", tmp_path, auto_map={"AutoConfig": "code.Config"})
    (folder / "code.py").write_text(f"import os; os.mkdir({str(tmp_path / 'sprung')!r})")
    assert_computes(load(folder), tiny("llama"))
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({"weight": Trap()}, protocol=2))
    with pytest.raises(OSError, match="pytorch_model.bin is not a file of plain tensors"):
        load(folder)
    assert not (tmp_path / "sprung").exists()


def test_one_file_beside_a_whole_set_of_shards_is_refused(load, tmp_path):
    random_model("llama", seed=1, **LLAMA).save_pretrained(tmp_path)
    tiny("llama").model.save_pretrained(tmp_path, max_shard_size="30KB")
    with pytest.raises(OSError, match="both model.safetensors and model.safetensors.index.json"):
        load(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    (tmp_path / "pytorch_model.bin").write_text("never read")
    assert_computes(load(tmp_path), tiny("llama"))


@pytest.mark.parametrize("names_the_file", [False, True])
def test_one_file_loads_beside_an_index_without_shards_of_its_own(load, tmp_path, names_the_file):
    random_model("llama", seed=1, **LLAMA).save_pretrained(tmp_path, max_shard_size="30KB")
    tiny("llama").model.save_pretrained(tmp_path)
    if names_the_file:
        files = dict.fromkeys(tiny("llama").model.state_dict(), "model.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_computes(load(tmp_path), tiny("llama"))


def test_only_what_the_index_lists_is_read(load, tmp_path):
    tiny("llama").model.save_pretrained(tmp_path, max_shard_size="30KB")
    save_file({"model.norm.weight": torch.zeros(48)}, tmp_path / "stray.safetensors")
    assert_computes(load(tmp_path, 2, 2), tiny("llama"))
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        load(tmp_path)


@pytest.mark.parametrize("file", ["../model.safetensors", "{outside}", "a/../../model.safetensors", 7])
def test_an_index_cannot_point_outside_its_folder(load, tmp_path, file):
    outside = rewritten("llama", tmp_path) / "model.safetensors"
    folder = rewritten("llama", tmp_path / "inner")
    files = dict.fromkeys(load_file(outside), str(outside) if file == "{outside}" else file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(OSError, match="not a file inside its folder"):
        load(folder)


@settings(max_examples=100)
@given(st.sampled_from(["llama", "opt", "gpt2"]), JSON_VALUES, st.data())
def test_any_value_of_a_config_field_gives_transformers_logits_or_a_named_error(case, value, data):
    stored = json.loads((tiny(case).folder / "config.json").read_text())
    field = data.draw(st.sampled_from(sorted(stored)))
    try:
        with zoo.load(
            tiny(case).folder, config={field: value}, dtype="float32", device="cpu", kernels="torch"
        ) as model:
            ids = IDS[: model.max_length]
            logits = model.logits([ids])[0]
    except (ValueError, OSError) as error:
        aliases = [name for name, alias in tiny(case).model.config.attribute_map.items() if alias == field]
        # A wrong size may show first in a tensor, or in the memory that it would take.
        causes = [field, *aliases, re.escape(repr(value)), r"\.(weight|bias)\b", "of memory", "heads"]
        assert re.search("|".join([*causes, "the config is not valid"]), str(error))  # transformers' verdict
        return
    reference = tiny(case).model
    # Where transformers cannot run a value, the value must have changed nothing.
    with contextlib.suppress(Exception):
        config = type(reference.config)(**stored | {field: value}, attn_implementation="eager")
        changed = type(reference)(config).eval()
        changed.load_state_dict(reference.state_dict())
        changed(torch.tensor([ids])).logits  # noqa: B018
        reference = changed
    assert_close(logits, reference(torch.tensor([ids])).logits[0].detach())


@settings(max_examples=60)
@given(st.sampled_from(["config.json", "generation_config.json", "*index.json", "model-00001*"]), st.data())
def test_a_file_that_is_cut_short_is_named(pattern, data):
    folder = new_folder()
    tiny("llama").model.save_pretrained(folder, max_shard_size="200KB")
    file = next(folder.glob(pattern))
    whole = file.read_bytes()
    file.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 3))])
    with pytest.raises(OSError, match=file.name):
        zoo.load(folder, device="cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(load, tmp_path, encoding):
    file = rewritten("llama", tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    assert_computes(load(tmp_path), tiny("llama"))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"vocab_size": 10**13}, "vocab_size is 10000000000000"),
        ({"hidden_size": 2**26, "intermediate_size": 2**26}, "needs .* of memory"),
        ({"hidden_act": "sine"}, "activation 'sine'"),
    ],
)
def test_an_absurd_config_is_refused_before_it_is_allocated(config, cause):
    with pytest.raises(ValueError, match=cause):
        zoo.load("llama", config=config, device="cpu")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp": 7}, "tp=7 .* 6 attention heads"),
        ({"tp": 10**6}, "tp=1000000 .* 6 attention heads"),
        ({"pp": 4}, "pp=4 .* 3 layers"),
        ({"tp": 0}, "tp must"),
        ({"dtype": "int8"}, "dtype .* 'int8'"),
        ({"task": "paint"}, "'paint'"),
        ({"task": "value"}, "no value head.*new_head"),
        ({"device": "tpu"}, "'tpu'"),
        ({"device": ["cpu"] * 2}, "2 devices.* 1 ranks"),
        ({"kernels": "fast"}, "'fast'"),
        ({"max_length": 129}, "max_length .* 128"),
        ({"kv_scales": "scales.json"}, "kv_cache_dtype"),
    ],
)
def test_a_bad_option_is_refused_with_its_value(options, cause):
    with pytest.raises(ValueError, match=cause):
        zoo.load(tiny("gpt2").folder, **options)


def test_seven_heads_one_kv_head_and_five_layers_split_every_way(load):
    sizes = {"hidden_size": 42, "num_attention_heads": 7, "num_key_value_heads": 1, "num_hidden_layers": 5}
    reference = saved(random_model("llama", **LLAMA | sizes, tie_word_embeddings=True))
    for tp, pp in [(2, 1), (3, 1), (1, 2), (1, 3), (1, 4)]:
        assert_computes(load(reference.folder, tp, pp), reference)


def test_a_stage_keeps_global_indices_and_stands_in_for_the_other_layers():
    layout = Layout(pp=3)
    blueprint = Checkpoint(tiny("llama").folder).blueprint(layout, "auto", "auto")
    layers = blueprint.build(Mesh.unconnected(layout, rank=1), Kernels()).layers
    assert [isinstance(layer, PPMissingLayer) for layer in layers] == [True, False, True]


def test_a_blueprint_is_never_changed_and_its_variants_share_its_network():
    blueprint = Checkpoint(tiny("llama").folder).blueprint(Layout(), "auto", "auto")
    with pytest.raises(AttributeError, match="cannot be changed"):
        blueprint.rounds = "int8"
    variant = blueprint.with_usual_activations("float")
    assert (blueprint.usual_activations, variant.usual_activations) == (None, "float")
    assert variant.whole is blueprint.whole


def test_random_weights_warn_and_follow_the_seed_alone(load):
    with pytest.warns(UserWarning, match="random"):
        models = [load("llama"), load("LlamaForCausalLM", 3), load("llama", 2, 2), load("llama", seed=1)]
    first, *same, other = (model.logits([IDS])[0] for model in models)
    assert_close(same, [first, first])
    assert (other - first).abs().max() > 0.1


def test_the_family_comes_from_architectures_then_model_type_unless_it_is_forced(load, tmp_path):
    assert_computes(load(rewritten("llama", tmp_path, architectures=None)), tiny("llama"))
    rewritten("llama", tmp_path, architectures=["LamaForCausalLM"], model_type="lama")
    with pytest.raises(
        ValueError, match="'LamaForCausalLM' is not registered.*LlamaForCausalLM|LLaMAForCausalLM"
    ):
        load(tmp_path)
    assert_computes(load("llama", weights=tmp_path), tiny("llama"))


def test_a_name_that_is_nothing_says_what_was_tried(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert {"llama", "LlamaForCausalLM", "opt", "gpt2"} <= set(zoo.architectures())
    with pytest.raises(ValueError, match="'lama' is no folder.*llama"):
        zoo.load("lama")
    with pytest.raises(FileNotFoundError, match="no folder .*absent"):
        zoo.load(tmp_path / "absent")
    with pytest.raises(OSError, match="no config.json"):
        zoo.load(tmp_path)
