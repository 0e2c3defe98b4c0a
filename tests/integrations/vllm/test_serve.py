"""What `zoo serve` does before vLLM starts. These tests need no vLLM."""

import asyncio
import json
import os
import pkgutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from parallel.partition import Heads
from tests.support.tiny import new_folder
from zoo.cli import app, serve, serve_vllm
from zoo.integrations.vllm.checkpoint import even_tps
from zoo.integrations.vllm.guard import ACCESS


def folder_with(**fields):
    sizes = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 4}
    folder = new_folder()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | fields))
    return folder


def zoo(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def started(monkeypatch):
    """Gives the arguments and the environment that vLLM would have been started with."""
    calls = []
    monkeypatch.setattr(serve_vllm, "find_spec", lambda name: True)
    monkeypatch.setattr(os, "execve", lambda program, *rest: calls.append(rest))
    for name in "VLLM_HOST_IP", "ZOO_API_KEY", "VLLM_API_KEY":
        monkeypatch.delenv(name, raising=False)
    return calls.pop


def test_without_vllm_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(serve_vllm, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match=r"needs vLLM.*pip install '\.\[vllm\]'"):
        zoo("serve", folder_with(), "--engine=vllm")


@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        (["--tp=2"], "It takes tp=1, 3, 9, with pp up to 4. On 2 ranks, use tp=1 pp=2$"),
        (["--tp=2", "--pp=3"], "On 6 ranks, use tp=3 pp=2$"),
        (["--pp=5"], "tp=1 pp=5. It takes tp=1, 3, 9, with pp up to 4$"),
        (["--tp=0"], "tp must be a whole number"),
    ],
)
def test_a_layout_that_vllm_refuses_gets_those_that_work(layout, advice):
    with pytest.raises(ValueError, match=advice):
        zoo("serve", folder_with(), "--engine=vllm", *layout)


@pytest.mark.parametrize(("query", "kv"), [(9, 3), (6, 3), (12, 12), (32, 8), (14, 2), (24, 6), (8, 1)])
def test_the_layouts_named_are_those_that_give_all_ranks_equal_shares(query, kv):
    heads = Heads(query, kv, 8)
    shares = {
        tp: {tuple(map(len, heads.shard(tp, rank))) for rank in range(tp)} for tp in range(1, query + 1)
    }
    assert even_tps(heads) == [tp for tp, sizes in shares.items() if len(sizes) == 1]


def test_a_bare_architecture_is_refused():
    with pytest.raises(ValueError, match="'llama' only names an architecture"):
        zoo("serve", "llama", "--engine=vllm")


def test_the_server_is_on_loopback_unless_asked(started):
    zoo("serve", folder_with(), "--engine=vllm", "--tp=3", "--port=9000")
    arguments, environment = started()
    assert {"--config-format=zoo", "--tensor-parallel-size=3", "--host=127.0.0.1", "--port=9000"} < set(
        arguments
    )
    assert environment["VLLM_HOST_IP"] == "127.0.0.1"
    zoo("serve", folder_with(), "--engine=vllm", "--host=0.0.0.0", "--no-key")
    assert "--host=0.0.0.0" in started()[0]


def guarded_status(monkeypatch, started, path, **headers):
    """What the middleware that vLLM was told to load answers, in front of an app that answers 200."""
    arguments, environment = started
    (named,) = [each.partition("=")[2] for each in arguments if each.startswith("--middleware=")]
    monkeypatch.setenv(ACCESS, environment[ACCESS])
    sent = []

    async def send(message):
        sent.append(message)

    async def inner(scope, receive, send):
        await send({"status": 200})

    encoded = [(name.encode(), value.encode()) for name, value in ({"host": "localhost"} | headers).items()]
    scope = {"type": "http", "method": "POST", "path": path, "headers": encoded}
    asyncio.run(pkgutil.resolve_name(named)(app=inner)(scope, None, send))
    return sent[0]["status"]


