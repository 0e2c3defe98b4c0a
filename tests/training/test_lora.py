"""LoRA against PEFT: training, saving, resuming, and adapters that share a batch."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file

import zoo
from tests.support import checks
from tests.support.adapters import adapted
from tests.support.exact import assert_same_bits
from tests.support.families import MAIN_CASES, tiny
from tests.support.matrix import run
from tests.support.networks import network_of
from tests.support.tiny import Tiny, assert_close, random_prompts
from tests.training.support import ALL, SAMPLES, as_peft, mean_loss, train

IDS = random_prompts(23)[0]
_STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
_PATTERNS = {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {"v_proj": 9}, "use_rslora": True}
_SOME = {
    "target_modules": ["v_proj", "down_proj"],
    "layers_to_transform": [2],
    "modules_to_save": ["lm_head"],
}
_FOREIGN = ("internlm", "internlm2", "Yi", "baichuan")  # their references are Llamas, with other layers
_LESS = {  # PEFT cannot run the others
    "nemotron_h": {"target_modules": ["in_proj", "q_proj", "up_proj"]},
    "deepseek_v4": {"exclude_modules": ["o_a_proj"]},
}
_TRAINED = [
    ("llama", 1, 1, {}, _PATTERNS),
    ("llama/tied-biased", 4, 1, {}, {}),
    ("llama", 1, 2, {"dp": 2}, _SOME),
    ("gpt2", 2, 2, {}, {}),
    ("mixtral", 2, 1, {"dp": 2}, {}),
    ("qwen2_moe", 3, 1, {"expert_parallel": True}, _STACKS),
    ("gpt_oss", 2, 1, {}, _STACKS),
    ("deepseek_v3", 2, 2, {"exact": True}, {}),
    ("qwen3_next", 3, 1, {}, {}),
]


@pytest.mark.parametrize(
    ("case", "tp", "pp", "options", "settings"),
    [
        *(run(*arguments, quick=number % 2 == 1) for number, arguments in enumerate(_TRAINED)),
        *(
            run(case, 2, 2, {}, _LESS.get(case, {}), quick=False)
            for case in MAIN_CASES
            if case not in _FOREIGN
        ),
    ],
)
@pytest.mark.after_quick
def test_steps_and_the_saved_adapter_match_peft(case, tp, pp, options, settings, load, tmp_path):
    base = tiny(case)
    settings = ALL | settings
    model = load(base.folder, tp, pp, trainable=True, lora=settings, **options)
    model.save(tmp_path)
    fresh = get_peft_model(copy.deepcopy(base.model), LoraConfig(**settings))
    shapes = {name: weight.shape for name, weight in get_peft_model_state_dict(fresh).items()}
    assert {
        name: weight.shape for name, weight in load_file(tmp_path / "adapter_model.safetensors").items()
    } == shapes
    expected = as_peft(base, tmp_path)
    theirs = torch.optim.SGD(
        [weight for weight in expected.parameters() if weight.requires_grad], lr=0.3, momentum=0.5
    )
    ours = model.optimizer(torch.optim.SGD, lr=0.3, momentum=0.5)
    for step in range(3):
        loss = model.forward_backward(SAMPLES, microbatch_tokens=24, activation_checkpointing=step == 1)
        assert_close((loss, ours.step(max_grad_norm=1.0)), train(expected, theirs, SAMPLES, 1.0))
    model.save(tmp_path)
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), get_peft_model_state_dict(expected))
    reloaded = Tiny(tmp_path, as_peft(base, tmp_path))
    checks.check(model, reloaded)
    if "modules_to_save" not in settings:
        assert_close(model.logits([IDS], adapter=False)[0], base.logits(IDS))
        assert_close(model.evaluate(SAMPLES, adapter=False), mean_loss(base.model, SAMPLES).item())
    model.save(tmp_path / "merged", merge=True)
    for folder in tmp_path / "merged", tmp_path:
        assert_close(load(folder).logits([IDS])[0], reloaded.logits(IDS))


def test_a_family_that_transformers_lacks_learns_and_merges(load, tmp_path):
    model = load(tiny("internlm2").folder, 2, trainable=True, lora=ALL)
    optimizer = model.optimizer(lr=0.01)
    before = model.forward_backward(SAMPLES)
    optimizer.step()
    assert model.evaluate(SAMPLES) < before
    model.save(tmp_path)
    assert_close(load(tmp_path).logits([IDS]), model.logits([IDS]))


def test_a_run_resumes_at_another_layout_and_dropout_does_not_depend_on_recomputing(load, tmp_path):
    def steps(model, optimizer, count, **options):
        return [(model.forward_backward(SAMPLES, **options), optimizer.step()) for _ in range(count)]

    base = tiny("mixtral").folder
    model = load(base, 2, trainable=True, lora=ALL)
    optimizer = model.optimizer(lr=0.01)
    steps(model, optimizer, 2)
    model.save(tmp_path, optimizer=optimizer)
    resumed = load(tmp_path, 1, 2, dp=2, trainable=True, lora=tmp_path)
    assert_close(steps(resumed, resumed.optimizer(lr=0.01, resume=tmp_path), 2), steps(model, optimizer, 2))

    settings = ALL | {"lora_dropout": 0.3, "init_lora_weights": False}
    first, second = (load(tiny("llama").folder, 2, trainable=True, lora=settings) for _ in range(2))
    clean = first.evaluate(SAMPLES)
    dropped = steps(first, first.optimizer(), 2)
    assert_close(steps(second, second.optimizer(), 2, activation_checkpointing=True), dropped)
    assert abs(dropped[0][0] - clean) > 1e-3


def test_training_holds_the_factors_alone_and_the_plan_counts_them(load):
    model = load(tiny("llama").folder, trainable=True, lora=ALL)
    assert all(".adapter." in name for name, _ in network_of(model).named_parameters())
    parameter_count = sum(weight.numel() for weight in network_of(model).parameters())
    assert (
        zoo.plan(tiny("llama").folder, trainable=True, lora=ALL, device="cpu").ranks[0].state_bytes
        == 12 * parameter_count
    )
    name = "base_model.model.model.layers.1.self_attn.k_proj.lora_B.default.weight"
    model.update_weights({name: torch.ones(24, 3)})
    model.forward_backward(SAMPLES)
    assert model.get_weight(name).all() and model.get_gradient(name).any()
    assert model.get_gradient("model.norm.weight") is None
    assert not torch.equal(model.logits([IDS])[0], model.logits([IDS], adapter=False)[0])


def test_a_reward_model_trains_its_new_head_and_peft_loads_it(load, tmp_path):
    from transformers import AutoModelForSequenceClassification

    base = tiny("llama").folder
    model = load(base, 2, trainable=True, lora=ALL, new_head=1)
    optimizer = model.optimizer(lr=0.05)
    model.forward_backward([{"input_ids": IDS}], loss=lambda out, _: out.values[-1, 0])
    optimizer.step()
    model.save(tmp_path)
    theirs = PeftModel.from_pretrained(
        AutoModelForSequenceClassification.from_pretrained(base, num_labels=1), tmp_path
    )
    assert_close(model.score([IDS]), theirs(torch.tensor([IDS])).logits.detach())
    assert_close(load(base, lora=tmp_path).score([IDS]), model.score([IDS]))


@pytest.mark.parametrize(("case", "tp", "pp"), [("llama", 1, 1), ("mixtral", 2, 2), ("deepseek_v3", 2, 1)])
def test_adapters_share_a_batch_and_have_their_own_prefixes(case, tp, pp, load):
    base = tiny(case)
    wide = adapted(base, target_modules="all-linear")
    narrow = adapted(base, target_modules=["o_proj"], rank_pattern={"o_proj": 7})
    model = load(base.folder, tp, pp, chunk_tokens=16)
    model.add_adapter("gone", narrow.folder)
    model.generate([IDS], adapter="gone", max_tokens=2)
    model.remove_adapter("gone")
    references = {"wide": wide, False: base, "narrow": narrow}
    model.add_adapter("wide", wide.folder)
    model.add_adapter("narrow", narrow.folder)
    for reuses in False, True:
        before = model.stats()
        requests = {
            name: model.submit(IDS, adapter=name, max_tokens=20, ignore_eos=True) for name in references
        }
        for name, request in requests.items():
            output = request.result()
            expected = references[name].logits(IDS + output.token_ids)[len(IDS) - 1 : -1].log_softmax(-1)
            assert_close(torch.tensor(output.logprobs), expected.amax(-1))
        assert model.stats()["cached_tokens"] - before["cached_tokens"] == 3 * 16 * reuses
    assert_close(model.logits([IDS], adapter="wide")[0], wide.logits(IDS))
    assert model.adapters == ["wide", "narrow"]


@pytest.mark.slow
@pytest.mark.ci
def test_an_adapter_has_exact_bits_too(load):
    folder = adapted(tiny("mixtral"), target_modules="all-linear").folder
    base = tiny("mixtral").folder
    options = {"exact": True, "dtype": "bfloat16", "lora": folder}
    assert_same_bits(load(base, **options), load(base, 2, 2, trainable=True, **options), 1)


def test_what_cannot_be_followed_is_refused_by_name(load, tmp_path):
    base = tiny("llama")
    for settings, message in [
        ({"rank": 4}, "lora has rank"),
        ({"r": 0}, "positive"),
        ({"target_modules": ["nothing"]}, "nothing"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"modules_to_save": ["q_proj"], "target_modules": ["o_proj"]}, "needs.*k_proj"),
        ({"task_type": "SEQ_CLS"}, "CAUSAL_LM"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(base.folder, trainable=True, lora=ALL | settings)
    model = load(base.folder, trainable=True, lora=ALL)
    with pytest.raises(ValueError, match="holds a whole model"):
        model.save(base.folder)
    with pytest.raises(ValueError, match="no adapter 'other'"):
        model.generate([IDS], adapter="other")
    with pytest.raises(ValueError, match="whole tensors"):
        model.add_adapter("other", adapted(base, modules_to_save=["lm_head"]).folder)
    with pytest.raises(ValueError, match="merged or trained"):
        load(base.folder, trainable=True).logprobs([IDS], adapter=False)
    model.save(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base.folder
    )
