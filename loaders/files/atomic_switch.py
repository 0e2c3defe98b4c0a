"""Switching a folder from one model to the next, which takes many renames but counts as one.

A finished save is renamed to the subfolder `SWITCHING`, with a plan that lists the files that it makes stale.
From then on it is the folder's model: its files are moved up one by one, and zoo looks for each in both
places.

Other tools do not look in the subfolder. Where they could see parts of both models, the plan therefore
withdraws the files that readers start from: the old ones go before anything else changes, and the new ones
come last.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path

from loaders.files.fields import Fields
from loaders.files.folder import FileSnapshot, Folder
from loaders.files.listed_names import inside

VERSION = 1
SWITCHING = ".zoo-switching"
_PLAN = ".plan.json"


class SwitchingFolder(Folder):
    """A folder in the middle of a switch, seen as it will be when the switch is finished."""

    def __init__(self, path: Path, snapshot: FileSnapshot) -> None:
        super().__init__(path, snapshot)
        self.pending = Folder(path / SWITCHING, snapshot)
        plan = self.pending.fields(_PLAN)
        plan.choice("version", [VERSION])
        self.new = _planned_names(plan, "new")
        self.stale = _planned_names(plan, "stale")
        self.withdrawn = _planned_names(plan, "withdrawn")

    def place(self, name: str) -> Path:
        # A stale file is looked for among the pending ones too, so that it is found absent.
        if self.pending.has(name) or name in self.stale:
            return self.pending.path / name
        return self.path / name

    def glob(self, pattern: str) -> list[str]:
        return sorted({*super().glob(pattern), *self.pending.glob(pattern)})


def _planned_names(plan: Fields, field: str) -> list[str]:
    return [inside(name, plan.where) for name in plan.listed(field)]


def current_folder(path: Path, snapshot: FileSnapshot | None = None) -> Folder:
    """The folder at `path`, with the new model's files if a switch is under way or was killed."""
    folder = Folder(path, snapshot)
    if folder.has(f"{SWITCHING}/{_PLAN}"):
        return SwitchingFolder(path, folder.snapshot)
    return folder


def switch(folder: Path, scratch: Path, new: list[str], stale: list[str], withdrawn: list[str]) -> None:
    """Move the files or folders `new` in from `scratch`, and then delete `stale`, each list in its order.

    Those among them that are `withdrawn` are deleted first, in that order, and moved in last, in its reverse.
    """
    plan = {"version": VERSION, "new": new, "stale": stale, "withdrawn": withdrawn}
    (scratch / _PLAN).write_text(json.dumps(plan))
    for path in [*scratch.rglob("*"), scratch]:
        sync(path)
    try:
        scratch.replace(folder / SWITCHING)
        finish_switch(folder)
    except BaseException:
        # Finish even after Ctrl-C: it takes a moment, and until then other tools may fail to read the folder.
        finish_switch(folder)
        raise


def finish_switch(path: Path) -> None:
    """If a switch of the folder was stopped, go on from where it stopped."""
    folder = current_folder(path)
    if isinstance(folder, SwitchingFolder):
        _follow_plan(folder)
    shutil.rmtree(path / SWITCHING, ignore_errors=True)


def _follow_plan(folder: SwitchingFolder) -> None:
    """Each of the four steps reaches the disk before the next begins, and is safe to repeat."""
    path = folder.path
    pending = folder.pending.path
    sync(path)

    for name in folder.withdrawn:
        is_moved_in_already = name in folder.new and not (pending / name).exists()
        if not is_moved_in_already:
            (path / name).unlink(missing_ok=True)
    sync(path)

    for name in folder.new:
        if name not in folder.withdrawn:
            _move_if_present(pending / name, path / name)
    sync(path)

    for name in folder.stale:
        if name:  # an empty name would stand for the folder itself
            _delete(path / name, path)
    sync(path)

    for name in reversed(folder.withdrawn):
        _move_if_present(pending / name, path / name)
    sync(path)


def _move_if_present(source: Path, target: Path) -> None:
    if source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def _delete(path: Path, folder: Path) -> None:
    """Delete a file or subfolder of `folder`, and then its parent if that is an emptied subfolder."""
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        return  # what lies behind a link to another folder may be another model's too
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    if path.parent != folder:
        with contextlib.suppress(OSError):  # the parent stays while it holds anything
            path.parent.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
