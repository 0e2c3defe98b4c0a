"""Holds up or breaks the writes of a save. The ranks import this, so it leaves transformers out."""

import errno
import os
import signal
import time
from contextlib import contextmanager

from loaders.saving.scratch import Filler

_write = Filler.write


def hinder(runtime, gate=None, victim=None, blow=None):
    """Values are written only once the file `gate` exists. The rank `victim` then calls `blow` first."""
    rank = runtime.mesh.world.rank

    def write(self, position, data):
        is_of_a_tensor = position.offset > runtime.mesh.world.size  # and no try of the disk
        while is_of_a_tensor and gate and not gate.exists():
            time.sleep(0.005)
        if is_of_a_tensor and rank == victim:
            blow()
        _write(self, position, data)

    Filler.write = write


def restore(runtime):
    Filler.write = _write


@contextmanager
def hindered(model, gate=None, victim=None, blow=None):
    model._client.call(hinder, gate, victim, blow)
    try:
        yield
    finally:
        if gate:
            gate.touch()
        Filler.write = _write
        if not model._client.is_closed and not model._client.ranks.ended:
            model._client.call(restore)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def die():
    os.kill(os.getpid(), signal.SIGKILL)
