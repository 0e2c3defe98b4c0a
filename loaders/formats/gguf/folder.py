"""A GGUF file, shown as the folder that transformers would have."""

import json
import re
from functools import cached_property

from loaders.errors import CheckpointError, listing
from loaders.files.folder import Folder, matching
from loaders.formats.gguf.config import model_config
from loaders.formats.gguf.container import Container, read_container
from loaders.formats.gguf.tensors import Weights
from loaders.formats.gguf.tokenizer import tokenizer_files
from loaders.names import Inventory
from loaders.quantized.layer import Scheme

CONFIG = "config.json"
_SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


class GgufFolder(Folder):
    """The file `name` in `folder`, with its other parts if it is split."""

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder.path / name, folder.snapshot)
        part_names = _part_names(name)
        for part_name in part_names:
            _require_file(folder, part_name)
        folder.fetch(part_names)
        parts = [read_container(folder.weight_file(part_name)) for part_name in part_names]
        self.container = Container.joined(parts)
        self.config = model_config(self.container)
        self.weights = Weights(self.container, self.config)

    @cached_property
    def _contents(self) -> dict[str, bytes]:
        return {CONFIG: json.dumps(self.config).encode(), **tokenizer_files(self.container)}

    def has(self, name: str) -> bool:
        return name in self._contents

    def glob(self, pattern: str) -> list[str]:
        return matching(self._contents, pattern)

    def read(self, name: str) -> bytes:
        return self._contents[name]

    def schemes(self, inventory: Inventory) -> dict[str, Scheme]:
        """The scheme of each of a model's keys that stays packed."""
        schemes = {}
        for name, scheme in self.weights.schemes.items():
            if key := inventory.key(name):
                schemes[key] = scheme
        return schemes


def _part_names(name: str) -> list[str]:
    """The names of all parts of a split file, given that of any one. A whole file is its only part."""
    match = _SPLIT_NAME.fullmatch(name)
    if match is None or int(match["count"]) == 0:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in numbers]


def _require_file(folder: Folder, name: str) -> None:
    if not folder.has(name):
        others = folder.glob("*.gguf")
        hint = f"; it has {listing(others)}" if others else ""
        raise CheckpointError(f"{folder.path} has no {name}{hint}")
