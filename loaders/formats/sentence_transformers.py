"""The files that sentence-transformers puts around a model: `modules.json`, and the modules that it lists."""

import json
from pathlib import PurePosixPath

from loaders.errors import CheckpointError
from loaders.files.folder import Files, Folder
from loaders.files.json_files import parse_json
from loaders.files.listed_names import inside
from loaders.tensors.folders import WEIGHT_FILES

MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
TEXT_SETTINGS = "sentence_*_config.json"  # its older releases named the file after the architecture


def detect(root: Files) -> bool:
    return root.has(MODULES)


def modules(root: Files) -> list[tuple[str, str]]:
    """Each module's class and subfolder. A class from another package keeps its full name."""
    file = root.path / MODULES
    entries = parse_json(root.read(MODULES), file)
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise CheckpointError(f"{file} must list the model's modules")
    listed = []
    for entry in entries:
        class_name = str(entry.get("type"))
        if class_name.startswith("sentence_transformers."):
            class_name = class_name.rpartition(".")[2]
        subfolder = inside(entry.get("path", ""), file)
        listed.append((class_name, subfolder))
    first_class, _ = listed[0]
    if first_class != "Transformer":
        raise CheckpointError(f"{root.path} starts with the module {first_class}, which is not supported")
    return listed


def backbone(root: Folder) -> Folder:
    """Where the transformer lies. Older folders keep it in a subfolder."""
    if not detect(root):
        return root
    _, subfolder = modules(root)[0]
    return root.sub(subfolder) if subfolder else root


def within(place: str, name: str) -> str:
    """The name of a file in the subfolder `place`, which is empty for the top."""
    return PurePosixPath(place, name).as_posix()


def unnested_files(root: Folder) -> dict[str, bytes]:
    """This format's files, as they would be in a copy of the folder that has the transformer at the top."""
    if not detect(root):
        return {}
    backbone_subfolder, *other_subfolders = (subfolder for _, subfolder in modules(root))
    names = [MODULES, *root.glob(SETTINGS)]
    for subfolder in other_subfolders:
        if subfolder not in ("", backbone_subfolder):
            names += _module_files(root, subfolder)
    root.fetch(names)
    files = {name: root.read(name) for name in names}
    if backbone_subfolder:
        entries = json.loads(files[MODULES])
        entries[0]["path"] = ""
        files[MODULES] = json.dumps(entries, indent=2).encode()
    backbone_folder = root.sub(backbone_subfolder)
    for name in backbone_folder.glob(TEXT_SETTINGS):
        files[name] = backbone_folder.read(name)
    return files


def _module_files(root: Folder, subfolder: str) -> list[str]:
    """A module's config and its preferred file of weights, as far as it has them."""
    config = within(subfolder, "config.json")
    names = [config] if root.has(config) else []
    for file in WEIGHT_FILES:
        weights = within(subfolder, file)
        if root.has(weights):
            return [*names, weights]
    return names
