"""Saving a loaded model."""

import os
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loaders.export import SHARD_BYTES
from loaders.formats import peft
from loaders.lora import Lora
from loaders.names import listing
from zoo.api import saved_files
from zoo.api.handle import Handle
from zoo.core.checks import as_dtype, whole_number
from zoo.loading import tasks
from zoo.loading.checkpoint import Name
from zoo.rank import saving


class Saving(Handle):
    def save(
        self,
        folder: Name,
        *,
        optimizer: Any = None,
        dtype: Any = None,
        shard_bytes: int = SHARD_BYTES,
        merge: bool = False,
    ) -> None:
        """Write a checkpoint that transformers opens. An interrupted save leaves an earlier one whole.

        A quantised model keeps its format, unless `dtype` is given, it is GGUF, or an adapter was merged
        into it. With `lora=` it writes a PEFT folder, or with `merge` the model with the adapter in it.
        """
        loaded, lora = self._loaded, self._loaded.blueprint.lora
        if optimizer is not None and getattr(optimizer, "_model", None) is not self:
            owner = "another model's" if hasattr(optimizer, "_model") else f"a {type(optimizer).__name__}"
            raise ValueError(f"optimizer must come from this model's optimizer(), but it is {owner}")
        if lora and merge and optimizer is not None:
            raise ValueError("the optimizer's state is for the adapter, so it cannot go with merge=True")
        is_float32 = not merge if lora else loaded.options.trainable
        usual = torch.float32 if is_float32 else loaded.blueprint.dtype
        save = partial(
            saving.Save,
            key=loaded.key,
            folder=Path(os.path.expanduser(folder)).absolute(),
            shard_bytes=whole_number("shard_bytes", shard_bytes),
            dtype=(chosen := usual if dtype is None else as_dtype(dtype)),
            write_optimizer=None if optimizer is None else optimizer._state_writer(),
        )
        parts = self._adapter_parts(lora) if lora and not merge else self._model_parts(chosen, dtype is None)
        self._call(saving.write, save(**parts))

    def _model_parts(self, dtype: torch.dtype, keeps_format: bool) -> dict[str, Any]:
        loaded = self._loaded
        quantized: set[str] = set()  # the keys that rank 0 carries in their format
        config = None
        if keeps_format and not loaded.blueprint.lora:
            if loaded.compressed:
                quantized, config, widened = loaded.compressed
                if widened:
                    warnings.warn(
                        f"compressed-tensors has no packed form for {listing(sorted(widened))}, so they are "
                        "saved widened; load the original with quantize= to keep them small",
                        stacklevel=3,
                    )
            elif loaded.blueprint.quantization and not loaded.checkpoint.adapter:
                quantized, config = loaded.quantized, loaded.blueprint.quantization
        return {
            "gathered": {
                key: loaded.stored_names.get(key, key) for key in loaded.keys if key not in quantized
            },
            "carried": None if quantized else re.compile("|".join(tasks.unused(self._family, self.task))),
            "dequantizes": bool(loaded.blueprint.quantization and not quantized),
            "others": loaded.scale_tensors,
            "files": saved_files.model_files(loaded, dtype, config if quantized else None),
            "precise": loaded.blueprint.inventory.precise,
            "indices": list(loaded.blueprint.inventory.index_bounds),
            "turned": loaded.turned,
        }

    def _adapter_parts(self, lora: Lora) -> dict[str, Any]:
        return {
            "gathered": {key: peft.PREFIX + name for key, name in lora.names.items()},
            "carried": re.compile("(?!)"),
            "dequantizes": False,
            "others": lora.others,
            "files": saved_files.adapter_files(self._loaded, lora),
            "is_adapter": True,
        }
