"""Kills a program before each operation by which it changes a folder, each time in a folder of its own.

The program is pickled to one new process, which runs it once for the imports and then forks for each kill.
"""

import gc
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import cloudpickle

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.truncate", "shutil.rmtree"}


def killed_everywhere(program, root, earlier=None):
    """The folders that the kills of `program(folder)` left, in order. Each began as a copy of `earlier`."""
    root.mkdir(parents=True)
    # No thread, and no GPU's context, survives a fork.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=cloudpickle.dumps((program, root, earlier)),
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return [root / str(number) / "out" for number in range(len(list(root.glob("[0-9]*"))))]


def distinct(folders):
    """Without those that differ from the one before only within a save's scratch folder, which none reads."""

    def state(folder):
        paths = (path for path in folder.rglob("*") if ".zoo-saving" not in path.parent.parts)
        sizes = {str(path.relative_to(folder)): path.is_file() and path.stat().st_size for path in paths}
        # These parts of names are random, or tell the time.
        return sorted((re.sub(r"-[0-9a-f]{8}|tfevents.*", "", name), size) for name, size in sizes.items())

    return [next(same) for _, same in itertools.groupby(folders, state)]


def _changes(event, arguments, folder):
    if event == "open":
        path, _, flags = arguments
        return str(path).startswith(str(folder)) and flags & (os.O_WRONLY | os.O_RDWR)
    if event not in CHANGES:
        return False
    # `rmtree` and `truncate` go by descriptors, which give no path, and these programs use them nowhere else.
    by_descriptor = isinstance(arguments[0], int) or (
        event in ("os.remove", "os.rmdir") and arguments[1] >= 0
    )
    return by_descriptor or str(arguments[0]).startswith(str(folder))


def _run_until(program, folder, allowed):
    operations = itertools.count()

    def hook(event, arguments):
        if _changes(event, arguments, folder) and next(operations) == allowed:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    try:
        program(folder)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _new_folder(parent, earlier):
    parent.mkdir()
    return shutil.copytree(earlier, parent / "out") if earlier else parent / "out"


def main():
    program, root, earlier = cloudpickle.load(sys.stdin.buffer)
    program(_new_folder(root / "unbroken", earlier))
    gc.freeze()  # or each child walks, and so copies, all that was imported
    for allowed in itertools.count():
        folder = _new_folder(root / str(allowed), earlier)
        if not (child := os.fork()):
            _run_until(program, folder, allowed)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            shutil.rmtree(folder.parent)
            sys.exit(status)


if __name__ == "__main__":
    main()
