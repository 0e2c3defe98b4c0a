"""Decides what a save holds, and has the ranks write it."""

import os
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch

from loaders.errors import listing
from loaders.formats import peft
from loaders.formats.peft.lora import Lora
from zoo.checkpoint import tasks
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.saving.files import SavedFiles
from zoo.client.background_save import BackgroundSave
from zoo.client.client import Client
from zoo.client.weights.weights import Weights
from zoo.core.checks import as_dtype, whole_number
from zoo.core.interrupts import HeldSignals
from zoo.core.load_options import Name
from zoo.definition.blueprint import Blueprint
from zoo.rank import saving

_NO_NAME = re.compile("(?!)")
_CALLER_OF_SAVE = 4  # the stack level, from `Saver.save`, of the program's own line


class Saver:
    def __init__(
        self,
        client: Client,
        checkpoint: Checkpoint,
        blueprint: Blueprint,
        weights: Weights,
        files: SavedFiles,
        is_trainable: bool,
    ) -> None:
        self._client = client
        self._checkpoint = checkpoint
        self._blueprint = blueprint
        self._weights = weights
        self._files = files
        self._is_trainable = is_trainable
        self._lock = threading.RLock()  # held from the wait for the last save until the next is known
        self._background: BackgroundSave | None = None

    def save(
        self,
        folder: Name,
        *,
        with_optimizer: bool,
        dtype: Any,
        shard_bytes: int,
        merge: bool,
        overwrite: bool,
        wait: bool,
    ) -> Future[None] | None:
        """See `Model.save`."""
        lora = self._blueprint.lora
        if lora and merge and with_optimizer:
            raise ValueError("the optimizer's state is for the adapter, so it cannot go with merge=True")
        # Trained weights are saved as their float32 masters, so that training can go on from them exactly.
        saves_masters = not merge if lora else self._is_trainable
        default_dtype = torch.float32 if saves_masters else self._blueprint.dtype
        saved_dtype = default_dtype if dtype is None else as_dtype(dtype)
        new_save = partial(
            saving.Save,
            key=self._client.key,
            folder=Path(os.path.expanduser(folder)).absolute(),
            shard_bytes=whole_number("shard_bytes", shard_bytes),
            with_optimizer=with_optimizer,
            overwrite=bool(overwrite),
            waits=bool(wait),
        )
        self._client.require_usable()
        with HeldSignals(), self._lock:
            new_save = partial(new_save, unseen_failure=self.finish_background())
            if lora and not merge:
                self._client.call(saving.write, new_save(dtype=saved_dtype, **self._adapter_contents(lora)))
            else:
                self._save_model(new_save, saved_dtype, keeps_format=dtype is None)
            if wait:
                return None
            self._background = BackgroundSave(self._client, folder)
            return self._background

    def finish_background(self) -> Exception | None:
        """Wait for a save in the background. Returns its error, if the program has yet to hear of that."""
        background = self._background
        if background is None:
            return None
        return background.take_unseen_failure()

    def _save_model(
        self, new_save: Callable[..., saving.Save], saved_dtype: torch.dtype, keeps_format: bool
    ) -> None:
        lora = self._blueprint.lora
        try:
            contents = self._model_contents(saved_dtype, keeps_format, keeps_codes=keeps_format and not lora)
            self._client.call(saving.write, new_save(**contents))
            return
        except saving.SourceLostError as error:
            source_fault = str(error)

        # The checkpoint's files are gone. The ranks may hold the only copy of trained weights, so those are
        # written whatever else is lost. Quantised weights are packed from those files, and so are widened.
        widens = keeps_format and not lora and self._blueprint.is_quantized
        contents = self._model_contents(
            torch.float32 if widens else saved_dtype, keeps_format, keeps_codes=False
        )
        self._client.call(saving.write, new_save(source_fault=source_fault, **contents))
        if widens:
            warnings.warn(
                f"{source_fault}, so the quantised weights are saved in float32, which takes more room",
                stacklevel=_CALLER_OF_SAVE + 1,
            )

    def _model_contents(self, dtype: torch.dtype, keeps_format: bool, keeps_codes: bool) -> dict[str, Any]:
        """The fields of a whole model's `Save`. Unless it `keeps_codes`, quantised weights are widened."""
        blueprint = self._blueprint
        stored = self._weights.stored
        packed_keys, quantization_config = self._packed_weights() if keeps_codes else (set(), None)
        # Packed weights are among the tensors that are kept only for a save, so then it writes them all.
        unused = re.compile("|".join(tasks.unused(blueprint.family, blueprint.task.name)))
        return {
            "dtype": dtype,
            "names": {key: stored.names.get(key, key) for key in stored.keys if key not in packed_keys},
            "save_only_pattern": None if packed_keys else unused,
            "dequantizes": bool(blueprint.quantization and not packed_keys),
            "others": self._weights.kv_scales.tensors,
            "files": self._files.for_model(dtype, quantization_config if packed_keys else None, keeps_format),
            "precise": blueprint.inventory.precise,
            "indices": list(blueprint.inventory.index_bounds),
            "transposed": stored.transposed,
        }

    def _packed_weights(self) -> tuple[set[str], Any]:
        """The keys of the weights that can be saved quantised, and the `quantization_config` for them."""
        stored = self._weights.stored
        if stored.compression:
            packed_keys, config, widened_keys = stored.compression
            if widened_keys:
                warnings.warn(
                    f"compressed-tensors has no packed form for {listing(sorted(widened_keys))}, so they are "
                    "saved widened; load the original with quantize= to keep them small",
                    stacklevel=_CALLER_OF_SAVE + 3,
                )
            return packed_keys, config
        if self._blueprint.quantization and not self._checkpoint.adapter:
            return stored.quantized, self._blueprint.quantization
        return set(), None

    def _adapter_contents(self, lora: Lora) -> dict[str, Any]:
        return {
            "names": {key: peft.PREFIX + name for key, name in lora.names.items()},
            "save_only_pattern": _NO_NAME,
            "dequantizes": False,
            "others": lora.others,
            "files": self._files.for_adapter(lora, self._weights.updated_keys),
            "is_adapter": True,
            "base": self._checkpoint.folder,
        }
