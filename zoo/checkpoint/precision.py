"""How a saved model computed, where its stored tensors do not tell."""

from collections.abc import Mapping
from typing import Any

import torch

from loaders.files.fields import Fields
from loaders.tensors.sources import Source
from zoo.core.checks import DTYPES

FIELD = "zoo_compute"  # in config.json


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def usual_dtype(fields: Mapping[str, Any], stored: Source) -> torch.dtype:
    """What `dtype="auto"` means for a config and its tensors."""
    named = dtype_name(fields.get("dtype") or fields.get("torch_dtype"))
    recorded = _record(fields).choice("dtype", [None, *DTYPES])
    # Training saves its float32 master weights. If they are of another type now, the record is out of date.
    if recorded and named == "float32":
        return DTYPES[recorded]
    matrices = [each.dtype for each in stored.tensors.values() if len(each.shape) > 1]
    dtypes = [dtype for dtype in matrices if dtype in DTYPES.values()]
    return DTYPES.get(named) or max(dict.fromkeys(dtypes), key=dtypes.count, default=torch.float32)


def recorded_activations(fields: Mapping[str, Any]) -> str | None:
    return _record(fields).choice("activations", [None, "int8", "float"])


def _record(fields: Mapping[str, Any]) -> Fields:
    return Fields(fields).section(FIELD)
