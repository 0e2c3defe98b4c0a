"""Who may use a server, and which servers may start. None of these listens anywhere but on loopback."""

import json
import shutil

import pytest
import transformers

import zoo
from tests.server.support import call, serving
from tests.support.chatting import chat_model
from tests.support.command import run_zoo
from tests.support.encoders import encoder, with_tokenizer
from zoo.server import server as lifecycle

PUBLIC = ["0.0.0.0", "::", "192.0.2.1"]


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """The addresses that servers have asked for. Each gets loopback instead."""
    found, listen = [], lifecycle.listen
    monkeypatch.setattr(
        lifecycle, "listen", lambda host, port: found.append(host) or listen("127.0.0.1", port)
    )
    for name in "ZOO_API_KEY", "VLLM_API_KEY":
        monkeypatch.delenv(name, raising=False)
    return found


def status(port, host, path="/v1/models", **headers):
    return call(port, path, headers={"host": host} | headers)[0]


@pytest.mark.parametrize("host", PUBLIC)
def test_a_public_address_without_a_key_is_refused_before_the_model_loads(served, monkeypatch, asked, host):
    monkeypatch.setattr(zoo, "load", lambda *arguments, **options: pytest.fail("it was loaded"))
    code, _, error = run_zoo("serve", "anything", f"--host={host}")
    assert code == 1 and "ZOO_API_KEY" in error and "--no-key" in error
    with pytest.raises(ValueError, match="no_key=True"):
        served.model.serve(host=host, port=0)
    assert not asked


def test_a_key_or_the_word_permits_a_public_address(served, monkeypatch, asked):
    with serving(served.model, host="0.0.0.0", no_key=True) as found:
        assert status(found.port, "llm.test") == 200
    with serving(served.model, host="0.0.0.0", api_key="secret") as found:
        assert status(found.port, "llm.test") == 401
        assert status(found.port, "llm.test", authorization="Bearer secret") == 200
    with pytest.raises(ValueError, match="cannot take --no-key"):
        served.model.serve(port=0, api_key="secret", no_key=True)

    statuses = []
    monkeypatch.setattr(
        lifecycle.Server,
        "wait",
        lambda server, _: statuses.extend(status(server.port, name) for name in ("llm.test", "other.test")),
    )
    arguments = ["--host=0.0.0.0", "--port=0", "--no-key", "--allow-host=llm.test"]
    assert run_zoo("serve", chat_model().folder, *arguments)[0] == 0
    assert statuses == [200, 403] and set(asked) == {"0.0.0.0"}


def test_a_keyless_server_on_loopback_answers_only_local_and_allowed_names(served):
    for host in "localhost", "LOCALHOST.:80", "app.localhost", "127.0.0.2:8000", "[::1]:8000":
        assert status(served.port, host) == 200
    for host in "llm.test", "localhost.llm.test", "127.0.0.1.llm.test", "llm.test@localhost", "192.0.2.1", "":
        assert status(served.port, host) == status(served.port, host, "/health") == 403
    code, answer = call(served.port, "/v1/completions", {"prompt": "a"}, {"host": "llm.test"})
    assert code == 403 and "--allow-host" in answer["error"]["message"]

    with serving(served.model, allow_host=["LLM.test", "2001:db8::1"]) as found:
        hosts = "llm.test:443", "[2001:db8::1]", "localhost", "sub.llm.test"
        assert [status(found.port, host) for host in hosts] == [200, 200, 200, 403]
    with pytest.raises(ValueError, match="must be a name"):
        served.model.serve(port=0, allow_host="https://llm.test")


def test_a_mistyped_option_is_named():
    code, _, error = run_zoo("serve", "anything", "--prot", "0")
    assert code == 2 and "--prot" in error and "vLLM" not in error


@pytest.mark.parametrize(("field", "value"), [("no_repeat_ngram_size", 3), ("top_p", 0)])
def test_a_server_that_would_refuse_every_request_does_not_start(tmp_path, monkeypatch, field, value):
    folder = shutil.copytree(chat_model().folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({field: value, "num_return_sequences": 2}))
    answers = []
    monkeypatch.setattr(
        lifecycle.Server,
        "wait",
        lambda server, _: answers.append(call(server.port, "/v1/completions", {"prompt": "a"})[0]),
    )
    code, _, error = run_zoo("serve", folder, "--port=0")
    assert code == 1 and "would refuse every request" in error and field in error and not answers
    assert run_zoo("serve", folder, "--port=0", "--generation-config", json.dumps({field: None}))[0] == 0
    assert answers == [200]


def test_a_classifier_that_no_route_can_use_is_refused(load):
    reference = encoder(auto=transformers.AutoModelForSequenceClassification, num_labels=3)
    with pytest.raises(ValueError, match="would refuse every request.*one label"):
        load(with_tokenizer(reference)).serve(port=0)
