"""LoRA adapters merged while loading, against PEFT running them unmerged."""

import copy
import dataclasses
import json
import re
import shutil
from functools import cache

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file

import zoo
from loaders.files.fields import Fields
from loaders.formats.peft import config
from tests.models.vision import support as vision
from tests.support.adapters import adapted
from tests.support.checks import check
from tests.support.command import run_zoo
from tests.support.encoders import TEXTS, encoder, mean_pooling, old_folder, with_tokenizer
from tests.support.quantized import RECIPES, quantized
from tests.support.tiny import Tiny, assert_close, new_folder, random_model, random_prompts, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

_LLAMA = {"model_type": "llama", "num_key_value_heads": 3, "intermediate_size": 56, "num_hidden_layers": 2}
BASES = {
    "llama": _LLAMA,
    "biased": _LLAMA | {"attention_bias": True},
    "tied": _LLAMA | {"tie_word_embeddings": True},
    "moe": _LLAMA
    | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 3},
    "gpt_oss": _LLAMA
    | {"model_type": "gpt_oss", "num_local_experts": 4, "intermediate_size": 48, "head_dim": 8},
    "gpt2": {"model_type": "gpt2", "num_hidden_layers": 2},
}
_PATTERNS = {"rank_pattern": {"v_proj": 2, r"layers\.1\..*": 5}, "alpha_pattern": {"mlp.down_proj": 11}}
ADAPTERS = {
    "patterns": ("llama", {"target_modules": "all-linear", **_PATTERNS}),
    "rslora": (
        "llama",
        {"target_modules": ["q_proj", "o_proj"], "use_rslora": True, "layers_to_transform": [1]},
    ),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved-whole": (
        "llama",
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ),
    "biases": ("biased", {"target_modules": ["v_proj", "o_proj"], "bias": "all", "lora_bias": True}),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "transposed-dora": (
        "gpt2",
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True},
    ),
    "new-biases": ("llama", {"target_modules": ["v_proj", "down_proj"], "lora_bias": True}),
    "dora-embedding": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "mica": ("llama", {"target_modules": ["o_proj"], "init_lora_weights": "mica"}),
    "nora": ("llama", {"target_modules": ["o_proj"], "init_lora_weights": "nora"}),
    "velora": ("llama", {"target_modules": ["o_proj"], "velora_config": {"num_groups": 4}}),
    "monteclora": ("llama", {"target_modules": ["o_proj"], "monteclora_config": {"num_samples": 2}}),
    "experts": ("moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "experts-down": (
        "moe",
        {"target_modules": [], "target_parameters": ["experts.down_proj", "gate.weight"]},
    ),
    "experts-transposed": (
        "gpt_oss",
        {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]},
    ),
    "experts-renamed": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "tokens": (
        "llama",
        {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [99, 3], "lm_head": [60]}},
    ),
    "tied-tokens": ("tied", {"target_modules": ["q_proj"], "trainable_token_indices": [97, 5, 49]}),
    "tied-together": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-copies": (
        "tied",
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tied-copy": ("tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "tied-embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("tied", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
}


@cache
def base(name):
    return saved(random_model(**BASES[name]))


