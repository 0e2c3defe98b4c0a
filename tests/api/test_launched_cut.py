"""Launched ranks with unequal memory or speed arrive at one cut."""

import json

import pytest

from tests.support.hosts import hosts  # noqa: F401

pytestmark = [pytest.mark.ci, pytest.mark.slow]

_START = """
import json, os, warnings
import zoo

warnings.simplefilter("ignore")
rank = int(os.environ["RANK"])
config = {"num_hidden_layers": 18, "hidden_size": 512, "intermediate_size": 1024}
options = {"pp": 2, "config": config, "device": "cpu", "chunk_tokens": 32, "max_length": 64}
"""

# A layer has 10.5 MB.
_UNEQUAL_MEMORY = """
from zoo.planning import memories

memories.total_memory = lambda: [50_000_000, 10**10][rank]
with zoo.load("llama", **options) as model:
    found = [model.plan.layers, model.generate([[1, 2]], max_tokens=3, temperature=0)[0].token_ids]
for wrong in {"layers": [9, 9]}, {"device": ["cpu", "cuda"][rank]}:
    try:
        zoo.load("llama", **options | wrong)
    except ValueError as error:
        found.append(str(error))
print(json.dumps(found))
"""

# The clock of one rank runs three times as fast, so the test does not depend on what else the machine does.
_UNEQUAL_SPEED = """
import itertools, types, time
from zoo.rank.cutting import timing

found = []
for slow_rank in 0, 1:
    ticks = itertools.count(step=3000 if rank == slow_rank else 1000)
    timing.time = types.SimpleNamespace(perf_counter=time.perf_counter, perf_counter_ns=ticks.__next__)
    with zoo.load("llama", layers="measured", **options) as model:
        found.append(model.plan.layers)
print(json.dumps(found))
"""


def agreed_result(hosts, tmp_path, program):  # noqa: F811
    (tmp_path / "program.py").write_text(_START + program)
    outputs = [process.communicate(timeout=300)[0] for process in hosts.fork(tmp_path / "program.py")]
    first, second = (output.splitlines()[-1] for output in outputs)
    assert first == second, outputs
    return json.loads(first)


def test_each_host_reports_its_own_memory(hosts, tmp_path):  # noqa: F811
    layers, tokens, refusal, disagreement = agreed_result(hosts, tmp_path, _UNEQUAL_MEMORY)
    assert layers == [4, 14] and len(tokens) == 3
    assert "on one host, which has 50.0 MB (rank 0); layers=[4, 14] would fit" in refusal
    assert "rank 0 has the devices ['cpu', 'cpu'], but rank 1 has ['cuda', 'cuda']" in disagreement


def test_the_slower_rank_gets_fewer_layers(hosts, tmp_path):  # noqa: F811
    """Each end takes as long as a layer by these clocks, so the stages have 20 parts to divide as 1 to 3."""
    assert agreed_result(hosts, tmp_path, _UNEQUAL_SPEED) == [[4, 14], [14, 4]]
