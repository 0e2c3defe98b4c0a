"""`zoo_base.json`: what an adapter's base was in training, beyond the name in PEFT's config."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from loaders.files.folder import Files
from loaders.tensors.samples import spread
from loaders.tensors.sources import Source

FILE = "zoo_base.json"
VERSION = 1
_SAMPLED_TENSORS = 256


@dataclasses.dataclass(frozen=True)
class TrainedBase:
    # PEFT's config cannot name a subfolder or a file of a Hub repository, and PEFT would load the model at
    # the repository's top. For such a base that config therefore names none, and these three fields do.
    repository: str | None = None
    subfolder: str | None = None
    gguf_file: str | None = None
    digest: str | None = None  # of a local base's weights, since a folder may be overwritten
    # The options of `zoo.load` that changed what the base computes.
    family: str | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str | None = None
    quantize: str | None = None
    activations: str | None = None

    @classmethod
    def read(cls, folder: Files) -> "TrainedBase":
        """An adapter without the file gets a record in which nothing is set."""
        if not folder.has(FILE):
            return cls()
        fields = folder.fields(FILE)
        fields.choice("version", [VERSION])
        text_names = [field.name for field in dataclasses.fields(cls) if field.name != "config"]
        texts = {name: fields.text(name, "") or None for name in text_names}
        config = fields.section("config").fields
        fields.refuse_unread()
        return cls(config=config, **texts)

    def document(self) -> dict[str, Any]:
        """The JSON object that `read` reads."""
        set_fields = {name: value for name, value in dataclasses.asdict(self).items() if value}
        return {"version": VERSION, **set_fields}


def weights_digest(source: Source) -> str:
    """Tells one checkpoint from another by the first row of many tensors, however they are sharded."""
    return rows_digest(source, {name: first_row(source, name) for name in sampled_names(source)})


def sampled_names(source: Source) -> list[str]:
    return spread(source.tensors, _SAMPLED_TENSORS)


def first_row(source: Source, name: str) -> Tensor:
    axis_count = len(source.tensors[name].shape)
    return source.read(name, (slice(0, 1),) * (axis_count - 1)).to(torch.float64, copy=True)


def rows_digest(source: Source, first_rows: Mapping[str, Tensor]) -> str:
    """`weights_digest`, given the `first_row` of each of the `sampled_names`."""
    digest = hashlib.sha256()
    for name in sorted(sampled_names(source)):
        digest.update(f"{name} {source.tensors[name].shape}".encode())
        digest.update(first_rows[name].numpy().tobytes())
    return f"sha256:{digest.hexdigest()[:32]}"
