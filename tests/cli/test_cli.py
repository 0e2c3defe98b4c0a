import importlib.metadata
import io
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import characters
from tests.support.command import run_zoo
from tests.support.encoders import old_folder
from tests.support.families import tiny
from tests.support.hub import SMOL
from zoo.cli import COMMANDS
from zoo.core.checks import as_dtype
from zoo.models import registry

LLAMA_405B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "num_hidden_layers": 126,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
FAULTY = """
import zoo
from zoo.models.llama import Llama

@zoo.register("LlamaForCausalLM", model_type="llama")
class Faulty(Llama):
    def attention(self, at, index, **parts):
        return super().attention(at, index, **parts, **({"scale": 0.3} if index == 1 else {}))
"""


def test_help_does_not_wait_for_torch():
    check = f"""
import sys, zoo.cli
for command in ([], *([name] for name in {list(COMMANDS)})):
    zoo.cli.app([*command, "--help"], standalone_mode=False)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", check], text=True)
    assert printed.count("Usage:") == len(COMMANDS) + 1
    assert "list[" not in printed and not re.search(r"[a-z]\.\.\.$|\.\.\.\]?\.\.\.", printed, re.MULTILINE)


def test_the_version_is_the_packages():
    assert run_zoo("--version") == (0, f"zoo {importlib.metadata.version('zoo')}\n", "")


def test_dtypes_have_their_short_names_too():
    def plan(dtype):
        return run_zoo("plan", tiny("llama").folder, "--dtype", dtype, "--json")

    assert plan("fp32") == plan("float32") != plan("BF16") == plan("bfloat16")
    assert list(map(as_dtype, ["fp16", "half", "float"])) == [torch.float16, torch.float16, torch.float32]


def test_an_unknown_architecture_is_told_how_to_add_one_and_offered_only_like_names():
    advice = registry.nearest("WalrusForCausalLM")
    assert "--define" in advice and "adding-a-family.md" in advice and "Similar" not in advice
    assert "llama" in registry.nearest("LamaForCausalLM").lower()


@pytest.mark.parametrize("command", ["generate", "chat", "calibrate"])
def test_a_model_that_writes_no_text_is_told_so_in_the_commands_words(command, tmp_path):
    arguments = [__file__, "-o", tmp_path / "scales.json"] if command == "calibrate" else ["a"]
    status, _, complaint = run_zoo(command, old_folder(), *arguments)
    assert status == 1 and "`zoo embed` runs it" in complaint


def test_calibration_writes_over_neither_its_input_nor_a_model(tmp_path):
    text, config = tmp_path / "sample.txt", tmp_path / "config.json"
    text.write_text("tides")
    config.write_text("{}")
    (tmp_path / "link").symlink_to(text)
    for output, cause in [
        (text, "the input"),
        (tmp_path / "link", "the input"),
        (config, "a file of a model"),
    ]:
        assert f"is {cause}" in run_zoo("calibrate", tmp_path, text, "-o", output)[2]
    assert (text.read_text(), config.read_text()) == ("tides", "{}")


@pytest.mark.hub
def test_the_main_job_runs_from_any_folder(tmp_path):
    command = ["generate", SMOL, "Tides are caused by", "--tp", "2", "--pp", "2", "--max-tokens", "6"]
    printed = subprocess.check_output([sys.executable, "-m", "zoo", *command], cwd=tmp_path, text=True)
    assert printed == " the gravitational pull of the moon\n"


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.hub
def test_a_chat_remembers_its_earlier_turns(load, monkeypatch):
    model, messages = load(SMOL), []
    for text in ("My name is Zelda.", "What is my name?"):
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": model.chat(messages, max_tokens=8)[0].text})
    monkeypatch.setattr("sys.stdin", io.StringIO("My name is Zelda.\n\nWhat is my name?\n"))
    replies = "".join(f"{message['content']}\n" for message in messages[1::2])
    assert run_zoo("chat", SMOL, "--max-tokens", 8) == (0, replies, "")


@pytest.mark.hub
def test_calibrated_scales_serve_generation(tmp_path):
    text, scales = tmp_path / "sample.txt", tmp_path / "scales.json"
    text.write_text("The moon pulls on the sea.\r\n" * 9, encoding="utf-8-sig")
    assert run_zoo("calibrate", SMOL, text, "-o", scales)[0] == 0
    fp8 = ["--kv-cache-dtype", "fp8", "--kv-scales", scales]
    assert run_zoo("generate", SMOL, "Tides are caused by", "--max-tokens", 3, *fp8) == (
        0,
        " the gravitational pull\n",
        "",
    )


def test_a_model_may_lie_in_a_subfolder(tmp_path):
    folder = characters.folder()
    shutil.copytree(folder, tmp_path / "repo/inner")
    (data := tmp_path / "data.jsonl").write_text('{"text": "owl"}')
    for command, *arguments in [
        ("generate", "a", "--max-tokens", 3),
        ("chat", "a", "--max-tokens", 3),
        ("embed", "a"),
        ("plan",),
        ("verify",),
        ("calibrate", data, "-o", tmp_path / "scales.json"),
        ("train", data, "--output", tmp_path / "out", "--resume"),
    ]:
        found = run_zoo(command, tmp_path / "repo", *arguments, "--subfolder", "inner")[:2]
        assert found[0] == 0 and found == run_zoo(command, folder, *arguments)[:2], command


def test_list_shows_every_name():
    status, printed, _ = run_zoo("list")
    assert status == 0 and set(registry.architectures()) <= set(printed.replace(",", " ").split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate"], "MODEL"),
        (["generat"], "generate"),
        (["generate", "./absent", "hello"], "no folder"),
        (["generate", "llama", "hello", "--tp", "two"], "--tp"),
        (["generate", "llama", "hello", "--tp", "99"], "tp=99"),
        (["plan", "llama", "--memory", "80"], "80GB"),
        (["plan", "llama", "--tp", "99"], "tp=99"),
        (["plan", "llama", "--tp", "2", "--gpus", "3"], "--gpus 3 is not a multiple of tp=2"),
        (["calibrate", "llama", "absent.txt"], "absent.txt"),
        (["verify", "llama"], "needs a checkpoint"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause):
    status, printed, complaint = run_zoo(*arguments)
    assert status and not printed and complaint.count("\n") == 1 and cause in complaint


def test_verify_passes_a_sound_family_and_names_the_layer_of_a_planted_fault(tmp_path, monkeypatch):
    status, printed, _ = run_zoo("verify", tiny("opt/post-norm-projected").folder)
    assert status == 0 and "Everything matches" in printed
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    (tmp_path / "faulty.py").write_text(FAULTY)
    status, printed, _ = run_zoo(
        "--define", tmp_path / "faulty.py", "verify", tiny("llama").folder, "--tp", 2, "--pp", 2
    )
    assert status == 1 and "first difference is in layer 1:" in printed


def test_plan_lays_out_a_405b_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_405B))
    answer = json.loads(run_zoo("plan", tmp_path, "--gpus", 16, "--memory", "80GB", "--json")[1])
    assert answer["recommended"] == {"tp": 8, "cp": 1, "pp": 2, "dp": 1, "expert_parallel": 1}
    whole = next(layout for layout in answer["layouts"] if layout["dp"] == 16)
    assert not whole["fits"] and whole["ranks"][0]["weight_bytes"] == 2 * 405_853_388_800
    table = run_zoo("plan", tmp_path, "--gpus", 8)[1]
    assert "█" in table and "no layout fits; tp=8, pp=2 would" in table.splitlines()[0]
    table = run_zoo("plan", tmp_path, "--gpus", 16, "--tp", 8)[1]
    assert re.findall(r"tp=\d+ pp=\d+ dp=\d+", table) == ["tp=8 pp=2 dp=1"] * 2 + ["tp=8 pp=1 dp=2"]
    assert run_zoo("plan", tmp_path, "--tp", 8, "--pp", 2)[1].startswith("Recommended: tp=8 pp=2 dp=1")
