"""What an adapter records of the base that it is trained on, and the checks against that record."""

from collections.abc import Mapping
from typing import Any

from loaders.files import CheckpointError
from loaders.formats.peft import Adapter
from loaders.formats.peft_base import weights_digest
from loaders.sources import Source
from zoo.loading import settings


def require_same_weights(adapter: Adapter, stored: Source) -> None:
    """For a base that only the adapter names, and whose folder may have been written to since."""
    digest = adapter.trained_base.digest
    if digest and digest != weights_digest(stored):
        raise CheckpointError(
            f"the adapter in {adapter.folder.path} was trained on other weights than {adapter.config.base} "
            "has now; load the base that it is to go on, with adapter= or lora="
        )


def require_same_config(adapter: Adapter, fields: Mapping[str, Any]) -> None:
    """For a live adapter, which cannot change the config of the model that it joins."""
    changes = adapter.trained_base.config
    if settings.with_changes(fields, changes) != settings.with_changes(fields, None):
        raise ValueError(
            f"the adapter in {adapter.folder.path} was trained with config={changes!r:.200}; "
            "load the model with that too"
        )
