"""The folder of a `zoo train` run, and the order in which the run takes its records."""

import hashlib
import itertools
import json
import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from loaders.files import companions
from loaders.files.atomic_switch import current_folder
from loaders.files.stored_file import read_object
from loaders.saving.export import tidy
from loaders.saving.outputs import locked, weight_files, write_whole
from loaders.saving.ownership import model_files
from zoo.checkpoint.address import Address
from zoo.checkpoint.checkpoint import Checkpoint

VERSION = 1
_LOCK = ".zoo-training.lock"
_SIZES = ("width", "depth", "vocabulary", "heads")
_SAMPLED_PARTS = 64
_SAMPLED_BYTES = 4096
# Earlier runs did not record these, so they are fixed from the first time that such a run is resumed.
_LATER_SETTINGS = ("records_digest", "ignore", "freeze", "router_loss", "reference_adapter")
_DIGESTS = {
    "data_digest": "other records",
    "records_digest": "records that differ in a field such as tools or system",
    "reference_adapter": "other contents in the folder that --lora names, which DPO compares with",
}


def batches(records: int, size: int, seed: int) -> Iterator[list[int]]:
    """The records of each step. Every epoch has an order of its own, and its last step may be smaller."""
    for epoch in itertools.count():
        order = random.Random(f"{seed}/{epoch}").sample(range(records), records)
        yield from (order[start : start + size] for start in range(0, records, size))


