"""`zoo_base.json`: what an adapter's base was in training, beyond the name in PEFT's config."""

import hashlib
from dataclasses import asdict, dataclass, field
from typing import Any

from loaders.files.folder import Files
from loaders.tensors.sources import Source

FILE, VERSION = "zoo_base.json", 1
_SAMPLED_TENSORS = 256


@dataclass(frozen=True)
class TrainedBase:
    # PEFT cannot name a part of a Hub repository, and would load the model at its top. So its config then
    # names no base, and these do.
    repository: str | None = None
    subfolder: str | None = None
    gguf_file: str | None = None
    digest: str | None = None  # of a local base's weights, since a folder may be overwritten
    # The options of `zoo.load` that changed what the base computes.
    family: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    quantize: str | None = None
    activations: str | None = None

    @classmethod
    def read(cls, folder: Files) -> "TrainedBase":
        """Empty for an adapter that has no such file."""
        if not folder.has(FILE):
            return cls()
        fields = folder.fields(FILE)
        fields.choice("version", [VERSION])
        names = (
            "repository",
            "subfolder",
            "gguf_file",
            "digest",
            "family",
            "dtype",
            "quantize",
            "activations",
        )
        texts = {name: fields.text(name, "") or None for name in names}
        config = fields.section("config").fields
        fields.refuse_unread()
        return cls(config=config, **texts)

    def document(self) -> dict[str, Any]:
        return {"version": VERSION} | {name: value for name, value in asdict(self).items() if value}


def weights_digest(source: Source) -> str:
    """Tells one checkpoint from another by the first row of many tensors, however they are sharded."""
    # An order by hash spreads the sample over all kinds of tensors, where a stride could miss a kind.
    names = sorted(source.tensors, key=lambda name: hashlib.sha256(name.encode()).digest())
    digest = hashlib.sha256()
    for name in sorted(names[:_SAMPLED_TENSORS]):
        shape = source.tensors[name].shape
        first_row = source.read(name, (slice(0, 1),) * (len(shape) - 1))
        digest.update(f"{name} {shape}".encode())
        digest.update(first_row.double().numpy().tobytes())
    return f"sha256:{digest.hexdigest()[:32]}"
