"""The dtype and the activations that a saved model computed with, which its tensors do not always tell."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from loaders.files.fields import Fields
from loaders.tensors.sources import Stored
from zoo.core.checks import DTYPES

FIELD = "zoo_compute"  # the section of config.json in which a save records them


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def configured_dtype_name(fields: Mapping[str, Any]) -> str:
    """The dtype that a config names in either spelling, or "None"."""
    return dtype_name(fields.get("dtype") or fields.get("torch_dtype"))


def usual_dtype(fields: Mapping[str, Any], headers: Callable[[], Mapping[str, Stored]]) -> torch.dtype:
    """What `dtype="auto"` means for a config. It calls `headers` only if the config does not tell."""
    configured = configured_dtype_name(fields)
    recorded = _record(fields).choice("dtype", [None, *DTYPES])
    # Training saves its float32 master weights. If they have another dtype now, the record is out of date.
    if recorded and configured == "float32":
        return DTYPES[recorded]
    return DTYPES.get(configured) or commonest_dtype(headers())


def recorded_activations(fields: Mapping[str, Any]) -> str | None:
    return _record(fields).choice("activations", [None, "int8", "float"])


def _record(fields: Mapping[str, Any]) -> Fields:
    return Fields(fields).section(FIELD)


def commonest_dtype(headers: Mapping[str, Stored]) -> torch.dtype:
    """The dtype of most stored matrices, among those that a model can compute in."""
    matrices = [tensor for tensor in headers.values() if len(tensor.shape) > 1]
    counts = Counter(matrix.dtype for matrix in matrices if matrix.dtype in DTYPES.values())
    return max(counts, key=counts.__getitem__, default=torch.float32)
