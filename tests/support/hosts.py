"""Two hosts made of network namespaces. Import the `hosts` or `distant_hosts` fixture to use them."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.namespaces import Namespaces, kill_tree

__all__ = ["Hosts", "distant_hosts", "hosts", "kill_tree"]

DELAY_MS = 10  # each way


class Hosts(Namespaces):
    def python(self, host, *arguments, env=()):
        """Start Python on `host`. Its output and errors are text on the result's `stdout`."""
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | dict(env)
        return self.start(host, sys.executable, *arguments, env=environment)

    def torchrun(self, *arguments, ranks_per_host=1, env=()):
        """Run a script under torchrun on both hosts."""
        options = ["--nnodes=2", f"--nproc-per-node={ranks_per_host}"]
        options += [f"--master-addr={self.ADDRESSES[0]}", f"--master-port={self.PORT}"]
        command = ["-m", "torch.distributed.run", *options]
        return [self.python(host, *command, f"--node-rank={host}", *arguments, env=env) for host in range(2)]

    def fork(self, *arguments, ranks_per_host=1):
        """Like `torchrun`, but each host imports once for all its ranks."""
        world = {"WORLD_SIZE": str(2 * ranks_per_host), "LOCAL_WORLD_SIZE": str(ranks_per_host)}
        world |= {"MASTER_ADDR": self.ADDRESSES[0], "MASTER_PORT": self.PORT}
        launcher = Path(__file__).with_name("forked.py")
        return [
            self.python(host, "-P", launcher, host, ranks_per_host, *arguments, env=world)
            for host in range(2)
        ]


def _two_hosts(programs, delay_ms=None):
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        pytest.skip(f"these hosts need root, and the commands {', '.join(programs)}")
    with ExitStack() as stack:
        try:
            two_hosts = stack.enter_context(Hosts(delay_ms))
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        yield two_hosts


@pytest.fixture
def hosts():
    yield from _two_hosts(["ip"])


@pytest.fixture
def distant_hosts():
    yield from _two_hosts(["ip", "wirefilter"], DELAY_MS)
