"""Finding the weights of a folder in the Hugging Face layout: one file, or shards with an index."""

from pathlib import Path

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.tensors.files import open_file
from loaders.tensors.shards import Shards, listed_shards
from loaders.tensors.sources import Source

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
# The files that a reader of weights may start from, in order of preference.
WEIGHT_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def open_folder(path: Path) -> Source:
    """The tensors of a folder in the Hugging Face layout."""
    folder = Folder(path)
    return open_entry_file(folder, weights_file(folder))


def open_entry_file(folder: Folder, start: str) -> Source:
    """The tensors that the file `start` holds or, if it is an index of shards, lists."""
    if not start.endswith(".json"):
        return open_file(folder, start)
    shards = Shards(folder, start)
    shards.open(shards.files)
    return shards.at_hand


def weights_file(folder: Folder) -> str:
    """The file that holds or lists the weights of a folder in the Hugging Face layout."""
    for single_file in WEIGHT_FILES:
        if name := single_file_or_index(folder, single_file):
            return name
    # Quantising tools give their one file, or their one index, a name of their own.
    for pattern in ("*.safetensors.index*.json", "*.safetensors"):
        candidates = [name for name in folder.glob(pattern) if not name.startswith("adapter_model")]
        if len(candidates) == 1:
            return candidates[0]
    raise CheckpointError(f"{folder.path} has no model.safetensors, pytorch_model.bin or index of shards")


def single_file_or_index(folder: Folder, single_file: str) -> str | None:
    """Whichever the folder has its weights in: `single_file`, or the index of shards in the same format."""
    index = f"{single_file}.index.json"
    if not folder.has(single_file):
        return index if folder.has(index) else None
    if not folder.has(index):
        return single_file
    shards = set(listed_shards(folder, index).values())
    # transformers leaves an index behind when it saves one file over shards, and some indexes name that file.
    if shards <= {single_file} or not all(map(folder.has, shards)):
        return single_file
    if single_file in shards:
        return index
    raise CheckpointError(
        f"{folder.path} has both {single_file} and {index} with all its shards, which may be two models; "
        "move the one that you do not mean out of the folder"
    )
