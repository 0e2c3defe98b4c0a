"""What shaped an adapter's training comes back with it: its base, template, tokenizer and stop tokens."""

import json
import shutil

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

from tests.support.adapters import adapted
from tests.support.chatting import QUESTION, chat_model
from tests.support.families import LLAMA, tiny
from tests.support.gguf_files import family_model, write_gguf
from tests.support.mock_hub import mock_hub
from tests.support.tiny import Tiny, assert_close, new_folder, random_model, random_prompts, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_prompts(17)[0]
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
TEMPLATE = "Q: {{ messages[0].content }} A:"


def other_llama():
    return saved(random_model("llama", seed=1, **LLAMA)).folder


def with_inner_model(tmp_path):
    """As a trainer leaves its folder: a model at the top, and another within."""
    root = shutil.copytree(other_llama(), tmp_path / "run")
    shutil.copytree(tiny("llama").folder, root / "best")
    return root


def saved_adapter(model):
    model.save(folder := new_folder())
    return folder


def assert_comes_back(load, model):
    folder = saved_adapter(model)
    for reloaded in (load(folder), load(folder, lora=folder)):
        assert_close(reloaded.logits([IDS]), model.logits([IDS]))
    return folder


def prompt_of(model, **options):
    return model.chat(QUESTION, max_tokens=1, **options)[0].prompt_token_ids


def test_a_base_within_a_folder_comes_back_in_peft_too(load, tmp_path):
    model = load(with_inner_model(tmp_path), subfolder="best", lora=LORA)
    folder = assert_comes_back(load, model)
    in_peft = Tiny(folder, AutoPeftModelForCausalLM.from_pretrained(folder).eval())
    assert_close(model.logits([IDS])[0], in_peft.logits(IDS))


def test_a_base_on_the_hub_comes_back_at_its_commit_and_subfolder(load, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, new_folder()) as hub:
        hub.add("us/run", with_inner_model(tmp_path))
        models = [load("us/run", subfolder=subfolder, lora=LORA) for subfolder in (None, "best")]
        hub.add("us/run", tiny("gpt2").folder)  # main moves on
        _, inner = (assert_comes_back(load, model) for model in models)
    # Another tool would take the repository's name for the model at its top.
    assert json.loads((inner / "adapter_config.json").read_text())["base_model_name_or_path"] is None


def test_a_base_in_a_gguf_file_comes_back(load, tmp_path):
    shutil.copytree(other_llama(), tmp_path, dirs_exist_ok=True)
    shutil.copy(write_gguf(family_model("llama")).folder, tmp_path / "small.gguf")
    assert_comes_back(
        load, load(tmp_path, gguf_file="small.gguf", lora=LORA, dtype="float32", activations="float")
    )


def test_the_options_that_changed_the_base_come_back(load):
    folder, config = tiny("llama").folder, {"rope_theta": 50.0}
    adapter = assert_comes_back(load, model := load(folder, config=config, lora=LORA))
    assert_close(load(folder, adapter=adapter).logits([IDS]), model.logits([IDS]))
    with pytest.raises(ValueError, match="trained with config={'rope_theta': 50.0}"):
        load(folder).add_adapter("own", adapter)
    live = load(folder, config=config)
    live.add_adapter("own", adapter)
    assert_close(live.logits([IDS], adapter="own"), model.logits([IDS]))

    assert_comes_back(load, load(folder, quantize="int4", activations="float", lora=LORA))
    assert load(saved_adapter(load(folder, dtype="bfloat16", lora=LORA))).dtype == torch.bfloat16


def test_a_field_that_transformers_ignores_is_followed_where_training_followed_it(load, tmp_path):
    base = shutil.copytree(tiny("llama").folder, tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {"partial_rotary_factor": 0.5, "stray": 1}
    (base / "config.json").write_text(json.dumps(config))
    changes = {"partial_rotary_factor": 0.5, "stray": None}
    model = load(base, config=changes, lora=LORA)
    assert not torch.allclose(model.logits([IDS])[0], load(base, lora=LORA).logits([IDS])[0], atol=1e-3)
    folder = assert_comes_back(load, model)
    load(base, config=changes).add_adapter("own", folder)
    with pytest.raises(ValueError, match="trained with config="):
        load(base).add_adapter("own", folder)
    # A run of `zoo train` that has no record of its base followed every field.
    (folder / "zoo_base.json").unlink()
    (folder / "train.json").write_text('{"version": 1, "data_digest": "2e82c4b8f0443484"}')
    (folder / "losses.jsonl").touch()
    assert_close(load(folder).logits([IDS]), model.logits([IDS]))


def test_a_family_that_was_forced_on_the_base_comes_back(load, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "base")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["OursForCausalLM"]}
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_comes_back(load, load("llama", weights=folder, lora=LORA))


