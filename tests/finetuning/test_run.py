"""`zoo train` and the examples, on a tiny model whose tokens are characters."""

import json
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import transformers

import zoo
from tests.finetuning.support import EXAMPLES, RECORDS, log, train, write
from tests.support.characters import chat, folder, ids, labelled
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.tiny import assert_close
from tests.training.support import mean_loss
from zoo.data.documents import PaddedSample
from zoo.data.records.omissions import Omissions


def test_the_loss_is_on_texts_and_on_the_assistants_turns(tmp_path):
    data = write(
        tmp_path / "data.jsonl", [{"text": "owl", "id": 1}, {"messages": chat("hi", "yo", "why", "so", "ok")}]
    )
    assert "--ignore trailing_messages" in train(data, tmp_path / "out")[2]
    status, out, err = train(data, tmp_path / "out", "--epochs", 5, "--ignore", "trailing_messages")
    assert status == 0 and "step 5/5" in err and "after 5 steps" in out
    samples = [labelled("⟦owl~⟧"), labelled("u:hi~a:⟦yo~⟧u:why~a:⟦so~⟧")]
    first, *_, last = log(tmp_path / "out")
    assert_close(first["loss"], mean_loss(tiny("llama").model, samples).item())
    assert (first["targets"], first["lr"], last["lr"]) == (9, 0.01, pytest.approx(0.002))
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert mean_loss(trained, samples) < last["loss"] < first["loss"] / 2
    assert trained.generation_config.eos_token_id == ids("~")


def test_show_marks_the_learnt_tokens_and_trains_nothing(tmp_path):
    data = write(tmp_path / "data.jsonl", [{"messages": chat("hi", "yo", "why", "so")}, *RECORDS])
    status, out, _ = train(data, tmp_path / "out", "--show", 2)
    first, shown, _, second, text, _ = out.splitlines()
    assert (shown, text) == ("u:hi~a:⟦yo~⟧u:why~a:⟦so~⟧", "t⟦he owl eats at 0~⟧")
    assert first.startswith(f"line 1 of {data}: 6 of 21 tokens") and second.startswith("line 2")
    assert status == 0 and not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:the gradients are not finite")
@pytest.mark.parametrize("steps", [1, 2, 4, 400])
def test_a_run_that_diverges_fails_early_and_saves_nothing(tmp_path, steps):
    data = write(tmp_path / "data.jsonl", RECORDS)
    output = tmp_path / "out"
    status, out, err = train(data, output, "--lr", "1e30", "--steps", steps)
    assert status == 1 and not out and "diverged" in err and len(log(output)) == min(steps, 4)
    assert not (output / "config.json").exists()
    assert train(data, output)[0] == 0  # what it left is no obstacle


def test_a_lone_skipped_step_is_no_failure(tmp_path):
    real = zoo.Model.forward_backward
    scales = iter([1, 1, 1e300])

    def overflowing(model, samples, **options):
        return real(model, samples, scale=next(scales, 1), **options)

    with mock.patch.object(zoo.Model, "forward_backward", overflowing), pytest.warns(RuntimeWarning):
        status, out, _ = train(write(tmp_path / "data.jsonl", RECORDS), tmp_path / "out", "--steps", 3)
    assert status == 0 and "after 3 steps, of which 1 were skipped" in out


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "train.json", "losses.jsonl"],
)
def test_files_of_others_in_the_output_are_not_written_over(tmp_path, name):
    data = write(tmp_path / "data.jsonl", RECORDS)
    taken = write(tmp_path / name, RECORDS)
    for options in ([], ["--resume"]):
        status, _, err = train(data, tmp_path, *options)
        assert status == 1 and f"already holds {name}" in err
    assert "is a file" in train(data, taken)[2] and taken.read_text() == data.read_text()


def test_resuming_needs_the_model_that_the_run_began_with(tmp_path):
    data = write(tmp_path / "data.jsonl", RECORDS)
    output = tmp_path / "out"
    assert train(data, output)[0] == 0
    moved = shutil.copytree(folder(), tmp_path / "moved")
    tuned = shutil.copytree(folder(), tmp_path / "tuned")
    shutil.copy(output / "model.safetensors", tuned)

    def status(model):
        return run_zoo("train", model, data, "--output", output, "--resume", "--device", "cpu")[0]

    assert [status(model) for model in (moved, output, tuned, tmp_path / "absent")] == [0, 0, 1, 1]
    settings = json.loads((output / "train.json").read_text())
    write(output / "train.json", [{key: settings[key] for key in settings if not key.startswith("model")}])
    assert [status(model) for model in (moved, tiny("gpt2").folder, output)] == [1, 1, 0]
    assert f"name {output} itself as MODEL" in train(data, output, "--resume")[2]


