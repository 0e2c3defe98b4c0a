"""Refuses an adapter that may be a leftover, beside weights into which it is already merged.

An adapter beside a model is merged into it, as transformers does. But a save of zoo's that has no
`zoo_save_version` may have been written over the adapter that it was made from, and merging that adapter a
second time would give wrong results without an error.
"""

from pathlib import Path

import torch

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.formats import peft, transformers
from loaders.tensors.sources import Source


def require_unmerged(adapter: peft.Adapter) -> None:
    """Refuse a folder whose weights may hold its adapter already, unless the tensors show otherwise."""
    folder = adapter.folder
    if _is_ruled_out_by_config(folder) or _has_weights_of_named_base(adapter):
        return
    raise CheckpointError(
        f"{folder.path} has an adapter beside weights that may or may not have it merged in. If they have "
        f"it, pass adapter=False, or move its {peft.CONFIG} away. If they lack it, name the folder as "
        "adapter= too"
    )


def _is_ruled_out_by_config(folder: Folder) -> bool:
    """Whether the folder cannot be such a save. Those spell the dtype twice, as some other tools do too."""
    config = folder.object(transformers.CONFIG)
    if transformers.VERSION_FIELD in config:  # a save with a version removes any adapter, so this came later
        return True
    return not ({"dtype", "torch_dtype"} <= config.keys() and transformers.has_weights(folder))


def _has_weights_of_named_base(adapter: peft.Adapter) -> bool:
    """Whether the weights beside the adapter are a copy of the base that it names, if that is at hand."""
    base = Folder(Path(adapter.config.base))
    if not base.path.is_absolute() or base.path.resolve() == adapter.folder.path.resolve():
        return False
    # A base that has an adapter too may itself be such a save.
    if not transformers.has_weights(base) or peft.detect(base):
        return False
    return _are_identical(_open_weights(adapter.folder), _open_weights(base))


def _open_weights(folder: Folder) -> Source:
    return transformers.open_weights(folder, transformers.read_config(folder))


def _are_identical(first: Source, second: Source) -> bool:
    if first.tensors != second.tensors:
        return False
    return all(torch.equal(_bytes(first, name), _bytes(second, name)) for name in first.tensors)


def _bytes(source: Source, name: str) -> torch.Tensor:
    return source.read(name).contiguous().view(-1).view(torch.uint8)
