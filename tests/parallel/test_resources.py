"""The limits of containers, read from made-up trees of /proc and /sys."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

import zoo
from parallel import resources
from parallel.launch import start, workers
from tests.kernels.cpu_support import threads

MB = 10**6
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
UNLIMITED = 9223372036854771712


def v1(top):
    return (
        f"37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        f"38 36 0:34 {top} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        f"39 36 0:35 {top} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "40 36 0:36 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
    )


def in_v1(group):
    return f"4:memory:{group}\n3:cpuset:/\n1:cpu,cpuacct:{group}\n0::/"


# The process's groups, the mounts, the files under /sys/fs/cgroup, and the cores, limit and room they mean.
TREES = {
    "v2 container": (
        "0::/",
        V2,
        {
            "cpu.max": "400000 100000",
            "memory.max": 90 * MB,
            "memory.current": 80 * MB,
            "memory.stat": f"anon {30 * MB}\nactive_file {20 * MB}\ninactive_file {30 * MB}",
        },
        (4, 90 * MB, 60 * MB),
    ),
    "v2 nested": (
        "0::/job/step:0/task",
        V2,
        {
            "job/cpu.max": "125000 50000",
            "job/memory.max": 70 * MB,
            "job/memory.current": 60 * MB,
            "job/step:0/cpu.max": "800000 100000",
            "job/step:0/memory.max": 50 * MB,
            "job/step:0/memory.current": 5 * MB,
            "job/step:0/task/cpu.max": "max 100000",
            "job/step:0/task/memory.max": "max",
            "other/cpu.max": "100000 100000",
            "other/memory.max": MB,
        },
        (3, 50 * MB, 10 * MB),
    ),
    "v1 container": (
        in_v1("/pods/a b"),
        v1("/pods/a\\040b"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 50000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.usage_in_bytes": 30 * MB,
            "memory/memory.stat": f"hierarchical_memory_limit {40 * MB}\ntotal_inactive_file {5 * MB}",
        },
        (1, 40 * MB, 15 * MB),
    ),
    "v1 nested": (
        in_v1("/job/task"),
        v1("/"),
        {
            "cpu,cpuacct/job/cpu.cfs_quota_us": 600000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/job/task/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/job/task/cpu.cfs_period_us": 100000,
            "memory/job/memory.limit_in_bytes": 20 * MB,
            "memory/job/memory.usage_in_bytes": 21 * MB,
            "memory/job/task/memory.limit_in_bytes": UNLIMITED,
        },
        (6, 20 * MB, 0),
    ),
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts the process in one of the trees, on a host with 64 cores."""
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)

    def enter(tree):
        groups, mounts, limits, _ = TREES[tree]
        files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        files["proc/self/cgroup"] = groups
        files["proc/self/mountinfo"] = f"24 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return enter


@pytest.mark.parametrize("tree", TREES)
def test_the_tightest_group_sets_each_limit(container, tree):
    container(tree)
    *_, expected = TREES[tree]
    assert (resources.usable_cores(), resources.total_memory(), resources.available_memory()) == expected


def test_without_control_groups_the_host_sets_the_limits(container):
    assert (resources.quota_cores(), resources.usable_cores()) == (None, 64)
    assert resources.total_memory() == psutil.virtual_memory().total


def test_workers_divide_the_quota(container):
    container("v2 container")
    assert [workers._threads_per_rank(size) for size in (2, 8)] == [2, 1]


@pytest.mark.parametrize("asked, expected", [(None, 4), ("6", 6)])
def test_one_rank_keeps_to_the_quota_unless_told_otherwise(container, monkeypatch, asked, expected):
    container("v2 container")
    if asked:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
    start._fit_threads_to_quota.cache_clear()
    with threads(6):
        start.start_ranks(1).close()
        assert torch.get_num_threads() == expected
        torch.set_num_threads(5)
        start.start_ranks(1).close()
        assert torch.get_num_threads() == 5


def test_a_model_that_exceeds_a_nested_limit_is_refused(container):
    container("v1 nested")
    with pytest.raises(ValueError, match="on one host, which has 20.0 MB"):
        zoo.load("llama", config={"vocab_size": 50_000}, device="cpu", kernels="torch")


def test_the_cache_fits_in_what_the_container_has_left(container, load):
    container("v2 nested")
    model = load("llama", kernels="torch")
    cache_bytes = model._client.call(
        lambda runtime: runtime.limits.pages * runtime.engine.runner.storage.page_bytes
    )
    assert 4 * MB < cache_bytes <= 5 * MB


@pytest.mark.slow
@pytest.mark.ci
def test_one_rank_runs_without_the_modules_and_calls_of_unix(tmp_path):
    script = """
import asyncio, os, subprocess, sys, filelock, psutil, torch, transformers, torch.distributed.fsdp
transformers.LlamaForCausalLM
sys.modules["fcntl"] = None
del os.sysconf, os.sched_getaffinity, os.memfd_create
import zoo
with zoo.load("llama", kernels="torch", device="cpu") as model:
    assert len(model.generate([[1, 2, 3]], max_tokens=2, ignore_eos=True)[0].token_ids) == 2
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