def reconfigure(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_merged_adapter_matches_peft(load, case):
    name, settings = ADAPTERS[case]
    reference = adapted(base(name), **settings)
    check(load(base(name).folder, 2, 2, adapter=reference.folder), reference)


def test_an_adapter_alone_finds_its_base(load):
    reference = adapted(base("llama"), target_modules=["q_proj"])
    check(load(reference.folder), reference)


def test_a_head_that_the_task_does_not_build_is_passed_over(load):
    reference = adapted(base("llama"), target_modules=["q_proj", "lm_head"])
    model = load(reference.folder, task="embed")
    states = reference.model.base_model.model.model(torch.tensor([[5, 6, 7]])).last_hidden_state.detach()
    assert_close(model.embed([[5, 6, 7]]), torch.nn.functional.normalize(states[:, -1]))


def test_on_a_quantised_base_only_the_merged_layers_become_dense(load):
    tiny = quantized(base("llama"), RECIPES["gptq/act-order"])
    reference = adapted(tiny, target_modules=["q_proj", "down_proj"])
    check(load(tiny.folder, tp=2, adapter=reference.folder), reference)
    modules = load(tiny.folder, adapter=reference.folder).module.layers[0].modules()
    kinds = [type(module.packed).__name__ for module in modules if hasattr(module, "packed")]
    assert kinds == ["PackedMatrix", "CpuQuantizedMatrix", "BandedMatrix", "PackedMatrix"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"kasa_config": {"beta": 1.0}}, "kasa_config"),
        ({"a_future_switch": True}, "a_future_switch"),
        ({"r": 4}, r"lora_A.weight is torch.float32 of shape \[3, 48\]"),
        ({"lora_alpha": "8"}, "lora_alpha='8'"),
        ({"lora_alpha": None}, "lora_alpha=None"),
        ({"r": None}, "r=None"),
        ({"rank_pattern": {"(": 2}}, "bad rank_pattern"),
        ({"exclude_modules": "q_(proj"}, r"bad .*exclude_modules.* in 'q_\(proj'"),
        (
            {"target_modules": ".*q_proj", "layers_to_transform": [0, 1]},
            "absent when target_modules is a pattern",
        ),
        ({"use_dora": True}, "magnitude_vector"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(load, settings, cause):
    folder = adapted(base("llama"), target_modules=["q_proj"]).folder
    reconfigure(folder, **settings)
    with pytest.raises(ValueError, match=cause):
        load(base("llama").folder, adapter=folder)


def test_an_adapter_for_another_model_is_refused(load):
    folder = adapted(base("llama"), target_modules=["q_proj"]).folder
    with pytest.raises(ValueError, match="q_proj.weight, which the model does not have"):
        load(base("gpt2").folder, adapter=folder)


IDS = random_prompts(9)[0]


def test_every_field_of_pefts_config_is_read_or_harmless_or_known_to_be_refused():
    fields = Fields({"peft_type": "LORA"})
    config.AdapterConfig(fields)
    others = {field.name for field in dataclasses.fields(LoraConfig)} - fields.asked - set(config._HARMLESS)
    assert others == {
        *("megatron_config", "alora_invocation_tokens", "use_qalora", "layer_replication"),
        *("use_bdlora", "arrow_config", "kasa_config"),
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": r".*\.0\..*[qv]_proj"},
        {"exclude_modules": ["1.self_attn.v_proj"]},
        {"layers_to_transform": 0, "layers_pattern": "layers"},
        {"layers_to_transform": [1]},
    ],
)
def test_an_adapter_whose_config_leaves_out_some_of_its_tensors_is_refused(load, settings):
    folder = adapted(base("llama"), target_modules=["q_proj", "v_proj"]).folder
    reconfigure(folder, **settings)
    in_peft = PeftModel.from_pretrained(copy.deepcopy(base("llama").model), folder)
    left_out = [
        name.removeprefix("base_model.model.")
        for name, layer in in_peft.named_modules()
        if name.endswith(("q_proj", "v_proj")) and not hasattr(layer, "lora_A")
    ]
    with pytest.raises(OSError, match="does not target") as refusal:
        load(folder)
    assert sorted(re.findall(r"model\.layers\.\S+_proj", str(refusal.value))) == sorted(left_out)


def test_an_adapter_without_tensors_is_refused(load):
    folder = adapted(base("llama"), target_modules=["q_proj"]).folder
    save_file({}, folder / "adapter_model.safetensors")
    with pytest.raises(OSError, match="holds no tensors"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"trainable_token_indices": [102, 103]}),
        ("tied", {}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"trainable_token_indices": [102, 103]}),
    ],
)
def test_an_adapter_may_have_a_larger_vocabulary(load, tmp_path, name, settings):
    grown = copy.deepcopy(base(name).model)
    grown.resize_token_embeddings(104, mean_resizing=False)
    reference = adapted(Tiny(base(name).folder, grown), **{"target_modules": ["q_proj"]} | settings)
    model, ids = load(reference.folder), [*IDS, 103, 101]
    assert_close(model.logits([ids])[0], reference.logits(ids))
    model.save(tmp_path)
    assert_close(
        Tiny(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)).logits(ids),
        reference.logits(ids),
    )


