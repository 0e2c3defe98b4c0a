"""Records the runs and models that a release stores: `python -m tests.released.record_runs NAME SCRATCH`.

Run it on that release. The runs note where their base was, so SCRATCH should be a path that tells nothing of
your machine. The folder NAME beside this file is never changed afterwards.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import zoo
from tests.support.command import run_zoo

WORDS = ["end", "user", "assistant", "system", "tools", *"123456789"]
TEMPLATE = (
    "{% if tools %}tools {% endif %}"
    "{% for message in messages %}{{ message.role }} {{ message.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
PROMPT = "3 1 4 1 5 9 2 6"
PAIRS = [("3 1 4", "1 5 9"), ("2 7", "1 8 2 8"), ("1 4 1", "4 2"), ("5 7 7", "2 1 5 6")]
TRAINING = ["--batch-size", "2", "--lr", "0.01", "--device", "cpu"]
# Each run's data and options.
RUNS = {
    "lora": ["chats.jsonl", "--lora", "2"],
    "dpo": ["preferences.jsonl"],
    "float16": ["chats.jsonl", "--dtype", "float16"],
}
MODELS = ("base", "dpo", "int4", "int8", "interrupted")


def train(folder, run, *more):
    """Runs `zoo train` into one of the folder's runs. Returns its log."""
    data, *options = RUNS[run]
    arguments = [folder / "base", folder / data, "--output", folder / run, *options, *TRAINING, *more]
    status, _, complaint = run_zoo("train", *arguments)
    assert status == 0, complaint
    return [json.loads(line) for line in (folder / run / "losses.jsonl").read_text().splitlines()]


def results(folder, load):
    """What the stored models give."""
    outputs = {}
    for name in MODELS:
        with load(folder / name, device="cpu", dtype="float32") as model:
            outputs[name] = model.logprobs(PROMPT)[0].tolist()
    with load(folder / "base", adapter=folder / "lora", device="cpu") as model:
        outputs["lora"] = model.logprobs(PROMPT)[0].tolist()
    with load(folder / "value", device="cpu") as model:
        outputs["value"] = model.score(PROMPT)[0].tolist()
    return outputs


def _write_model(folder, seed=0, **sizes):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    config = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"vocab_size": len(WORDS), "eos_token_id": 0, **sizes}
    with zoo.load("llama", config=config, device="cpu", seed=seed) as model:
        model.save(folder)
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def _write_data(folder):
    chats, preferences = [], []
    for question, answer in PAIRS:
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        chats.append({"messages": messages, "system": "9", "tools": [{"name": "add"}]})
        preferences.append({"prompt": question, "chosen": f" {answer}", "rejected": " 9 9"})
    for name, records in {"chats.jsonl": chats, "preferences.jsonl": preferences}.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))


def _write_interrupted_save(folder):
    """A save over another model that ends after its files became the folder's, but before any was moved."""
    _write_model(folder / "interrupted", seed=1)
    rename = os.replace

    def rename_until_switching(source, target):
        if ".zoo-switching" in str(source):
            raise OSError("the save ends here")
        rename(source, target)

    with zoo.load(folder / "base", device="cpu") as model, mock.patch("os.replace", rename_until_switching):
        try:
            model.save(folder / "interrupted")
        except OSError:
            return
    raise AssertionError("the save was not interrupted")


def _store(folder):
    _write_model(folder / "base")
    _write_data(folder)
    for run in RUNS:
        train(folder, run, "--steps", 2)
        shutil.rmtree(folder / run / "tensorboard", ignore_errors=True)
    _write_model(folder / "wide", hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    for scheme in ("int4", "int8"):
        assert run_zoo("export", folder / "wide", folder / scheme, "--quantize", scheme)[0] == 0
    shutil.rmtree(folder / "wide")
    with zoo.load(folder / "base", new_head=2, device="cpu") as model:
        model.save(folder / "value")
    _write_interrupted_save(folder)


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1])
    scratch = Path(sys.argv[2])
    scratch.mkdir()
    _store(scratch)
    shutil.copytree(scratch, target)
    recorded = {"models": results(scratch, zoo.load)}
    # The fourth step's loss depends on the update of the third, and so on the optimizer's stored state.
    recorded["resumed"] = {run: train(scratch, run, "--steps", 4, "--resume") for run in RUNS}
    (target / "runs.json").write_text(json.dumps(recorded) + "\n")
    shutil.rmtree(scratch)
