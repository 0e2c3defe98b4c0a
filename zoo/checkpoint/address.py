"""From the names that a caller gives to the folders of a model and of its adapter."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loaders.errors import CheckpointError
from loaders.files.atomic_switch import current_folder
from loaders.files.folder import FileSnapshot, Folder
from loaders.files.stored_file import inside
from loaders.formats import gguf, meta, peft, sentence_transformers, transformers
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
        return os.path.isabs(self.name)


@dataclass(frozen=True)
class Located:
    """`backbone` has the config and the weights, and `root` any sentence-transformers files.

    They are None for a registered name, as is `address`, which leads to this very model from any directory.
    """

    root: Folder | None = None
    backbone: Folder | None = None
    address: Address | None = None
    adapter: peft.Adapter | None = None
    is_named_by_adapter: bool = False  # whether the caller named only the adapter, and that its base


def locate(given: Address | None, adapter: str | Literal[False] | None, snapshot: FileSnapshot) -> Located:
    """`given` may be a model, an adapter that names its base, or both in one folder.

    With `adapter=False`, an adapter that lies beside the model is left out.
    """
    root, address = _open(given, snapshot) if given else (None, None)
    adapter_root = _open(Address(adapter), snapshot)[0] if adapter else None
    if root and adapter is None and _has_unmerged_adapter(sentence_transformers.backbone(root)):
        adapter_root = root
    found = peft.Adapter(_with_adapter(adapter_root)) if adapter_root else None
    if root is None:
        return Located(adapter=found)
    backbone = sentence_transformers.backbone(root)
    is_named_by_adapter = bool(found and _is_same(backbone, found.folder) and not _has_model(backbone))
    if found and is_named_by_adapter:
        root, address = _open(_base_of(found), snapshot)
        backbone = sentence_transformers.backbone(root)
    if peft.detect(backbone) and not (found and _is_same(backbone, found.folder)):
        if not _has_model(backbone):
            raise CheckpointError(f"{backbone.path} is itself an adapter, and has no model of its own")
        # A digest shows that the adapter was trained on the bare weights.
        if found and not (is_named_by_adapter and found.trained_base.digest):
            raise CheckpointError(
                f"{backbone.path} has an adapter of its own, and only one can be merged, so that one or the "
                f"one in {found.folder.path} would be left out. To use both, load the first and save it; to "
                f"do without it, move its {peft.CONFIG} away"
            )
    if adapter_root and sentence_transformers.detect(adapter_root):
        root = adapter_root
    return Located(root, backbone, address, found, is_named_by_adapter)


def open_adapter(name: str, snapshot: FileSnapshot) -> peft.Adapter:
    root, _ = _open(Address(name), snapshot)
    return peft.Adapter(_with_adapter(root))


def _base_of(adapter: peft.Adapter) -> Address:
    config, trained = adapter.config, adapter.trained_base
    if config.base:
        return Address(config.base, config.revision)
    if trained.repository:
        return Address(trained.repository, config.revision, trained.subfolder, trained.gguf_file)
    raise CheckpointError(
        f"the adapter in {adapter.folder.path} names no base model; load the base with adapter="
    )


def _is_same(first: Folder, second: Folder) -> bool:
    return first.path.resolve() == second.path.resolve()


def _has_unmerged_adapter(folder: Folder) -> bool:
    if not peft.detect(folder):
        return False
    if transformers.is_unversioned_save(folder) and transformers.has_weights(folder):
        raise CheckpointError(
            f"{folder.path} has an adapter beside weights that may or may not have it merged in. If zoo "
            f"saved them from that adapter, they have: pass adapter=False, or move its {peft.CONFIG} away. "
            "If they lack it, name the folder as adapter= too"
        )
    return True


def _with_adapter(root: Folder) -> Folder:
    if not peft.detect(folder := sentence_transformers.backbone(root)):
        raise CheckpointError(f"{folder.path} has no {peft.CONFIG}")
    return folder


def _has_model(folder: Folder) -> bool:
    """Some trainers put the base's config beside an adapter, without the base's weights."""
    if not transformers.detect(folder):
        return bool(meta.own_files(folder))
    if transformers.has_weights(folder):
        return True
    is_quantized = "quantization_config" in transformers.read_config(folder)  # its file may have any name
    return is_quantized and any(
        "model" in name for name in folder.glob("*.safetensors") if "adapter" not in name
    )


def _open(given: Address, snapshot: FileSnapshot) -> tuple[Folder, Address]:
    """The folder, and an address for it that neither another directory nor a later commit changes."""
    name, path = given.name, Path(os.path.expanduser(given.name))
    subfolder = inside(given.subfolder or "", "subfolder=")
    gguf_file = inside(given.gguf_file or "", "gguf_file=")
    if path.is_file():
        if not gguf.is_gguf(path):
            raise NotADirectoryError(f"{name} is a file; name the checkpoint's folder")
        if subfolder or gguf_file:
            raise NotADirectoryError(f"{name} is a file, so it has no {subfolder or gguf_file} within it")
        return gguf.GgufFolder(Folder(path.absolute().parent, snapshot), path.name), Address(
            os.path.abspath(path)
        )
    if name and path.is_dir():
        folder = current_folder(path.absolute() / subfolder, snapshot)
        address = Address(os.path.abspath(path / subfolder / gguf_file))
    elif name.count("/") > 1 or name.startswith(("/", ".", "~")) or path.suffix == ".gguf":
        raise FileNotFoundError(f"there is no {'file' if path.suffix == '.gguf' else 'folder'} {name}")
    else:
        folder, commit = _open_repository(name, given.revision, subfolder, snapshot)
        address = Address(name, commit, subfolder or None, gguf_file or None)
    return (gguf.GgufFolder(folder, gguf_file) if gguf_file else folder), address


def _open_repository(
    name: str, revision: str | None, subfolder: str, snapshot: FileSnapshot
) -> tuple[Folder, str]:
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