def test_experts_may_be_stored_stacked(load):
    reference, folder = adapted(base("moe"), **ADAPTERS["experts"][1]), new_folder()
    shutil.copy(base("moe").folder / "config.json", folder)
    save_file(base("moe").model.state_dict(), folder / "model.safetensors")
    assert_close(load(folder, 2, adapter=reference.folder).logits([IDS])[0], reference.logits(IDS))


@pytest.mark.parametrize("naming", ["adapter=", "alone", "beside its base", "beside a config", "both ways"])
def test_an_adapter_is_applied_with_its_own_tokenizer_however_it_is_named(load, tmp_path, naming):
    source = Tiny(with_tokenizer(base("llama").model, chat_template="a"), base("llama").model)
    reference = adapted(source, target_modules=["q_proj"])
    folder, tokenizer = reference.folder, transformers.AutoTokenizer.from_pretrained(source.folder)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "<new>{{ messages[0].content }}"
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    if naming == "beside a config":
        shutil.copy(source.folder / "config.json", folder)
    elif naming in ("beside its base", "both ways"):
        shutil.copytree(
            source.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tok*", "chat*")
        )
        reconfigure(folder, base_model_name_or_path=str(tmp_path / "gone"))
    options = {"adapter": folder} if naming in ("adapter=", "both ways") else {}
    model = load(source.folder if naming == "adapter=" else folder, **options)
    model.save(tmp_path)
    for each in (model, load(tmp_path)):
        assert_close(each.logits([IDS])[0], reference.logits(IDS))
        assert each.tokenize("a <new>") == [tokenizer("a <new>")["input_ids"]]
        (reply,) = each.chat([{"role": "user", "content": "b"}], max_tokens=3, temperature=0)
        assert reply.token_ids == reference.greedy(tokenizer.convert_tokens_to_ids(["<new>", "b"]), 3)


def test_an_adapter_has_the_modules_of_its_base_or_else_its_own(load):
    from sentence_transformers import SentenceTransformer

    root = old_folder(mean_pooling(), model=encoder())
    folder = adapted(Tiny(root, encoder()), target_modules=["query"]).folder
    peer = SentenceTransformer(str(root), device="cpu")
    peer.load_adapter(str(folder))
    expected = peer.encode(TEXTS, convert_to_tensor=True)
    assert_close(load(folder).embed(TEXTS), expected)
    assert_close(load(root, adapter=folder).embed(TEXTS), expected)
    peer[1].pooling_mode = "cls"
    peer.save(str(own := new_folder()))
    assert not (own / "model.safetensors").exists()
    reconfigure(own, base_model_name_or_path=str(root))
    expected = peer.encode(TEXTS, convert_to_tensor=True)
    assert_close(load(own).embed(TEXTS), expected)
    assert_close(load(root, adapter=own).embed(TEXTS), expected)
    with pytest.raises(ValueError, match="has another .*json than the model"):
        load(root).add_adapter("own", own)
    live, resumed = load(root), load(root, lora=folder)
    resumed.save(again := new_folder())
    live.add_adapter("again", again)
    assert_close(live.embed(TEXTS, adapter="again"), load(again).embed(TEXTS))


