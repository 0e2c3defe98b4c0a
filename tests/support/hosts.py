"""Two hosts made of network namespaces. Import the `hosts` fixture into a test module to use them."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def kill_tree(process):
    """SIGKILL a `Popen` and its descendants, all stopped first so that none sees another die."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        family = [root, *root.children(recursive=True)]
        for act in psutil.Process.suspend, psutil.Process.kill:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    act(member)
    process.wait()


class Hosts:
    """Hosts 0 and 1, which one virtual cable joins to each other and to nothing else."""

    ADDRESSES = ("192.0.2.1", "192.0.2.2")
    PORT = "29500"

    def __init__(self):
        token = secrets.token_hex(4)
        self.names = [f"zoo-{token}-{host}" for host in range(2)]
        self._processes = [[], []]

    def create(self):
        for name in self.names:
            ip("netns", "add", name)
        ip("-n", self.names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", self.names[1])
        for name, address in zip(self.names, self.ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")

    def python(self, host, *arguments, env=()):
        """Start Python on `host`. Its output and errors are text on the result's `stdout`."""
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.names[host], sys.executable, *map(str, arguments)],
            env=os.environ | {"OMP_NUM_THREADS": "1"} | dict(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._processes[host].append(process)
        return process

    def torchrun(self, *arguments, ranks_per_host=1):
        """Run a script under torchrun on both hosts."""
        options = ["--nnodes=2", f"--nproc-per-node={ranks_per_host}"]
        options += [f"--master-addr={self.ADDRESSES[0]}", f"--master-port={self.PORT}"]
        return [
            self.python(host, "-m", "torch.distributed.run", *options, f"--node-rank={host}", *arguments)
            for host in range(2)
        ]

    def fork(self, *arguments, ranks_per_host=1):
        """Like `torchrun`, but each host imports once for all its ranks."""
        world = {"WORLD_SIZE": str(2 * ranks_per_host), "LOCAL_WORLD_SIZE": str(ranks_per_host)}
        world |= {"MASTER_ADDR": self.ADDRESSES[0], "MASTER_PORT": self.PORT}
        launcher = Path(__file__).with_name("forked.py")
        return [
            self.python(host, "-P", launcher, host, ranks_per_host, *arguments, env=world)
            for host in range(2)
        ]

    def cut_link(self):
        ip("-n", self.names[1], "link", "set", "eth0", "down")

    def kill(self, host):
        for process in self._processes[host]:
            kill_tree(process)

    def destroy(self):
        for host, name in enumerate(self.names):
            self.kill(host)
            for process in self._processes[host]:
                process.stdout.close()
            with suppress(subprocess.CalledProcessError):
                ip("netns", "delete", name)


@pytest.fixture
def hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and the ip command")
    two_hosts = Hosts()
    try:
        try:
            two_hosts.create()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        yield two_hosts
    finally:
        two_hosts.destroy()