def data_digest(records: Iterable[Mapping[str, Any]], whole: bool = False) -> str:
    """Of the `whole` records, or else of their texts and messages alone."""
    contents = [
        record if whole else record.get("text") or record.get("messages") or record for record in records
    ]
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def model_identity(model: str) -> str:
    """A Hub id, or for a folder, which may be moved, a digest of its config and a little of its weights."""
    folder = Path(os.path.expanduser(model))
    if not folder.exists():
        return model
    digest = hashlib.sha256()
    for path in filter(Path.is_file, [folder, folder / "config.json", *weight_files(folder)]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(_SAMPLED_PARTS):
                file.seek(size * part // _SAMPLED_PARTS)
                digest.update(file.read(_SAMPLED_BYTES))
    return f"sha256:{digest.hexdigest()[:16]}"


def text_identity(model: str) -> str:
    """A digest of a folder's tokenizer and chat templates, which decide the tokens that are learnt."""
    folder = current_folder(Path(os.path.expanduser(model)))
    digest = hashlib.sha256()
    for name in companions.present(folder, (*companions.TOKENIZER, *companions.TEMPLATES)):
        digest.update(folder.read(name))
    return f"sha256:{digest.hexdigest()[:16]}"


class RunFolder:
    """`fixed` are the settings that decide what a step learns, and so cannot change on resuming."""

    def __init__(self, path: Path, origin: Address, fixed: Mapping[str, Any], resume: bool) -> None:
        self.path, self.origin, self.fixed = path, origin, dict(fixed)
        self.model = os.path.join(origin.name, origin.subfolder) if origin.subfolder else origin.name
        self.settings, self.log = path / "train.json", path / "losses.jsonl"
        self.stored: dict[str, Any] = {}  # the settings of the run that is resumed
        self._board: Any = None
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"the output {path} is a file, but must be a folder")
        self.saved = self._holds_save()
        if not self.saved:
            self._check_unused()
            return
        if not resume:
            raise ValueError(f"{path} already holds a model; pass --resume to go on, or another --output")
        self.stored = read_object(self.settings)
        if fixed["router_loss"] is None:
            # Runs that did not record it had no such loss by default, whatever their config said.
            self.fixed["router_loss"] = self.stored.get("router_loss", 0.0)
        self._check_settings()
        self._check_model()
        tidy(path)  # if the run was killed in its last save, no later one would do so

    @property
    def dtype(self) -> str:
        """What to compute in. The saved master weights are float32 whatever it was."""
        return self.stored.get("dtype", "auto")

    @property
    def revision(self) -> str | None:
        """The commit that the run began with, wherever its branch has moved since."""
        return self.stored.get("commit") or self.origin.revision

    @property
    def is_model(self) -> bool:
        """Whether MODEL names this folder."""
        folder = Path(os.path.expanduser(self.model))
        return folder.is_dir() and folder.samefile(self.path)

    def require_first_model(self, reason: str) -> None:
        if self.is_model:
            raise ValueError(f"{reason}, so name that as MODEL, and not {self.path}")

    def _holds_save(self) -> bool:
        return any(map(current_folder(self.path).has, ("config.json", "adapter_config.json")))

    def _check_unused(self) -> None:
        """Only a run that ended before its first save was whole may have left files with our names."""
        with suppress(OSError, ValueError):
            if "data_digest" in read_object(self.settings):
                return
        owned = [self.path / name for name in model_files(current_folder(self.path))]
        for path in (*weight_files(self.path), *owned, self.settings, self.log):
            if path.exists():
                raise ValueError(f"{self.path} already holds {path.name}; pass another --output")

    def _check_settings(self) -> None:
        if (version := self.stored.get("version")) != VERSION:
            raise CheckpointError(
                f"{self.settings} has version {version!r}, but this zoo reads version {VERSION}"
            )
        for name, value in self.fixed.items():
            stored = self.stored.get(name)
            if stored == value or (name in _LATER_SETTINGS and name not in self.stored):
                continue
            cause = f": it began with {_DIGESTS[name]}" if name in _DIGESTS else ""
            raise ValueError(
                f"the run in {self.path} has {name} {stored}, so cannot go on with {value}{cause}. "
                "Give what it began with, or start a new run from its model with another --output"
            )

    def _check_model(self) -> None:
        """MODEL must be what the run began with, or the run's own folder."""
        stored, given = self.stored, self.origin
        if self.is_model:
            return
        revisions = [stored[name] for name in ("revision", "commit") if name in stored]
        if revisions and given.revision not in revisions:
            began = f"--revision {revisions[0]}" if revisions[0] else "no --revision"
            raise ValueError(f"the run in {self.path} began with {began}, so must go on in the same way")
        if "model_identity" in stored:
            same = stored["model_identity"] == model_identity(self.model)
        else:  # an older run, of which only the sizes can be compared
            family = Checkpoint(
                given.name, revision=given.revision, subfolder=given.subfolder, config_only=True
            ).family
            own = Checkpoint(self.path, config_only=True).family
            same = type(family) is type(own) and all(getattr(family, x) == getattr(own, x) for x in _SIZES)
        if not same:
            raise ValueError(
                f"the run in {self.path} began with {stored.get('model', 'another model')}, and {self.model} "
                f"is not that model now; name that one, or {self.path} itself, to go on"
            )
        if "text_identity" in stored and stored["text_identity"] != text_identity(self.model):
            raise ValueError(
                f"the tokenizer or the chat template of {self.model} has changed since the run "
                f"began; restore it, or name {self.path} itself as MODEL to go on with the run's own"
            )

    @contextmanager
    def recording(self, dtype: str, loaded: Address | None, done: int) -> Iterator[None]:
        """Keep other runs out, record the settings, and drop the log of any steps after the last save.

        `loaded` is where the model in training came from.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(locked(self.path / _LOCK, f"another zoo train is writing to {self.path}"))
            if self._holds_save() != self.saved:
                raise ValueError(f"{self.path} changed while the model was loading; pass another --output")
            # A log is this run's only beside its settings, so it is cut before them and made after them.
            if self.log.exists():
                with self.log.open("r+b") as log:
                    log.truncate(sum(map(len, itertools.islice(log, done))))
            if (settings := self._settings(dtype, loaded) | self.stored) != self.stored:
                write_whole(self.settings, json.dumps(settings) + "\n")
            self.log.touch()
            if find_spec("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                self._board = SummaryWriter(str(self.path / "tensorboard"), purge_step=done + 1)
                stack.callback(self._board.close)
            yield

    def _settings(self, dtype: str, loaded: Address | None) -> dict[str, Any]:
        settings: dict[str, Any] = {"version": VERSION, "dtype": dtype}
        for name, value in self.fixed.items():
            if value is not None or name in _LATER_SETTINGS:
                settings[name] = value
        if self.is_model:
            return settings
        settings["revision"] = self.origin.revision
        if loaded and loaded.name == self.origin.name and loaded.revision:
            settings["commit"] = loaded.revision
        settings["text_identity"] = text_identity(self.model)
        if not self.saved:
            settings |= {"model": self.model, "model_identity": model_identity(self.model)}
        return settings

    def sync_log(self) -> None:
        """Called before a save, so that even a loss of power leaves the log of every saved step."""
        with self.log.open("ab") as log:
            os.fsync(log.fileno())

    def note(self, step: int, measured: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in measured.items()}
        with self.log.open("a") as log:
            print(json.dumps({"step": step, **finite}), file=log)
        if self._board:
            for name, value in measured.items():
                self._board.add_scalar(name, value, step)
            self._board.flush()