def test_a_base_that_is_no_longer_what_it_was_is_refused(load, tmp_path):
    base = shutil.copytree(tiny("llama").folder, tmp_path / "base")
    model = load(base, lora=LORA)
    adapter = saved_adapter(model)
    load(base).save(base, shard_bytes=50_000)  # the same weights in other files
    assert_close(load(adapter).logits([IDS]), model.logits([IDS]))
    load(other_llama()).save(base)
    with pytest.raises(OSError, match="trained on other weights"):
        load(adapter)
    assert_close(load(tiny("llama").folder, adapter=adapter).logits([IDS]), model.logits([IDS]))


@pytest.mark.filterwarnings("ignore:.*random")
def test_an_adapter_names_no_base_that_a_name_would_not_give(load):
    updated = load(tiny("llama").folder, lora=LORA)
    updated.update_weights({"model.norm.weight": torch.ones(48)})
    merged = load(adapted(tiny("llama"), target_modules=["v_proj"]).folder, lora=LORA)
    for model in (updated, merged, load("gpt2", config={}, lora={"r": 2})):
        with pytest.raises(OSError, match="names no base model"):
            load(saved_adapter(model))


@pytest.mark.parametrize("tp", [1, 2])
def test_the_base_of_a_lora_takes_updates_in_generation_and_in_training(load, tp):
    weights = dict(random_model("llama", seed=1, **LLAMA).state_dict())
    model = load(tiny("llama").folder, tp, trainable=True, lora=LORA)
    model.update_weights(weights)
    expected = load(other_llama(), trainable=True, lora=LORA)
    samples = [{"input_ids": IDS, "labels": IDS}]
    assert_close(model.logits([IDS]), expected.logits([IDS]))
    assert_close(model.forward_backward(samples), expected.forward_backward(samples))


def test_a_trained_or_merged_model_has_no_base_to_give_whatever_is_live(load):
    folder = adapted(tiny("llama"), target_modules=["q_proj"]).folder
    for model in (load(tiny("llama").folder, trainable=True), load(folder)):
        model.add_adapter("other", folder)
        with pytest.raises(ValueError, match="merged or trained"):
            model.logprobs([IDS], adapter=False)


def test_an_adapters_template_and_end_token_hold_merged_live_and_saved_back(load):
    base = chat_model()
    folder = adapted(base, target_modules=["q_proj"]).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder)
    usual = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, "<|im_start|>"
    tokenizer.save_pretrained(folder)
    expected = tokenizer.apply_chat_template(QUESTION)["input_ids"]
    says_the_end = {"max_tokens": 3, "logit_bias": {tokenizer.eos_token_id: 100}}

    resumed, live = load(base.folder, lora=folder, trainable=True), load(base.folder)
    live.add_adapter("own", folder)
    resumed.save(folder)
    live.add_adapter("saved back", folder)
    for model, adapter in [(resumed, None), (load(folder), None), (live, "own"), (live, "saved back")]:
        (output,) = model.chat(QUESTION, adapter=adapter, **says_the_end)
        assert (output.prompt_token_ids, output.finish_reason) == (expected, "stop")
    for model, adapter in [(resumed, False), (live, None)]:
        (output,) = model.chat(QUESTION, adapter=adapter, **says_the_end)
        assert (output.prompt_token_ids, output.finish_reason) == (usual, "length")


def test_a_stop_token_that_was_learnt_comes_back(load):
    base = chat_model()
    end = base.model.config.eos_token_id
    model = load(base.folder, trainable=True, lora=LORA, generation_config={"eos_token_id": 0})
    model.samples([{"messages": [*QUESTION, {"role": "assistant", "content": "No."}]}])
    folder = saved_adapter(model)
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, end]
    live = load(base.folder)
    live.add_adapter("own", folder)
    for model, adapter in [(load(folder), None), (live, "own")]:
        for stop in (0, end):
            (output,) = model.chat(QUESTION, adapter=adapter, max_tokens=3, logit_bias={stop: 100})
            assert output.token_ids == [stop]


@pytest.mark.parametrize("lora", [None, LORA])
def test_what_a_program_did_to_the_tokenizer_is_saved(load, lora):
    model = load(chat_model().folder, lora=lora)
    model.tokenizer.chat_template = TEMPLATE
    assert prompt_of(load(saved_adapter(model))) == prompt_of(model) == model.tokenize("Q: Rain? A:")[0]
    model.tokenizer.add_tokens(["<new>"])
    model.tokenizer.eos_token = "<|im_start|>"
    reloaded = transformers.AutoTokenizer.from_pretrained(saved_adapter(model))
    assert (reloaded.eos_token, reloaded.chat_template) == ("<|im_start|>", TEMPLATE)
    assert reloaded.encode("<new>") == [len(model.tokenizer) - 1]


def test_a_record_of_the_base_from_a_later_release_is_refused(load):
    folder = saved_adapter(load(tiny("llama").folder, lora=LORA))
    (folder / "zoo_base.json").write_text('{"version": 2}')
    with pytest.raises(OSError, match="zoo_base.json has version=2"):
        load(folder)
