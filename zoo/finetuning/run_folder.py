"""The output folder of a run: whether a run may start or resume there, and its train.json.

train.json holds the run's settings, meaning all that decides what a step learns, and the model that the run
began with. A run resumes only if these are the same.
"""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.atomic_switch import current_folder
from loaders.files.atomic_write import locked, write_whole
from loaders.files.json_files import read_object
from loaders.saving.export import tidy
from loaders.saving.model_files import model_files
from loaders.saving.output_checks import weight_files
from zoo.checkpoint.address import Address
from zoo.finetuning.digests import model_identity, text_identity
from zoo.finetuning.run_log import LOG_FILE, RunLog, truncate_log

VERSION = 1  # of train.json
SETTINGS_FILE = "train.json"
_LOCK_FILE = ".zoo-training.lock"

# What a train.json of this version may lack, and how a warning calls it. Resuming cannot check such an entry,
# so it warns, records the present value, and holds the run to that afterwards. Any other setting that
# train.json lacks is None.
_MAY_BE_UNRECORDED = {
    "records_digest": "the fields of its records other than text and messages, such as tools or system",
    "ignore": "--ignore",
    "freeze": "--freeze",
    "router_loss": "--router-loss",
    "reference_adapter": "the contents of the folder that --lora names",
    "revision": "--revision",
    "text_identity": "the tokenizer and chat template of MODEL",
}
# What it means that a digest differs.
_DIGEST_CHANGES = {
    "data_digest": "other records",
    "records_digest": "records that differ in a field such as tools or system",
    "reference_adapter": "other contents in the folder that --lora names, which DPO compares with",
}