def test_vllm_is_held_to_the_same_rules_of_access(started, monkeypatch):
    for public in ["--engine=vllm", "--host=0.0.0.0"], ["--", "--host", "0.0.0.0"], ["--", "--ho=::"]:
        with pytest.raises(ValueError, match="has no key.*--no-key"):
            zoo("serve", "never/looked-up", *public)

    zoo("serve", folder_with(), "--engine=vllm", "--allow-host=llm.test")
    keyless = started()
    for host, status in {"localhost:8000": 200, "llm.test": 200, "other.test": 403}.items():
        assert guarded_status(monkeypatch, keyless, "/v1/completions", host=host) == status

    zoo("serve", folder_with(), "--host=0.0.0.0", "--", "--api-key", "one", "two")
    keyed = started()
    assert guarded_status(monkeypatch, keyed, "/invocations") == 401
    assert (
        guarded_status(monkeypatch, keyed, "/invocations", authorization="Bearer two", host="a.test") == 200
    )
    assert guarded_status(monkeypatch, keyed, "/health") == 200


@pytest.mark.parametrize("fields", [{}, {"model_type": "lfm2", "full_attn_idxs": [1]}])
def test_vllm_runs_a_checkpoint_in_its_own_dtype(started, fields):
    for stored, given, expected in ("float32", "auto", "float32"), ("float32", "bf16", "bfloat16"):
        zoo("serve", folder_with(dtype=stored, **fields), "--engine=vllm", f"--dtype={given}")
        assert f"--dtype={expected}" in started()[0]


def test_a_family_that_the_plugin_cannot_run_gets_vllms_own_definition(started):
    result = CliRunner().invoke(
        app, ["serve", str(folder_with(model_type="lfm2", full_attn_idxs=[1])), "--engine=vllm"]
    )
    assert "Engine: vllm, on its own definition, since Lfm2ForCausalLM needs a state" in result.output
    assert "--config-format=zoo" in started()[0]


def test_other_options_and_a_users_files_reach_vllm(started, tmp_path):
    (tmp_path / "family.py").touch()
    zoo("--define", tmp_path / "family.py", "serve", folder_with(), "--", "--max-model-len", "64")
    arguments, environment = started()
    assert arguments[-2:] == ["--max-model-len", "64"]
    assert environment["ZOO_DEFINE"] == str(tmp_path / "family.py")


def test_the_engine_is_zoo_unless_vllm_is_asked_for_and_the_first_line_says_which(started, monkeypatch):
    ours = []
    monkeypatch.setattr(serve, "_run_zoo", lambda *arguments: ours.append(arguments))
    monkeypatch.setenv("ZOO_API_KEY", "secret")
    assert zoo("serve", folder_with(), "--engine=vllm") == "Engine: vllm\n"
    assert started()[1]["VLLM_API_KEY"] == "secret"
    assert zoo("serve", folder_with()) == "Engine: zoo\n"
    assert zoo("serve", folder_with(), "--engine=zoo") == "Engine: zoo\n"
    assert zoo("serve", folder_with(), "--draft=ngram", "--expert-parallel") == "Engine: zoo\n"
    _, loading, _, serving, _ = ours[-1]
    assert (loading["draft"], loading["expert_parallel"], serving["api_key"]) == ("ngram", True, "secret")
    assert len(ours) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tp=2", "--", "--api-key", "secret"], "vLLM cannot split"),
        (["--engine=zoo", "--", "--api-key", "secret"], "--api-key is not an option of zoo's engine"),
        (["--engine=vllm", "--draft=ngram"], "--draft is not an option of vLLM's engine"),
        (["second/model"], "'second/model' is an argument too many"),
        (["--engine=other"], "--engine must be one of"),
    ],
)
def test_no_option_is_dropped_for_want_of_its_engine(started, arguments, message):
    with pytest.raises(ValueError, match=message):
        zoo("serve", folder_with(), *arguments)


def test_the_entry_points_module_imports_nothing_heavy():
    program = "import sys, zoo.integrations.vllm; print({'torch', 'vllm', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
