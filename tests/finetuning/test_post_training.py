"""Distillation, outputs, and `zoo train` with a LoRA, an evaluation file and preferences."""

import json
import math
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.finetuning.support import EXAMPLES, RECORDS, log, train, write
from tests.support.characters import chat, folder, labelled
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.tiny import assert_close, random_prompts
from tests.training.support import assert_gradients, gradients, mean_loss, reference
from zoo.data.records.preferences import is_preference, parse_preference
from zoo.finetuning.dpo import DpoObjective

PAIRS = [
    {"prompt": f"the {animal} says", "chosen": f" {good}", "rejected": f" {bad}"}
    for animal, good, bad in [("owl", "hoo", "moo moo"), ("cow", "moo", "hi"), ("cat", "meow", "no")]
]


def distillation(out, sample):
    weights = torch.linspace(1, 2, out.target_logprobs.shape[1])
    loss = out.logprobs.sum() - (out.target_logprobs * weights).sum()
    return loss, {"seen": out.target_logprobs, "one": 1}


@pytest.mark.parametrize(
    ("case", "tp", "options"), [("llama", 1, {}), ("gemma2", 3, {}), ("llama", 2, {"exact": True, "dp": 2})]
)
@pytest.mark.after_quick
def test_target_ids_give_differentiable_logprobs_and_outputs_keep_their_order(case, tp, options, load):
    prompts = random_prompts(9, 2, 14, 5)
    targets = [
        torch.tensor(random_prompts(*[1 + k] * (len(ids) - 1), seed=k)) for k, ids in enumerate(prompts)
    ]
    model = load(tiny(case).folder, tp, trainable=True, **options)
    expected = reference(case)
    samples = [{"input_ids": ids, "target_ids": wanted} for ids, wanted in zip(prompts, targets, strict=True)]
    model.forward_backward(samples, loss=distillation, temperature=0.8, microbatch_tokens=16, scale=0.1)
    for ids, wanted, output in zip(prompts, targets, model.outputs, strict=True):
        logprobs = (expected(torch.tensor([ids])).logits[0, :-1] / 0.8).log_softmax(-1)
        out = SimpleNamespace(
            target_logprobs=logprobs.gather(1, wanted), logprobs=logprobs[range(len(wanted)), ids[1:]]
        )
        (0.1 * distillation(out, None)[0]).backward()
        assert_close(output, {"seen": out.target_logprobs.detach()})
    assert model.metrics == {"one": 4}
    assert_gradients(model, gradients(expected, case))
    for wrong, message in (
        ([[1]], r"shape \[8, k\]"),
        ([[101]] * 8, "target id 101"),
        ([[0.5]] * 8, "token ids"),
    ):
        with pytest.raises(ValueError, match=message):
            model.forward_backward([{"input_ids": prompts[0], "target_ids": wrong}], loss=distillation)


def test_a_lora_run_evaluates_resumes_and_saves_an_adapter(tmp_path, load):
    data = write(tmp_path / "data.jsonl", RECORDS)
    eval_data = write(tmp_path / "held.jsonl", [{"text": "an owl"}])
    options = ["--lora", "--eval", eval_data, "--eval-every", 2, "--batch-size", 2, "--warmup", 9]
    assert train(data, tmp_path / "whole", *options, "--steps", 5)[0] == 0
    assert train(data, tmp_path / "parts", *options, "--steps", 2)[0] == 0
    assert "has lora" in train(data, tmp_path / "parts", "--resume", "--batch-size", 2)[2]
    assert train(data, tmp_path / "parts", *options, "--steps", 5, "--resume")[0] == 0
    entries = log(tmp_path / "whole")
    assert_close(log(tmp_path / "parts"), entries)
    assert [entry["step"] for entry in entries if "eval_loss" in entry] == [2, 4, 5]
    assert json.loads((tmp_path / "whole/adapter_config.json").read_text())["r"] == 16
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert_close(entries[-1]["eval_loss"], mean_loss(trained, [labelled("⟦an owl~⟧")]).item())


def test_a_plan_with_lora_has_state_for_the_adapter_alone():
    whole, small, large = (
        json.loads(run_zoo("plan", folder(), "--json", *options)[1])["layouts"][0]["ranks"][0]["state_bytes"]
        for options in (["--train"], ["--lora", 2], ["--lora"])
    )
    assert 8 * small == large < whole


@pytest.mark.parametrize("options", [[], ["--lora", 4]])
def test_dpo_learns_the_preference_and_resumes_with_its_first_reference(tmp_path, options):
    data = write(tmp_path / "data.jsonl", PAIRS)
    options = [*options, "--warmup", 5, "--eval", tmp_path / "data.jsonl"]
    assert train(data, tmp_path / "whole", *options, "--steps", 4)[0] == 0
    first, *_, last = log(tmp_path / "whole")
    assert first["loss"] == pytest.approx(math.log(2)) and last["eval_loss"] < last["loss"] < 0.6
    assert last["accuracy"] == pytest.approx(1) and last["reward_chosen"] > last["reward_rejected"]
    train(data, tmp_path / "parts", *options, "--steps", 2)
    assert train(data, tmp_path / "parts", *options, "--steps", 4, "--resume")[0] == 0
    assert_close(log(tmp_path / "parts")[-1], last)


