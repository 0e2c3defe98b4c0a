"""What holds for a request to any route: errors, limits, keys, and clients that leave or lag."""

import socket
import threading

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.support import (
    PROMPT,
    call,
    client_of,
    events,
    sent,
    serving,
    unfinished,
    until,
)
from tests.support.chatting import QUESTION, WEATHER
from zoo.server import limits, server

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
LEAST = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": QUESTION, "max_tokens": 1}}


def metrics(port):
    families = text_string_to_metric_families(call(port, "/metrics")[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@pytest.mark.parametrize(
    ("path", "fields", "status", "named"),
    [
        (COMPLETIONS, {"suffix": "b"}, 400, "suffix is a field that this server does not follow"),
        (COMPLETIONS, {"best_of": 2}, 400, "best_of"),
        (COMPLETIONS, {"prompt": None}, 400, "prompt is missing"),
        (COMPLETIONS, {"prompt": [{"input_ids": [1]}]}, 400, "prompt must be"),
        (COMPLETIONS, {"prompt": [1, 9999]}, 400, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": "a" * 1025}, 400, "past the limit of 1024"),
        (COMPLETIONS, {"temperature": "hot"}, 400, "temperature is wrong"),
        (COMPLETIONS, {"top_p": 2}, 400, "top_p must be"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, 400, "logit_bias"),
        (COMPLETIONS, {"logprobs": 21}, 400, "logprobs"),
        (COMPLETIONS, {"max_tokens": 0}, 400, "max_tokens"),
        (COMPLETIONS, {"stream_options": {"other": 1}}, 400, "stream_options.other"),
        (COMPLETIONS, {"structured_outputs": {"regex": "("}, "stream": True}, 400, "regex"),
        (COMPLETIONS, {"model": "other"}, 404, "no model 'other'"),
        (COMPLETIONS, {"n": 129}, 413, "limit of 128"),
        (COMPLETIONS, {"n": 128, "prompt": ["a"] * 9}, 413, "limit of 1024"),
        (COMPLETIONS, {"stop": "a" * 1025}, 413, "limit of 1024"),
        (CHAT, {"audio": {}}, 400, "audio"),
        (CHAT, {"store": True}, 400, "store"),
        (CHAT, {"reasoning_effort": "low"}, 400, "reasoning_effort"),
        (CHAT, {"messages": [{"content": "a"}]}, 400, "messages.0.role is missing"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "no content"),
        (CHAT, {"messages": [{"role": "bot", "content": "a"}]}, 400, "'bot'"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, 400, "messages.0.content.0"),
        (CHAT, {"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "cannot set chat_template"),
        (CHAT, {"add_generation_prompt": False}, 400, "add_generation_prompt"),
        (CHAT, {"top_logprobs": 1}, 400, "top_logprobs"),
        (CHAT, {"tools": [STRICT]}, 400, "strict"),
        (CHAT, {"tools": [WEATHER], "response_format": {"type": "json_object"}}, 400, "tool_choice"),
        (CHAT, {"tool_choice": "required"}, 400, "no tools"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "tide"}}}, 400, "'tide'"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, 400, "cross-encoder"),
        ("/tokenize", {"prompt": "a", "tools": [WEATHER]}, 400, "tools"),
        ("/v1/responses", {}, 404, "/v1/responses"),
        ("/v1/models", {}, 405, "POST"),
    ],
)
def test_a_refusal_has_openais_shape_and_names_its_cause(served, path, fields, status, named):
    found, answer = call(served.port, path, LEAST.get(path, {}) | fields)
    assert list(answer["error"]) == ["message", "type", "param", "code"]
    assert found == status and named in answer["error"]["message"]


def test_a_body_must_be_json_of_a_stated_size(served, monkeypatch):
    for body in b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 9999:
        assert call(served.port, COMPLETIONS, body)[0] == 400
    assert call(served.port, COMPLETIONS, {"prompt": "a"}, {"content-type": "text/plain"})[0] == 415
    assert call(served.port, COMPLETIONS, b" " * (limits.BODY_BYTES + 1))[0] == 413
    assert call(served.port, COMPLETIONS, [b" " * 2**20] * 33)[0] == 413  # in chunks, with no stated length
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert call(served.port, COMPLETIONS, b"{", {"content-length": "2"})[0] == 408


def test_the_small_routes(served):
    assert [each.id for each in served.client.models.list()] == [served.client.models.retrieve("tiny").id]
    assert call(served.port, "/health") == (200, {"status": "ok"})
    ids = served.model.tokenizer.encode(text := "é<|im_end|>")
    assert call(served.port, "/tokenize", {"prompt": text})[1] == {
        "tokens": ids,
        "count": 3,
        "max_model_len": 1024,
    }
    assert call(served.port, "/detokenize", {"tokens": ids})[1] == {"prompt": text}

    before = metrics(served.port)
    assert call(served.port, COMPLETIONS, {"prompt": PROMPT, "ignore_eos": True, "stream": True})[0] == 200
    grown = {key: value - before.get(key, 0) for key, value in metrics(served.port).items()}
    assert (grown["zoo_generated_tokens_total",], grown["zoo_prompt_tokens_total",]) == (16, 4)
    assert (
        grown["zoo_http_requests_total", COMPLETIONS, "200"] == grown["zoo_first_token_seconds_count",] == 1
    )


def test_a_key_from_the_environment_guards_all_but_health(served, monkeypatch):
    monkeypatch.setenv("ZOO_API_KEY", "secret")
    with serving(served.model) as guarded, client_of(guarded.server.url, "secret") as keyed:
        with pytest.raises(openai.AuthenticationError):
            guarded.client.completions.create(model="tiny", prompt="a")
        assert keyed.completions.create(model="tiny", prompt="a", max_tokens=1).usage.total_tokens == 2
        for path in "/metrics", "/v1/models", "/v1/models/tiny":
            assert call(guarded.port, path)[0] == 401
        for path in CHAT, "/v1/embeddings", "/v1/rerank", "/tokenize", "/detokenize":
            assert call(guarded.port, path, {}, {"authorization": "Bearer sécret"})[0] == 401
        assert call(guarded.port, "/health")[0] == 200


def test_a_full_queue_refuses_and_a_closed_connection_makes_room(served):
    model = served.model
    with serving(model, max_queue=3) as small:
        before = model.stats()["generated_tokens"]
        with model._client.turn():  # holds the engine still
            with sent(small.port, n=2, stream=True), sent(small.port):
                until(lambda: unfinished(model) == 3)
                with pytest.raises(openai.RateLimitError) as refusal:
                    small.client.completions.create(model="tiny", prompt="a")
                assert refusal.value.response.headers["retry-after"] == "1"
            until(lambda: not unfinished(model))
        assert model.stats()["generated_tokens"] == before
        assert metrics(small.port)["zoo_http_requests_total", COMPLETIONS, "499"] == 2
        assert call(small.port, COMPLETIONS, {"prompt": "a", "n": 3, "max_tokens": 1})[0] == 200


def test_slow_tokenising_holds_up_nobody_and_is_aborted_if_its_client_leaves(served, monkeypatch):
    generator = served.model._generator
    submit, entered, released = generator.submit, threading.Event(), threading.Event()
    requests = []

    def slow_submit(prompt, options):
        if prompt != PROMPT:
            return submit(prompt, options)
        entered.set()
        released.wait(60)
        requests.append(submit(prompt, options))
        return requests[-1]

    monkeypatch.setattr(generator, "submit", slow_submit)
    with sent(served.port, max_tokens=1000):
        assert entered.wait(60) and call(served.port, COMPLETIONS, {"prompt": "a", "max_tokens": 1})[0] == 200
    until(lambda: metrics(served.port)["zoo_queue",] == 0)
    released.set()
    until(lambda: requests)
    assert requests[0].result().finish_reason == "abort"


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(served, monkeypatch):
    def narrow(host, port, listen=server.listen):
        listener = listen(host, port)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr(server, "listen", narrow)
    model, before = served.model, served.model.stats()["generated_tokens"]
    with serving(model) as found, sent(found.port, n=16, max_tokens=60, logprobs=0, stream=True) as slow:
        until(lambda: model.stats()["generated_tokens"] == before + 16 * 60)
        assert call(found.port, COMPLETIONS, {"prompt": "a", "max_tokens": 1})[0] == 200
        assert metrics(found.port)["zoo_queue",] == 16  # the stream is still waiting for its reader
        chunks = [event["choices"][0] for event in events(slow.getresponse())]
    ids = [
        [token for each in chunks if each["index"] == at for token in each["token_ids"]] for at in range(16)
    ]
    assert ids == [model.generate([PROMPT], max_tokens=60, ignore_eos=True)[0].token_ids] * 16