@pytest.mark.parametrize("record", [{"text": "owl"}, {"prompt": "an ", "chosen": "owl", "rejected": "eel"}])
def test_a_record_is_parsed_and_checked_once_however_many_steps_use_it(tmp_path, record):
    with (
        mock.patch.object(
            Omissions, "kept_fields", autospec=True, side_effect=Omissions.kept_fields
        ) as parse,
        mock.patch("zoo.data.samples.PaddedSample", wraps=PaddedSample) as check,
    ):
        assert train(write(tmp_path / "data.jsonl", [record]), tmp_path / "out", "--epochs", 3)[0] == 0
    assert parse.call_count == 1
    assert check.call_count == (2 if "chosen" in record else 1)


def test_an_interrupted_run_resumes_as_the_unbroken_one(tmp_path):
    data = write(tmp_path / "data.jsonl", RECORDS)
    output = tmp_path / "broken"
    options = ["--epochs", 3, "--batch-size", 3, "--warmup", 2, "--save-every", 3, "--dtype", "bfloat16"]
    assert train(data, tmp_path / "unbroken", *options, "--resume")[0] == 0
    real = zoo.Model.forward_backward

    def four_steps(model, *arguments, **keywords):
        if len(log(output)) == 4:
            raise KeyboardInterrupt
        return real(model, *arguments, **keywords)

    with mock.patch.object(zoo.Model, "forward_backward", four_steps):
        assert train(data, output, *options)[0] == 130
    assert "pass --resume" in train(data, output, *options)[2]
    assert "has batch_size 3, so cannot go on with 2" in train(data, output, "--resume", "--batch-size", 2)[2]
    assert "data_digest" in train(write(tmp_path / "other", RECORDS[1:]), output, *options, "--resume")[2]
    status, _, err = train(data, output, *options[:-2], "--resume")
    assert status == 0 and err.startswith("step 4/6")
    assert log(output) == log(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("line", "message"), [({"txt": "hi"}, 'needs a "text"'), ({"text": "a" * 200}, "201 tokens, past the")]
)
def test_a_bad_record_is_reported_with_its_line_before_training(tmp_path, line, message):
    data = write(tmp_path / "data.jsonl", [*RECORDS, line])
    status, _, err = train(data, tmp_path / "out")
    assert status == 1 and f"line 5 of {data}" in err and message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "options", "measure", "direction"),
    [
        ("finetune", ["--tp", "2", "--lr", "1e-2"], "loss", -1),
        ("reward_model", ["--pp", "2", "--lr", "1e-3"], "loss", -1),
        ("grpo", ["--lr", "1e-2"], "reward", 1),  # two replicas
    ],
)
def test_the_examples_learn_under_torchrun(tmp_path, example, options, measure, direction):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    program = [EXAMPLES / f"{example}.py", "--model", folder(), "--steps", "10", *options]
    printed = subprocess.check_output([*torchrun, *rendezvous, *program], cwd=tmp_path, text=True)
    values = [float(value) for value in re.findall(rf"^step \d+  {measure} (\S+)", printed, re.MULTILINE)]
    assert len(values) == 10 and direction * (values[-1] - values[0]) > values[0] / 3
    assert printed.count("importance ratio 1.0 to 1.0 ") == (10 if example == "grpo" else 0)


@pytest.mark.parametrize("lora", [[], pytest.param(["--lora", 2], marks=pytest.mark.slow)], ids=str)
def test_a_run_resumes_at_another_cut_and_schedule(tmp_path, load, monkeypatch, lora):
    monkeypatch.setattr("zoo.finetuning.run.load", load)
    data = write(tmp_path / "data.jsonl", RECORDS)
    options = [
        "--batch-size",
        3,
        "--microbatch-tokens",
        32,
        "--save-every",
        1,
        "--steps",
        3,
        "--resume",
        *lora,
    ]
    assert train(data, tmp_path / "unbroken", *options)[0] == 0
    real = zoo.Model.forward_backward
    output = tmp_path / "moved"
    depth = zoo.plan(folder()).layers[0]
    cuts = [["--layers", f"0,{depth}"], ["--pipeline", "zero-bubble"], ["--layers", f"{depth},0"]]
    for steps_done, cut in enumerate(cuts):

        def one_step(model, *arguments, steps_done=steps_done, **keywords):
            if len(log(output)) > steps_done:
                raise KeyboardInterrupt
            return real(model, *arguments, **keywords)

        with mock.patch.object(zoo.Model, "forward_backward", one_step):
            train(data, output, *options, "--pp", 2, *cut)
        assert len(log(output)) == steps_done + 1
    assert_close(log(output), log(tmp_path / "unbroken"))
