"""The earlier saves that `--keep` leaves in the output folder, each as a whole run in a subfolder.

A subfolder appears by one rename and goes by another, so a kill leaves none in part. Its record lists the
files that were put there, and nothing else is ever deleted.
"""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from loaders.files.atomic_switch import sync
from loaders.files.folder import Folder
from loaders.files.json_files import read_object
from loaders.files.listed_names import inside
from loaders.saving.export import optimizer_folder
from loaders.saving.model_files import model_files
from zoo.finetuning.run_folder import SETTINGS_FILE
from zoo.finetuning.run_log import LOG_FILE, truncate_log

VERSION = 1  # of the record
_RECORD = ".zoo-kept.json"
_KEEPING = ".zoo-keeping"  # the subfolder that is being filled
_DROPPING = ".zoo-dropping-"  # comes before the name of a subfolder that is being deleted


class KeptSaves:
    """Keeps `count` saves before the latest in `output`, which the caller has locked. None keeps no more."""

    def __init__(self, output: Path, count: int | None) -> None:
        self._output = output
        self._count = count
        shutil.rmtree(output / _KEEPING, ignore_errors=True)
        for folder in output.glob(f"{_DROPPING}*"):
            _finish_dropping(folder)

    def keep(self, step: int) -> None:
        """Keep the output's present save, which is that of `step`, before the next one replaces it."""
        if self._count is None or step in self._kept_by_step():
            return
        output = self._output
        scratch = output / _KEEPING
        state = optimizer_folder(output)
        state_files = [path for path in state.rglob("*") if path.is_file()] if state else []
        names = [*model_files(Folder(output)), *(str(path.relative_to(output)) for path in state_files)]
        names += [SETTINGS_FILE, LOG_FILE]
        for name in names:
            _duplicate(output / name, scratch / name)
        truncate_log(scratch, step)

        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        candidates = (output / f"step-{step}{suffix}" for suffix in suffixes)
        folder = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        files = {name: _stamp(scratch / name) for name in names}
        record = {"version": VERSION, "name": folder.name, "step": step, "files": files}
        (scratch / _RECORD).write_text(json.dumps(record) + "\n")
        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        scratch.rename(folder)
        sync(output)

    def drop_old(self, latest_step: int) -> None:
        """Delete the saves that are too many, now that the output holds the whole save of `latest_step`."""
        if self._count is None:
            return
        earlier = [folder for step, folder in sorted(self._kept_by_step().items()) if step < latest_step]
        for folder in earlier[: -self._count]:
            _finish_dropping(folder.rename(self._output / f"{_DROPPING}{folder.name}"))

    def _kept_by_step(self) -> dict[int, Path]:
        """The subfolders that this run has kept, and in which nobody has since changed what it wrote."""
        log = (self._output / LOG_FILE).read_bytes()
        kept = {}
        for folder in self._output.glob("step-*"):
            with suppress(OSError, ValueError, KeyError):  # it is someone else's
                record = _read_record(folder)
                is_unchanged = all(_stamp(folder / name) == stamp for name, stamp in record["files"].items())
                is_in_place = record["name"] == folder.name and not folder.is_symlink()
                if is_unchanged and is_in_place and log.startswith((folder / LOG_FILE).read_bytes()):
                    kept[record["step"]] = folder
        return kept


def _duplicate(source: Path, target: Path) -> None:
    """A save never changes a file in place, so weights can be links. Files that people edit are copied."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".safetensors":
        with suppress(OSError):  # some file systems, such as those of object stores, have no hard links
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _read_record(folder: Path) -> dict[str, Any]:
    record = read_object(folder / _RECORD)
    if record.get("version") != VERSION:
        raise ValueError(f"{folder / _RECORD} has version {record.get('version')!r}, and not {VERSION}")
    return record


def _finish_dropping(folder: Path) -> None:
    """Delete what the record lists. If anything else is there, the folder gets its name back."""
    if (folder / _RECORD).exists():
        for name in _read_record(folder)["files"]:
            path = folder / inside(name, folder / _RECORD)
            path.unlink(missing_ok=True)
            with suppress(OSError):  # a folder stays while it holds anything
                path.parent.rmdir()
        (folder / _RECORD).unlink()
    if any(folder.iterdir()):
        folder.rename(folder.with_name(folder.name.removeprefix(_DROPPING)))
    else:
        folder.rmdir()