class RunFolder:
    """The folder `path`, for a run with these `settings` on the model at `origin`, the command's MODEL.

    Raises unless the folder is unused, or the run may `resume` the one that is saved there.
    """

    def __init__(self, path: Path, origin: Address, settings: Mapping[str, Any], resume: bool) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"the output {path} is a file, but must be a folder")
        self.path = path
        self.has_save = self._holds_save()
        self._origin = origin
        self._model = os.path.join(origin.name, origin.subfolder) if origin.subfolder else origin.name
        self._settings = dict(settings)
        self._settings_file = path / SETTINGS_FILE
        self._stored: dict[str, Any] = {}  # the train.json of the run that is resumed
        if not self.has_save:
            self._check_unused()
        elif resume:
            self._open_saved_run()
        else:
            raise ValueError(f"{path} already holds a model; pass --resume to go on, or another --output")

    @property
    def dtype(self) -> str:
        """What the run has computed in. Its saved master weights are float32, so they do not tell."""
        return self._stored.get("dtype", "auto")

    @property
    def revision(self) -> str | None:
        """The commit that the run began with, wherever its branch has moved since."""
        return self._stored.get("commit") or self._origin.revision

    @property
    def router_loss(self) -> float | str | None:
        """The value of --router-loss. A resumed run keeps its first one if the flag is left out."""
        return self._settings["router_loss"]

    @property
    def is_origin(self) -> bool:
        """Whether MODEL names this very folder, in place of the model that the run began with."""
        folder = Path(os.path.expanduser(self._model))
        return folder.is_dir() and self.path.is_dir() and folder.samefile(self.path)

    def _holds_save(self) -> bool:
        folder = current_folder(self.path)
        return folder.has("config.json") or folder.has("adapter_config.json")

    def _check_unused(self) -> None:
        """Refuse to write over files, unless a run left them that ended before its first save was whole."""
        with suppress(OSError, ValueError):
            if "data_digest" in read_object(self._settings_file):
                return
        model_paths = [self.path / name for name in model_files(current_folder(self.path))]
        for path in (*weight_files(self.path), *model_paths, self._settings_file, self.path / LOG_FILE):
            if path.exists():
                raise ValueError(f"{self.path} already holds {path.name}; pass another --output")

    def _open_saved_run(self) -> None:
        self._stored = read_object(self._settings_file)
        version = self._stored.get("version")
        if version != VERSION:
            raise CheckpointError(
                f"{self._settings_file} has version {version!r}, but this zoo reads version {VERSION}"
            )
        if self._settings["router_loss"] is None:
            # A run that did not record it had no such loss by default, whatever its model's config said.
            self._settings["router_loss"] = self._stored.get("router_loss", 0.0)
        self._check_settings()
        if not self.is_origin:
            self._check_origin()
        self._warn_of_unchecked()
        tidy(self.path)  # if the run was killed in its last save, no later save would finish that one

    def _check_settings(self) -> None:
        for name, value in self._settings.items():
            if name in _MAY_BE_UNRECORDED and name not in self._stored:
                continue
            stored_value = self._stored.get(name)
            if stored_value != value:
                cause = f": it began with {_DIGEST_CHANGES[name]}" if name in _DIGEST_CHANGES else ""
                raise ValueError(
                    f"the run in {self.path} has {name} {stored_value}, so cannot go on with {value}{cause}. "
                    "Give what it began with, or start a new run from its model with another --output"
                )

    def _check_origin(self) -> None:
        """Check that MODEL is the model that the run began with."""
        stored = self._stored
        if "model_identity" not in stored:
            raise ValueError(
                f"{self._settings_file} does not record the model that the run began with, so {self._model} "
                f"cannot be checked against it; name {self.path} itself as MODEL to go on"
            )
        revisions = [stored[name] for name in ("revision", "commit") if name in stored]
        if revisions and self._origin.revision not in revisions:
            flag = f"--revision {revisions[0]}" if revisions[0] else "no --revision"
            raise ValueError(f"the run in {self.path} began with {flag}, so must go on in the same way")
        if stored["model_identity"] != model_identity(self._model):
            raise ValueError(
                f"the run in {self.path} began with {stored.get('model', 'another model')}, and "
                f"{self._model} is not that model now; name that one, or {self.path} itself, to go on"
            )
        if "text_identity" in stored and stored["text_identity"] != text_identity(self._model):
            raise ValueError(
                f"the tokenizer or the chat template of {self._model} has changed since the run "
                f"began; restore it, or name {self.path} itself as MODEL to go on with the run's own"
            )

    def _warn_of_unchecked(self) -> None:
        """Tell the user what could not be checked, because train.json lacks it."""
        needed = set(self._settings)
        if not self.is_origin:
            needed |= {"revision", "text_identity"}
        if self._settings["records_digest"] == self._stored["data_digest"]:  # that one covered every field
            needed.remove("records_digest")
        unrecorded = needed - self._stored.keys()
        unchecked = [description for name, description in _MAY_BE_UNRECORDED.items() if name in unrecorded]
        if unchecked:
            warnings.warn(
                f"{self._settings_file} does not record these, so a change since the run began would go "
                f"unnoticed: {'; '.join(unchecked)}. The run is held to their present values from now on",
                stacklevel=2,
            )

    @contextmanager
    def open_for_writing(self, dtype: str, loaded_from: Address | None, steps_done: int) -> Iterator[RunLog]:
        """Keep other runs out, write train.json, and open the log after `steps_done`.

        `dtype` and `loaded_from` are those of the model that is being trained.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / _LOCK_FILE, f"another zoo train is writing to {self.path}"):
            if self._holds_save() != self.has_save:
                raise ValueError(f"{self.path} changed while the model was loading; pass another --output")
            # A log counts as this run's only beside its train.json. So that a kill leaves no other state, the
            # log is cut before that is written, and created after it.
            truncate_log(self.path, steps_done)
            entries = self._present_entries(dtype, loaded_from) | self._stored
            if entries != self._stored:
                write_whole(self._settings_file, json.dumps(entries) + "\n")
            with closing(RunLog(self.path, steps_done)) as log:
                yield log

    def _present_entries(self, dtype: str, loaded_from: Address | None) -> dict[str, Any]:
        """What train.json would hold for the present command."""
        entries: dict[str, Any] = {"version": VERSION, "dtype": dtype}
        for name, value in self._settings.items():
            if value is not None or name in _MAY_BE_UNRECORDED:
                entries[name] = value
        if self.is_origin:  # then the command tells nothing of the model that the run began with
            return entries
        entries["revision"] = self._origin.revision
        if loaded_from and loaded_from.name == self._origin.name and loaded_from.revision:
            entries["commit"] = loaded_from.revision
        entries["text_identity"] = text_identity(self._model)
        if not self.has_save:
            entries["model"] = self._model
            entries["model_identity"] = model_identity(self._model)
        return entries
