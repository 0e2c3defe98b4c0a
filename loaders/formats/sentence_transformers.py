"""The files that sentence-transformers puts around a model: `modules.json`, and the modules that it lists."""

import json
from pathlib import PurePosixPath

from loaders.errors import CheckpointError
from loaders.files.folder import Files, Folder
from loaders.files.stored_file import inside, parse_json
from loaders.tensors.sources import WEIGHT_FILES

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
TEXT_SETTINGS = "sentence_*_config.json"  # older releases named the file after the architecture


def detect(root: Files) -> bool:
    return root.has(MODULES)


def modules(root: Files) -> list[tuple[str, str]]:
    """Each module's class and folder. A class from another package keeps its full name."""
    file = root.path / MODULES
    entries = parse_json(root.read(MODULES), file)
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise CheckpointError(f"{file} must list the model's modules")
    found = []
    for entry in entries:
        name = str(entry.get("type"))
        name = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        found.append((name, inside(entry.get("path", ""), file)))
    if found[0][0] != "Transformer":
        raise CheckpointError(f"{root.path} starts with the module {found[0][0]}, which is not supported")
    return found


def backbone(root: Folder) -> Folder:
    """Where the transformer lies. Older folders keep it in a subfolder."""
    return root.sub(place) if detect(root) and (place := modules(root)[0][1]) else root


def within(place: str, name: str) -> str:
    return PurePosixPath(place, name).as_posix()


def unnested_files(root: Folder) -> dict[str, bytes]:
    """The format's files, for a copy of the folder that has the transformer at the top."""
    if not detect(root):
        return {}
    (_, nested), *rest = modules(root)
    names = [MODULES, *root.glob(SETTINGS)]
    for place in (place for _, place in rest if place not in ("", nested)):
        weights = [name for file in WEIGHT_FILES if root.has(name := within(place, file))]
        names += filter(root.has, [within(place, "config.json"), *weights[:1]])
    root.fetch(names)
    files, inner = {name: root.read(name) for name in names}, root.sub(nested)
    if nested:
        first, *others = json.loads(files[MODULES])
        files[MODULES] = json.dumps([first | {"path": ""}, *others], indent=2).encode()
    return files | {name: inner.read(name) for name in inner.glob(TEXT_SETTINGS)}