def test_every_form_of_a_preference_gives_the_same_samples(load):
    model = load(folder())
    asked, good = chat("hi", "yo")
    _, bad = chat("hi", "no")
    shared = [{"from": "human", "value": "hi"}]
    for record in [
        {"prompt": [asked], "chosen": [good], "rejected": [bad]},
        {"chosen": [asked, good], "rejected": [asked, bad]},
        {"prompt": "hi", "chosen": [asked, good], "rejected": [asked, bad], "id": 3},
        {"prompt": "hi", "chosen": [good], "rejected": [bad]},
        {"prompt": "hi", "chosen": good, "rejected": bad},
        {"instruction": "hi", "input": "", "chosen": "yo", "rejected": "no"},
        {
            "conversations": shared,
            "chosen": {"from": "gpt", "value": "yo"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ]:
        assert is_preference(record)
        assert model.samples(parse_preference(record, "it")) == [
            labelled("u:hi~a:⟦yo~⟧"),
            labelled("u:hi~a:⟦no~⟧"),
        ]
    assert model.samples(parse_preference({"chosen": "a b", "rejected": "a c"}, "it")) == [
        labelled("a⟦ b~⟧"),
        labelled("a⟦ c~⟧"),
    ]
    system = {"role": "system", "content": "be"}
    for record, shown in [
        ({"prompt": "hi", "chosen": [system, good], "rejected": [system, bad]}, "s:be~u:hi~a:⟦yo~⟧"),
        ({"messages": [asked], "chosen": "yo", "rejected": "yes"}, "u:hi~a:⟦yo~⟧"),
        ({"messages": [asked], "chosen": [good], "rejected": [bad]}, "u:hi~a:⟦yo~⟧"),
        ({"chosen": "a bc", "rejected": "a bd"}, "a⟦ bc~⟧"),
    ]:
        assert model.samples(parse_preference(record, "it"))[0] == labelled(shown)
    other_prompt = {"prompt": "ho", "chosen": [asked, good], "rejected": [asked, bad]}
    objective = DpoObjective({"it": other_prompt | {"images": ["a.png"]}}, 0.1, ignore=("prompt", "images"))
    objective.tokenize(model)
    assert objective.samples[0][1] == labelled("u:hi~a:⟦no~⟧") | {"is_chosen": False}
    for record, message in [
        (other_prompt, "--ignore prompt"),
        (PAIRS[0] | {"system": "be", "weight": 2, "label": False}, "system --ignore weight --ignore label"),
        ({"question": "hi", "chosen": "I do", "rejected": "I can't"}, "--ignore question"),
        ({"chosen": [asked, good], "rejected": chat("ho", "no")}, "do not answer the same prompt"),
        ({"prompt": "a", "chosen": "b"}, 'no "rejected"'),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "rejects the answer"),
        ({"prompt": [asked], "chosen": "b", "rejected": "c"}, "must all be"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_preference(record, "it")


@pytest.mark.slow
def test_dpo_has_the_losses_of_trl_and_logs_to_tensorboard(tmp_path):
    from datasets import Dataset
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from trl import DPOConfig, DPOTrainer

    data = write(tmp_path / "data.jsonl", PAIRS)
    assert train(data, tmp_path / "ours", "--steps", 3, "--beta", 0.05)[0] == 0
    settings = {
        "max_steps": 3,
        "learning_rate": 0.01,
        "beta": 0.05,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    config = DPOConfig(str(tmp_path / "theirs"), use_cpu=True, bf16=False, **settings)
    trainer = DPOTrainer(str(folder()), args=config, train_dataset=Dataset.from_list(PAIRS))
    trainer.train()
    ours = [entry["loss"] for entry in log(tmp_path / "ours")]
    assert_close(ours, [entry["loss"] for entry in trainer.state.log_history[:3]])
    events = EventAccumulator(str(tmp_path / "ours/tensorboard")).Reload()
    assert_close([event.value for event in events.Scalars("loss")], ours)


@pytest.mark.slow
def test_trls_grpo_learns_from_our_rollouts(tmp_path):
    program = [sys.executable, EXAMPLES / "trl_grpo.py", "--model", folder(), "--tp", "2", "--lr", "0.01"]
    printed = subprocess.check_output(program, cwd=tmp_path, text=True)
    first, *_, last = map(float, re.findall(r"^step \d+  reward (\S+)", printed, re.MULTILINE))
    assert last > first + 0.3
