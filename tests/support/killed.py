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

# The audit events of the operations that change a folder, besides opening a file to write.
CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.truncate", "shutil.rmtree"}


def killed_everywhere(program, root, earlier=None):
    """The folders that the kills of `program(folder)` left, in order. Each began as a copy of `earlier`."""
    root.mkdir(parents=True)
    # The new process forks, and neither threads nor a GPU's context survive a fork.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        input=cloudpickle.dumps((program, root, earlier)),
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode()[-3000:]
    kill_count = len(list(root.glob("[0-9]*")))
    return [root / str(number) / "out" for number in range(kill_count)]


def distinct(folders):
    """Leave out each folder that differs from the one before only within a save's scratch folder.

    Nothing reads a scratch folder, so such folders need no check of their own.
    """

    def state(folder):
        entries = []
        for path in folder.rglob("*"):
            if ".zoo-saving" in path.parent.parts:
                continue
            # These parts of names are random, or tell the time.
            name = re.sub(r"-[0-9a-f]{8}|tfevents.*", "", str(path.relative_to(folder)))
            size = path.stat().st_size if path.is_file() else 0
            entries.append((name, size))
        return sorted(entries)

    return [next(same) for _, same in itertools.groupby(folders, state)]


def _changes_folder(event, arguments, folder):
    if event == "open":
        path, _, flags = arguments
        return str(path).startswith(str(folder)) and flags & (os.O_WRONLY | os.O_RDWR)
    if event not in CHANGES:
        return False
    # `rmtree` and `truncate` work on descriptors, which tell no path. The tested programs use descriptors
    # on no other folder.
    is_on_descriptor = isinstance(arguments[0], int)
    is_relative_to_descriptor = event in ("os.remove", "os.rmdir") and arguments[1] >= 0
    return is_on_descriptor or is_relative_to_descriptor or str(arguments[0]).startswith(str(folder))


def _run_until(program, folder, allowed):
    """Run `program`, and kill this process once it has made `allowed` changes and begins another."""
    operations = itertools.count()

    def hook(event, arguments):
        if _changes_folder(event, arguments, folder) and next(operations) == allowed:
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
    gc.freeze()  # or each child's garbage collector would touch, and so copy, all that was imported
    for allowed in itertools.count():
        folder = _new_folder(root / str(allowed), earlier)
        child = os.fork()
        if child == 0:
            _run_until(program, folder, allowed)
        _, wait_status = os.waitpid(child, 0)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if exit_code != -signal.SIGKILL:  # the program ran to its end, so every change has had its kill
            shutil.rmtree(folder.parent)
            sys.exit(exit_code)


if __name__ == "__main__":
    main()
