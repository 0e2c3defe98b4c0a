"""The same lines in a script, a notebook, torchrun, a program's own groups, and on two hosts."""

import json
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest
import torch

import zoo
from tests.support.families import tiny
from tests.support.hosts import hosts  # noqa: F401
from tests.support.hub import SMOL
from tests.support.matrix import run
from tests.training.support import mean_loss

ROOT = Path(__file__).parents[2]
IDS = [5, 6, 7, 8]

SCRIPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
import sys, zoo
print("top level", flush=True)
model = zoo.load(sys.argv[1], tp=2, device="cpu")
print(model.pids, flush=True)
try:
    model.generate([[5, 6, 7, 8]] * 5000, max_tokens=120, temperature=1)
except KeyboardInterrupt:
    print(model.generate([[5, 6, 7, 8]], max_tokens=5)[0].token_ids, flush=True)
model.generate([[5, 6, 7, 8]] * 5000, max_tokens=120, temperature=1)
"""

RANKS = """
import json, os, sys, torch, torch.distributed as dist, zoo
from parallel import PPMissingLayer

llama, other, out = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # for the groups that this program makes itself
dist.init_process_group("gloo")
rank, ids, found = dist.get_rank(), [5, 6, 7, 8], {}

with zoo.load(llama, tp=2, pp=2, device="cpu", trainable=True) as model:
    found["tokens"] = model.generate([ids], max_tokens=5)[0].token_ids
    found["missing"] = [isinstance(layer, PPMissingLayer) for layer in model.module.layers]
    try:
        model.logits([[rank]])
    except ValueError as error:
        found["calls"] = str(error)
    if rank == 0:
        requests = [model.submit(ids, max_tokens=count) for count in (60, 5)]
        found["scored"] = len(model.logprobs([ids])[0])
        found["submitted"] = [request.result().token_ids[:5] for request in requests]
    model.follow()
    found["generated"] = model.stats()["generated_tokens"]
    found["again"] = model.generate([ids], max_tokens=5)[0].token_ids
    optimizer = model.optimizer(torch.optim.SGD, lr=0.1)
    found["loss"] = float(model.forward_backward([{"input_ids": ids, "labels": ids}] * 2))
    found["norm"] = float(optimizer.step())
try:
    zoo.load(other if rank == 3 else llama, tp=2, device="cpu")
except ValueError as error:
    found["models"] = str(error)

