"""From the names that a caller gives to the folders of a model and of its adapter."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from loaders.errors import CheckpointError
from loaders.files.atomic_switch import current_folder
from loaders.files.folder import FileSnapshot, Folder
from loaders.files.listed_names import inside
from loaders.formats import gguf, meta, peft, sentence_transformers, transformers
from zoo.checkpoint.lora.leftovers import require_unmerged
from zoo.models import registry


@dataclass(frozen=True)
class Address:
    """Where a model is: in a folder, a GGUF file or a Hub repository, or within one of those."""

    name: str
    revision: str | None = None
    subfolder: str | None = None
    gguf_file: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether an address that `locate` returned is on this machine. Such a one has an absolute path."""
        return os.path.isabs(self.name)


@dataclass(frozen=True)
class Located:
    """The folders of a model and its adapter. A model with random weights has no folder and no address."""

    root: Folder | None = None  # it has any files of sentence-transformers
    backbone: Folder | None = None  # it has the config and the weights, and is usually the same as `root`
    address: Address | None = None  # it leads to this very model from any directory, and after later commits
    adapter: peft.Adapter | None = None
    is_named_by_adapter: bool = False  # whether the caller named only the adapter, which named its base


def name_as_text(option: str, value: Any) -> str | None:
    """The value of an `option` that takes a name or a path, and may be left out."""
    if not isinstance(value, str | os.PathLike | None):
        raise ValueError(f"{option} must be a name or a path, not {value!r:.80}")
    return None if value is None else os.fspath(value)


def locate(
    requested: Address | None, adapter_name: str | Literal[False] | None, snapshot: FileSnapshot
) -> Located:
    """`requested` may be a model, an adapter that names its base, or both in one folder.

    It is None for random weights. If `adapter_name` is False, an adapter beside the model is left out.
    """
    if requested is None:
        return Located(adapter=open_adapter(adapter_name, snapshot) if adapter_name else None)

    root, address = _open(requested, snapshot)
    backbone = sentence_transformers.backbone(root)
    if adapter_name:
        adapter_root, _ = _open(Address(adapter_name), snapshot)
        adapter = _adapter_in(adapter_root)
    elif adapter_name is None and peft.detect(backbone):
        adapter_root = root
        adapter = _adapter_in(root)
        require_unmerged(adapter)
    else:
        _require_model(backbone)
        return Located(root, backbone, address)

    is_named_by_adapter = _is_same_folder(backbone, adapter.folder) and not _has_model(backbone)
    if is_named_by_adapter:
        root, address = _open(_base_of(adapter), snapshot)
        backbone = sentence_transformers.backbone(root)
    if not _is_same_folder(backbone, adapter.folder):
        _require_model(backbone)
        # A recorded digest shows that the adapter was trained on the base's weights without another adapter.
        if not (is_named_by_adapter and adapter.trained_base.digest):
            _require_no_other_adapter(backbone, adapter)
    if sentence_transformers.detect(adapter_root):
        root = adapter_root
    return Located(root, backbone, address, adapter, is_named_by_adapter)


def open_adapter(name: str, snapshot: FileSnapshot) -> peft.Adapter:
    root, _ = _open(Address(name), snapshot)
    return _adapter_in(root)


def _adapter_in(root: Folder) -> peft.Adapter:
    folder = sentence_transformers.backbone(root)
    if not peft.detect(folder):
        raise CheckpointError(f"{folder.path} has no {peft.CONFIG}")
    return peft.Adapter(folder)


def _base_of(adapter: peft.Adapter) -> Address:
    config = adapter.config
    record = adapter.trained_base
    if config.base:
        return Address(config.base, config.revision)
    if record.repository:
        return Address(record.repository, config.revision, record.subfolder, record.gguf_file)
    raise CheckpointError(
        f"the adapter in {adapter.folder.path} names no base model; load the base with adapter="
    )


def _require_model(backbone: Folder) -> None:
    if peft.detect(backbone) and not _has_model(backbone):
        raise CheckpointError(f"{backbone.path} is itself an adapter, and has no model of its own")


def _require_no_other_adapter(backbone: Folder, adapter: peft.Adapter) -> None:
    if peft.detect(backbone):
        raise CheckpointError(
            f"{backbone.path} has an adapter of its own, and only one can be merged, so that one or the "
            f"one in {adapter.folder.path} would be left out. To use both, load the first and save it; to "
            f"do without it, move its {peft.CONFIG} away"
        )


def _is_same_folder(first: Folder, second: Folder) -> bool:
    return first.path.resolve() == second.path.resolve()


def _has_model(folder: Folder) -> bool:
    """Whether it has a model's weights. Some trainers put the base's config alone beside an adapter."""
    if not transformers.detect(folder):
        return bool(meta.own_files(folder))
    if transformers.has_weights(folder):
        return True
    if "quantization_config" not in transformers.read_config(folder):
        return False
    # The weights of a quantised model may be in a file of any name.
    return any("model" in name and "adapter" not in name for name in folder.glob("*.safetensors"))


def _open(requested: Address, snapshot: FileSnapshot) -> tuple[Folder, Address]:
    """The folder, and an address for it that neither another directory nor a later commit changes."""
    name = requested.name
    path = Path(os.path.expanduser(name))
    subfolder = inside(requested.subfolder or "", "subfolder=")
    gguf_file = inside(requested.gguf_file or "", "gguf_file=")

    if path.is_file():
        if not gguf.is_gguf(path):
            raise NotADirectoryError(f"{name} is a file; name the checkpoint's folder")
        if subfolder or gguf_file:
            raise NotADirectoryError(f"{name} is a file, so it has no {subfolder or gguf_file} within it")
        folder = Folder(path.absolute().parent, snapshot)
        gguf_file = path.name
        address = Address(os.path.abspath(path))
    elif name and path.is_dir():
        folder = current_folder(path.absolute() / subfolder, snapshot)
        address = Address(os.path.abspath(path / subfolder / gguf_file))
    elif path.suffix == ".gguf":
        raise FileNotFoundError(f"there is no file {name}")
    elif name.count("/") > 1 or name.startswith(("/", ".", "~")):  # no Hub id looks like that
        raise FileNotFoundError(f"there is no folder {name}")
    else:
        folder, commit = _open_repository(name, requested.revision, subfolder, snapshot)
        address = Address(name, commit, subfolder or None, gguf_file or None)

    if gguf_file:
        folder = gguf.GgufFolder(folder, gguf_file)
    return folder, address


def _open_repository(
    name: str, revision: str | None, subfolder: str, snapshot: FileSnapshot
) -> tuple[Folder, str]:
    """A Hub repository as a folder, and the commit that `revision` stands for."""
    from loaders.files.hub import HubError, open_repository

    try:
        repository = open_repository(name, revision, subfolder, snapshot)
    except HubError as error:
        if "/" in name or registry.find(name) or not error.may_be_misnamed:
            raise
        raise ValueError(
            f"{name!r} is no folder, registered name or Hub id. {registry.nearest(name)}"
        ) from None
    return repository, repository.commit