@pytest.mark.parametrize("task_type", ["SEQ_CLS", "TOKEN_CLS"])
@pytest.mark.parametrize("name", ["llama", "bert", "roberta"])
def test_a_classifier_adapter_brings_its_head(load, tmp_path, name, task_type):
    source = base(name) if name in BASES else saved(encoder(name))
    auto = getattr(
        transformers, f"AutoModelFor{'Sequence' if task_type == 'SEQ_CLS' else 'Token'}Classification"
    )
    classifier = auto.from_pretrained(source.folder, num_labels=3)
    reference = adapted(Tiny(source.folder, classifier), task_type=task_type)
    model, ids = load(reference.folder), [token + 2 for token in random_prompts(9, vocabulary=90)[0]]
    read = model.score if task_type == "SEQ_CLS" else model.values
    assert_close(read([ids])[0], reference.logits(ids))
    model.save(tmp_path)
    assert_close(Tiny(tmp_path, auto.from_pretrained(tmp_path)).logits(ids), reference.logits(ids))
    status, printed, _ = run_zoo("verify", reference.folder, "--device", "cpu")
    assert (status, "the value head" in printed) == (0, True)


def test_a_classifier_adapter_serves_other_tasks_without_its_head(load, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base("llama").folder)
    reference = adapted(
        Tiny(base("llama").folder, classifier), target_modules=["q_proj"], task_type="SEQ_CLS"
    )
    states = reference.model.base_model.model.model(torch.tensor([IDS])).last_hidden_state[0].detach()
    load(reference.folder, task="generate").save(tmp_path)
    assert_close(load(tmp_path).logits([IDS])[0], base("llama").model.lm_head(states).detach())
    assert load(reference.folder, new_head=5).score([IDS]).shape == (1, 5)


@pytest.mark.parametrize("case", ["embeddings", "tied-embedding", "tied-head"])
def test_a_head_that_was_not_loaded_is_saved_with_the_adapter_merged(load, tmp_path, case):
    name, settings = ADAPTERS[case]
    reference = adapted(base(name), **settings)
    load(reference.folder, task="embed").save(tmp_path)
    assert_close(load(tmp_path).logits([IDS])[0], reference.logits(IDS))


def test_a_tower_that_was_not_loaded_is_saved_with_the_adapter_merged(load, tmp_path):
    folder = adapted(vision.tiny("llava"), target_modules=["q_proj"]).folder
    load(folder).save(tmp_path / "whole")
    load(folder, vision=False).save(tmp_path / "text")
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("text", "whole")))


@pytest.mark.parametrize("case", ["alone", "beside its base", "FEATURE_EXTRACTION"])
def test_verify_compares_an_adapter_with_peft(case):
    source, task_type = base("llama"), None
    if case == "FEATURE_EXTRACTION":
        source, task_type = Tiny(source.folder, source.model.model), case
    folder = adapted(source, target_modules="all-linear", task_type=task_type).folder
    if case == "beside its base":
        shutil.copytree(source.folder, folder, dirs_exist_ok=True)
    status, printed, _ = run_zoo("verify", folder, "--device", "cpu")
    assert (status, printed.splitlines()[-1]) == (0, "Everything matches transformers at tp=1, pp=1.")


def test_an_adapter_is_trainable_only_once_the_caller_says_how(load):
    reference = adapted(base("llama"), target_modules=["q_proj"])
    for call in (load, zoo.plan):
        with pytest.raises(ValueError, match="name it as lora= too.*as adapter= too"):
            call(reference.folder, trainable=True)
    sample = {"input_ids": IDS, "labels": IDS}
    for option, trains_the_base in {"adapter": True, "lora": False}.items():
        model = load(reference.folder, trainable=True, **{option: reference.folder})
        assert_close(model.logits([IDS])[0], reference.logits(IDS))
        model.forward_backward([sample])
        assert (model.get_gradient("model.norm.weight") is not None) == trains_the_base


def test_two_adapters_are_never_merged_in_silence(load):
    first, second = (adapted(base("llama"), target_modules=[name]) for name in ("q_proj", "v_proj"))
    with pytest.raises(OSError, match="itself an adapter"):
        load(first.folder, adapter=second.folder)
    shutil.copytree(base("llama").folder, first.folder, dirs_exist_ok=True)
    with pytest.raises(OSError, match="has an adapter of its own"):
        load(first.folder, adapter=second.folder)
    reconfigure(second.folder, base_model_name_or_path=None)
    with pytest.raises(OSError, match="names no base model"):
        load(second.folder)