halves = [dist.new_group([0, 1]), dist.new_group([2, 3])]
with zoo.load([llama, other][rank // 2], pp=1 + rank // 2, group=halves[rank // 2], device="cpu") as model:
    found["halves"] = [output.token_ids for output in model.generate([ids] * 3, max_tokens=5)]
with zoo.load(llama, tp=2, device="cpu", trainable=True) as model:
    own = [{"input_ids": ids[: 2 + place], "labels": ids[: 2 + place]} for place in [[0, 1], [2]][rank // 2]]
    found["local"] = [model.forward_backward(own, local=True, microbatch_tokens=3), model.optimizer().step()]
    model.evaluate(own, local=True, loss=lambda out, _: (0, {"seen": out.logprobs}))
    found["outputs"] = [len(each["seen"]) for each in model.outputs]
    for name, samples in ("bad", own if rank < 2 else [{}]), ("other", own[:1] if rank == 1 else own):
        try:
            model.forward_backward(samples, local=True)
        except ValueError as error:
            found[name] = str(error)
with zoo.load(llama, tp=2, device="cpu") as model:
    if rank == 0:
        found["replicas"] = model.submit(ids, max_tokens=5).result().token_ids
    else:
        model.follow()  # until rank 0 closes the model
with open(f"{out}/{rank}.json", "w") as file:
    json.dump(found, file)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.ci
def test_a_script_with_no_guard_outlives_ctrl_c_and_leaves_nothing_when_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tiny("llama").folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as script:
        try:
            assert script.stdout.readline() == "top level\n"
            workers = [psutil.Process(pid) for pid in json.loads(script.stdout.readline())]
            idle = workers[0].cpu_times().user
            while workers[0].cpu_times().user < idle + 0.5:
                assert not psutil.wait_procs(workers, timeout=0.1)[0]
            os.killpg(script.pid, signal.SIGINT)
            assert json.loads(script.stdout.readline()) == tiny("llama").greedy(IDS, 5)
        finally:
            script.kill()
        assert script.stdout.read() == ""
    assert not psutil.wait_procs(workers, timeout=5)[1]


@pytest.mark.slow
def test_a_notebook_cell_starts_workers():
    cell = f"""
import asyncio, zoo
asyncio.get_running_loop()
with zoo.load({str(tiny("llama").folder)!r}, tp=2, device="cpu") as model:
    tokens = model.generate([{IDS}], max_tokens=5)[0].token_ids
tokens
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    assert json.loads(notebook.cells[0].outputs[-1].data["text/plain"]) == tiny("llama").greedy(IDS, 5)


@pytest.mark.parametrize("count", [2, run(4, quick=False)])
def test_loads_at_once_do_not_clash_and_closing_ends_their_workers(count):
    folder, expected = tiny("llama").folder, tiny("llama").greedy(IDS, 5)

    def generate(_):
        with zoo.load(folder, tp=2, device="cpu") as model:
            return model.pids, model.generate([IDS], max_tokens=5)[0].token_ids

    with ThreadPoolExecutor(count) as threads:
        for pids, tokens in threads.map(generate, range(count)):
            assert tokens == expected and len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_one_rank_starts_no_workers(load):
    assert load(tiny("llama").folder).pids == [os.getpid()]


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("launcher", ["fork", "torchrun"])
def test_two_hosts_generate_and_train_and_refuse_what_differs(hosts, tmp_path, launcher):  # noqa: F811
    llama, gpt2 = tiny("llama"), tiny("gpt2")
    (tmp_path / "ranks.py").write_text(RANKS)
    for process in getattr(hosts, launcher)(
        tmp_path / "ranks.py", llama.folder, gpt2.folder, tmp_path, ranks_per_host=2
    ):
        printed = process.stdout.read()
        assert process.wait() == 0, printed
    loss = llama.model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(llama.model.parameters())))
    local = mean_loss(llama.model, [{"input_ids": IDS[:end], "labels": IDS[:end]} for end in (2, 3, 4)])
    local_norm = torch.nn.utils.get_total_norm(torch.autograd.grad(local, list(llama.model.parameters())))
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    for rank, found in enumerate(results):
        assert found["tokens"] == found["again"] == llama.greedy(IDS, 5) and found["generated"] == 70
        assert (found["loss"], found["norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert found["local"] == pytest.approx([local.item(), local_norm.item()], rel=1e-4)
        assert found["outputs"] == [[1, 2], [3]][rank // 2]
        assert "on rank 2, sample 0" in found["bad"] and "rank 1 gave other samples" in found["other"]
        assert "rank" in found["calls"] and "rank" in found["models"]
        assert found["halves"] == [(llama, gpt2)[rank // 2].greedy(IDS, 5)] * 3
    assert [*results[0]["submitted"], results[0]["replicas"]] == [llama.greedy(IDS, 5)] * 3
    assert results[0]["scored"] == 3
    assert results[0]["missing"] == [not missing for missing in results[2]["missing"]]


@pytest.mark.hub
def test_the_generation_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", "--model", SMOL, "--max-tokens", "3"])
    runpy.run_path(str(ROOT / "examples/generate.py"))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Tides are caused by the gravitational pull" and len(lines) == 3


@pytest.mark.slow
@pytest.mark.hub
def test_the_generation_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    example = [ROOT / "examples/generate.py", "--model", SMOL, "--tp", "2", "--max-tokens", "3"]
    lines = subprocess.check_output([*torchrun, *rendezvous, *example], text=True).splitlines()
    assert lines[0] == "Tides are caused by the gravitational pull" and len(lines) == 3
