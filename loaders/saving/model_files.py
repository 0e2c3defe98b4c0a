"""Which of a folder's files belong to the model that it holds, and so go when a save replaces that model.

An *entry file* is one that a reader starts from: a config, a single file of weights, or an index of shards.
"""

import re
from contextlib import suppress
from pathlib import Path

from loaders.errors import CheckpointError
from loaders.files import companions
from loaders.files.folder import Folder
from loaders.formats import meta, peft, sentence_transformers, transformers
from loaders.tensors.folders import WEIGHT_ENTRY_FILES, WEIGHT_FILES, single_file_or_index, weights_file

_SAVED_WEIGHTS = re.compile(
    r"model(-\d+-of-\d+(-[0-9a-f]{8})?)?\.safetensors|model\.safetensors\.index\.json"
)
_OPTIMIZER_FOLDER = re.compile(r"optimizer-[0-9a-f]{8}")


def model_files(folder: Folder) -> list[str]:
    """The files of the folder's model, if it holds one. Code and unlisted weights are left out."""
    has_weights = transformers.has_weights(folder) or folder.glob("*.safetensors")
    in_other_formats = [*meta.own_files(folder), *peft.own_files(folder), *_module_files(folder)]
    has_model = in_other_formats or (transformers.detect(folder) and has_weights)
    if not has_model:
        return []
    names = [*_backbone_files(folder), *in_other_formats, sentence_transformers.SETTINGS]
    return [name for name in dict.fromkeys(names) if folder.has(name)]


def saved_weights(folder: Folder) -> list[str]:
    """The files named as a save names a whole model's weights, whether or not an index lists them."""
    return [name for name in folder.glob("model*") if _SAVED_WEIGHTS.fullmatch(name)]


def optimizer_states(folder: Folder) -> list[str]:
    """The folders of optimizer state that saves have written, including saves that were then killed."""
    return sorted(path.name for path in folder.path.iterdir() if _is_optimizer_state(path))


def model_folders(folder: Folder) -> list[Folder]:
    """The folder, and the subfolder in which an older sentence-transformers model has its transformer."""
    try:
        backbone = sentence_transformers.backbone(folder)
    except CheckpointError:
        return [folder]
    return [folder] if backbone is folder else [folder, backbone]


def weight_entry_files(folder: Folder) -> list[str]:
    """The entry file of each set of weights in the folder that transformers could read as a whole model."""
    owned = {*model_files(folder), *saved_weights(folder)}
    candidates = [single_file_or_index(folder, single_file) for single_file in WEIGHT_FILES]
    candidates += _weights_named_by_config(folder)
    entries = [name for name in candidates if name and name in owned]
    if entries:
        return entries
    if transformers.detect(folder):
        with suppress(CheckpointError):
            name = weights_file(folder)  # quantising tools give the file a name of their own
            if "model" in name:
                return [name]
    return []


def entry_files(folder: Folder) -> list[str]:
    """Every name that an entry file may have, in an order in which they can go with no other model showing.

    A reader that misses the weights that it prefers takes the next best, so the least preferred go first.
    """
    weights = [*reversed(peft.WEIGHT_FILES), *_weights_named_by_config(folder), *reversed(WEIGHT_ENTRY_FILES)]
    return [meta.CONFIG, *weights, transformers.CONFIG, peft.CONFIG, sentence_transformers.MODULES]


def _weights_named_by_config(folder: Folder) -> list[str]:
    """The file that the config's `transformers_weights` names, if the folder has it."""
    try:
        named = folder.object(transformers.CONFIG).get("transformers_weights")
    except CheckpointError:
        return []
    return [name for name in transformers.own_files(folder) if name == named]


def _is_optimizer_state(path: Path) -> bool:
    """A folder that holds anything that a save does not write is someone else's."""
    if not _OPTIMIZER_FOLDER.fullmatch(path.name) or not path.is_dir() or path.is_symlink():
        return False
    names = (file.name for file in path.iterdir())
    return all(name == "optimizer.json" or _SAVED_WEIGHTS.fullmatch(name) for name in names)


def _backbone_files(folder: Folder) -> list[str]:
    companion_files = companions.present(folder, (*companions.ALL, sentence_transformers.TEXT_SETTINGS))
    return [*transformers.own_files(folder), *companion_files]


def _module_files(root: Folder) -> list[str]:
    """The list of a sentence-transformers model's modules, and the files in their subfolders."""
    if not sentence_transformers.detect(root):
        return []
    try:
        modules = sentence_transformers.modules(root)
    except CheckpointError:
        # The list names nothing that we know, but beside a model it would be in force for the new one too.
        return [sentence_transformers.MODULES] if transformers.detect(root) else []
    names = [sentence_transformers.MODULES]
    for _, subfolder in modules:
        if subfolder:
            names += [f"{subfolder}/{name}" for name in _backbone_files(root.sub(subfolder))]
    return names
