"""A GGUF file, shown as the folder that transformers would have."""

import json
import re
from functools import cached_property

from loaders.errors import CheckpointError
from loaders.files.folder import Folder, matching
from loaders.formats.gguf.config import model_config
from loaders.formats.gguf.container import Container, read_container
from loaders.formats.gguf.tensors import Weights
from loaders.formats.gguf.tokenizer import tokenizer_files
from loaders.names import Inventory, listing
from loaders.quantized.layer import Scheme

CONFIG = "config.json"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)")


class GgufFolder(Folder):
    """The file `name` in `folder`, with its other parts if it is split."""

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__(folder.path / name, folder.snapshot)
        names = [name]
        if found := _PART.fullmatch(name):
            names = [
                f"{found[1]}-{part + 1:05}-of-{found[2]}{found[3]}" for part in range(int(found[2]))
            ] or names
        if absent := [own for own in names if not folder.has(own)]:
            others = f"; it has {listing(files)}" if (files := folder.glob("*.gguf")) else ""
            raise CheckpointError(f"{folder.path} has no {absent[0]}{others}")
        folder.fetch(names)
        self.container = Container.joined([read_container(folder.weight_file(own)) for own in names])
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
        """For the keys that stay packed."""
        packed = self.weights.schemes
        return {key: scheme for name, scheme in packed.items() if (key := inventory.key(name))}
