"""Which of a folder's files belong to the model that it holds, and so go when a save replaces that model."""

import re
from contextlib import suppress
from pathlib import Path

from loaders.errors import CheckpointError
from loaders.files import companions
from loaders.files.folder import Folder
from loaders.formats import meta, peft, sentence_transformers, transformers
from loaders.tensors.sources import WEIGHT_FILES, format_start, weights_file

ADAPTER_WEIGHTS = (peft.WEIGHTS, "adapter_model.bin")  # in order of preference
_SAVED_WEIGHTS = re.compile(
    r"model(-\d+-of-\d+(-[0-9a-f]{8})?)?\.safetensors|model\.safetensors\.index\.json"
)
_OPTIMIZER = re.compile(r"optimizer-[0-9a-f]{8}")


def model_files(folder: Folder) -> list[str]:
    """Nothing, if the folder holds no model. Code, and weights that nothing names, are left out."""
    has_weights = transformers.has_weights(folder) or folder.glob("*.safetensors")
    others = [*meta.own_files(folder), *peft.own_files(folder), *_module_files(folder)]
    if not (others or (transformers.detect(folder) and has_weights)):
        return []
    names = [*_backbone_files(folder), *others, sentence_transformers.SETTINGS]
    return list(filter(folder.has, dict.fromkeys(names)))


def saved_weights(folder: Folder) -> list[str]:
    """The files with the names that a save gives to a whole model's weights, whether or not any is listed."""
    return list(filter(_SAVED_WEIGHTS.fullmatch, folder.glob("model*")))


def optimizer_states(folder: Folder) -> list[str]:
    """The folders of optimizer state that saves have written, even such as were then killed."""
    return sorted(path.name for path in folder.path.iterdir() if _is_optimizer_state(path))


def model_places(folder: Folder) -> list[Folder]:
    """The folder, and the subfolder in which an older sentence-transformers model has its transformer."""
    with suppress(CheckpointError):
        if (backbone := sentence_transformers.backbone(folder)) is not folder:
            return [folder, backbone]
    return [folder]


def weight_starts(folder: Folder) -> list[str]:
    """For each format in which the folder has a whole model for transformers, the file to start from."""
    owned = {*model_files(folder), *saved_weights(folder)}
    starts = [format_start(folder, single) for single in WEIGHT_FILES] + _named_starts(folder)
    if found := [start for start in starts if start and start in owned]:
        return found
    if transformers.detect(folder):
        with suppress(CheckpointError):
            # Quantising tools give the file a name of their own.
            return [name for name in [weights_file(folder)] if "model" in name]
    return []


def entry_files(folder: Folder) -> list[str]:
    """The files that readers start from, in an order in which they can go without another model showing.

    A reader that misses the weights that it prefers takes the next best, so those go first.
    """
    whole = [f"{single}{ending}" for single in WEIGHT_FILES for ending in ("", ".index.json")]
    weights = [*reversed(ADAPTER_WEIGHTS), *_named_starts(folder), *reversed(whole)]
    return [meta.CONFIG, *weights, transformers.CONFIG, peft.CONFIG, sentence_transformers.MODULES]


def _named_starts(folder: Folder) -> list[str]:
    """The file of weights that the config names, if it does."""
    try:
        named = folder.object(transformers.CONFIG).get("transformers_weights")
    except CheckpointError:
        return []
    return [name for name in transformers.own_files(folder) if name == named]


def _is_optimizer_state(path: Path) -> bool:
    if not _OPTIMIZER.fullmatch(path.name) or not path.is_dir() or path.is_symlink():
        return False
    return all(
        part.name == "optimizer.json" or _SAVED_WEIGHTS.fullmatch(part.name) for part in path.iterdir()
    )


def _backbone_files(folder: Folder) -> list[str]:
    beside = companions.present(folder, (*companions.ALL, sentence_transformers.TEXT_SETTINGS))
    return [*transformers.own_files(folder), *beside]


def _module_files(root: Folder) -> list[str]:
    try:
        modules = sentence_transformers.modules(root) if sentence_transformers.detect(root) else []
    except CheckpointError:  # it names nothing that we know, but would be in force for the new model
        return [sentence_transformers.MODULES] if transformers.detect(root) else []
    within = [f"{place}/{name}" for _, place in modules if place for name in _backbone_files(root.sub(place))]
    return [sentence_transformers.MODULES, *within] if modules else []
