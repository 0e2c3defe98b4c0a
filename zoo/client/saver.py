"""Saving a loaded model."""

import os
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loaders.formats import peft
from loaders.formats.peft.lora import Lora
from loaders.names import listing
from loaders.saving.export import SHARD_BYTES
from zoo.checkpoint import tasks
from zoo.checkpoint.checkpoint import Name
from zoo.checkpoint.saving import files
from zoo.client.handle import Handle
from zoo.core.checks import as_dtype, whole_number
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
        overwrite: bool = False,
    ) -> None:
        """Write a checkpoint that transformers opens. An interrupted save leaves an earlier one whole.

        A quantised model keeps its format, unless `dtype` is given, it is GGUF, or an adapter was merged
        into it. With `lora=` it writes a PEFT folder, or with `merge` the model with the adapter in it.
        It replaces only its like, unless `overwrite` lets it delete whatever model the folder holds.
        """
        loaded, lora = self._loaded, self._loaded.blueprint.lora
        if optimizer is not None and getattr(optimizer, "_model", None) is not self:
            owner = "another model's" if hasattr(optimizer, "_model") else f"a {type(optimizer).__name__}"
            raise ValueError(f"optimizer must come from this model's optimizer(), but it is {owner}")
        if lora and merge and optimizer is not None:
            raise ValueError("the optimizer's state is for the adapter, so it cannot go with merge=True")
        is_float32 = not merge if lora else loaded.options.trainable
        usual = torch.float32 if is_float32 else loaded.blueprint.dtype
        chosen = usual if dtype is None else as_dtype(dtype)
        save = partial(
            saving.Save,
            key=loaded.key,
            folder=Path(os.path.expanduser(folder)).absolute(),
            shard_bytes=whole_number("shard_bytes", shard_bytes),
            write_optimizer=None if optimizer is None else optimizer._state_writer(),
            overwrite=bool(overwrite),
        )
        if lora and not merge:
            self._call(saving.write, save(dtype=chosen, **self._adapter_parts(lora)))
            return
        try:
            self._call(saving.write, save(**self._model_parts(chosen, dtype is None)))
        except saving.SourceLostError as fault:
            source_fault = str(fault)
        else:
            return
        # The ranks may hold the only copy of trained weights, so those are written whatever else is lost.
        widens = dtype is None and not lora and loaded.blueprint.is_quantized
        parts = self._model_parts(torch.float32 if widens else chosen, dtype is None, packs=False)
        self._call(saving.write, save(source_fault=source_fault, **parts))
        if widens:
            warnings.warn(
                f"{source_fault}, so the quantised weights are saved in float32, which takes more room",
                stacklevel=3,
            )

    def _model_parts(self, dtype: torch.dtype, keeps_format: bool, packs: bool = True) -> dict[str, Any]:
        """Unless it `packs` them, which takes the checkpoint's files, quantised weights are widened."""
        loaded = self._loaded
        quantized: set[str] = set()  # the keys that rank 0 carries in their format
        config = None
        if keeps_format and packs and not loaded.blueprint.lora:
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
            "dtype": dtype,
            "gathered": {
                key: loaded.stored_names.get(key, key) for key in loaded.keys if key not in quantized
            },
            "carried": None if quantized else re.compile("|".join(tasks.unused(self._family, self.task))),
            "dequantizes": bool(loaded.blueprint.quantization and not quantized),
            "others": loaded.scale_tensors,
            "files": files.model_files(loaded, dtype, config if quantized else None, keeps_format),
            "precise": loaded.blueprint.inventory.precise,
            "indices": list(loaded.blueprint.inventory.index_bounds),
            "transposed": loaded.transposed,
        }

    def _adapter_parts(self, lora: Lora) -> dict[str, Any]:
        return {
            "gathered": {key: peft.PREFIX + name for key, name in lora.names.items()},
            "carried": re.compile("(?!)"),
            "dequantizes": False,
            "others": lora.others,
            "files": files.adapter_files(self._loaded, lora),
            "is_adapter": True,
            "base": self._loaded.checkpoint.folder,
        }
