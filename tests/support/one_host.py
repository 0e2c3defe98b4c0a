"""Launches a script as the ranks of one host, with torchrun's environment but without its slow start."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.hosts import kill_tree

_ROOT = Path(__file__).parents[2]


@contextmanager
def started(*arguments, env=()):
    """A Python process in a session of its own, whose output can be read. It does not outlive the block."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(_ROOT), "OMP_NUM_THREADS": "1"} | dict(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process)


def launched(size, script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    world = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return started("-P", Path(__file__).with_name("forked.py"), 0, size, script, *arguments, env=world)


def run_launched(size, script, *arguments):
    with launched(size, script, *arguments) as process:
        printed, _ = process.communicate(timeout=280)
    assert process.returncode == 0, printed
    return printed
