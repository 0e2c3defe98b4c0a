"""Starting, draining and failing."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import zoo
from tests.server.support import PROMPT, call, events, is_listening, sent, streamed_ids, unfinished, until
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.hosts import kill_tree
from zoo.server import server as lifecycle

LIBRARIES = {"fastapi", "starlette", "uvicorn", "httptools", "prometheus_client", "zoo.server"}


def test_it_listens_on_loopback(load):
    model = load(tiny("llama").folder)
    with model.serve(port=0) as server:
        assert server.url == f"http://127.0.0.1:{server.port}/v1" and server.name == str(tiny("llama").folder)
        with pytest.raises(OSError, match=f"cannot listen on port {server.port}"):
            model.serve(port=server.port)
    assert not is_listening(server.port) and model.generate([PROMPT], max_tokens=1)


def test_sigterm_drains_the_command(load, monkeypatch):
    model, servers = load(tiny("llama").folder), []
    serve, usual = model.serve, signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(model, "serve", lambda **options: servers.append(serve(**options)) or servers[0])
    monkeypatch.setattr(zoo, "load", lambda *arguments, **options: model)

    def ask_and_terminate():
        until(lambda: signal.getsignal(signal.SIGTERM) is not usual)
        with ExitStack() as stack:
            with model._client.turn():  # holds the engine still
                port = servers[0].port
                response = stack.enter_context(sent(port, stream=True, max_tokens=12)).getresponse()
                os.kill(os.getpid(), signal.SIGTERM)
                until(lambda: not is_listening(port))
                assert unfinished(model) == 1
            return streamed_ids(response)

    with ThreadPoolExecutor(1) as thread:
        ids = thread.submit(ask_and_terminate)
        status, out, _ = run_zoo("serve", "anything", "--engine=zoo", "--port=0", "--name=tiny")
    assert (status, out) == (0, f"Engine: zoo\nServing tiny at {servers[0].url}\n")
    assert ids.result() == tiny("llama").greedy(PROMPT, 12)
    assert signal.getsignal(signal.SIGTERM) is usual


def test_requests_that_outlast_the_drain_are_told_so(load):
    model = load(tiny("llama").folder)
    server = model.serve(port=0, drain_seconds=0.1)
    with model._client.turn(), sent(server.port) as plain, sent(server.port, stream=True) as streaming:
        until(lambda: unfinished(model) == 2)
        server.close()
        assert plain.getresponse().status == 503 and not unfinished(model)
        assert "server stopped" in events(streaming.getresponse())[-1]["error"]["message"]
    assert not [thread for thread in threading.enumerate() if thread.name in ("zoo-server", "zoo-health")]


def test_a_dead_rank_fails_requests_and_health_and_the_wait(load, monkeypatch):
    monkeypatch.setattr(lifecycle, "_LAST_WORD_SECONDS", 0.3)
    model = load(tiny("llama").folder, 2)
    with model.serve(port=0) as server:
        (rank := psutil.Process(model.pids[1])).suspend()
        with sent(server.port) as plain, sent(server.port, stream=True) as streaming:
            try:
                until(lambda: unfinished(model) == 2)
            finally:
                rank.kill()
            response = plain.getresponse()
            assert response.status == 503 and "rank 1" in json.load(response)["error"]["message"]
            assert "rank 1" in events(streaming.getresponse())[-1]["error"]["message"]
        assert (
            call(server.port, "/health")[0] == call(server.port, "/v1/completions", {"prompt": [1]})[0] == 503
        )
        with pytest.raises(RuntimeError, match="rank 1"):
            server.wait()
        assert not is_listening(server.port)


@pytest.mark.after_quick
def test_only_serving_imports_the_servers_libraries():
    program = f"import sys, zoo.cli, zoo.api.load, zoo.rank.models; print({LIBRARIES} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


TORCHRUN = ["torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "-m"]


@contextmanager
def started(launcher):
    """`zoo serve` on two ranks: its process, its port, and the process of rank 1."""
    arguments = ["zoo", "serve", tiny("llama").folder, "--tp=2", "--port=0", "--engine=zoo"]
    command, pipes = [sys.executable, "-m", *launcher, *arguments], {"stdout": -1, "stderr": -1, "text": True}
    with subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, **pipes) as process:
        try:
            assert process.stdout.readline() == "Engine: zoo\n"
            port = int(process.stdout.readline().rpartition(":")[2].removesuffix("/v1\n"))
            leaves = [each for each in psutil.Process(process.pid).children(True) if not each.children()]
            yield process, port, max(leaves, key=lambda each: (each.environ().get("RANK", ""), each.pid))
        finally:
            kill_tree(process)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["workers", "torchrun"])
def test_a_process_drains_at_sigterm(launcher):
    with started(launcher) as (process, port, rank):
        rank.suspend()  # so that the request is surely in flight
        with sent(port, stream=True, max_tokens=100) as connection:
            response = connection.getresponse()
            process.terminate()
            until(lambda: not is_listening(port))
            rank.resume()
            assert streamed_ids(response) == tiny("llama").greedy(PROMPT, 100)
        errors = process.communicate(timeout=25)[1]
        assert "zoo: error" not in errors and "SIGKILL" not in errors
        assert launcher or (process.returncode, errors) == (0, "")  # torchrun itself reports the signal


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["workers", "torchrun"])
def test_a_process_ends_with_an_error_when_an_idle_rank_dies(launcher):
    with started(launcher) as (process, port, rank):
        assert call(port, "/v1/completions", {"prompt": PROMPT})[0] == 200
        rank.kill()
        if not launcher:  # torchrun stops the server sooner
            until(lambda: call(port, "/health")[0] == 503)
        errors = process.communicate(timeout=25)[1]
        assert process.returncode == 1 and "zoo: error" in errors and "rank 1" in errors
