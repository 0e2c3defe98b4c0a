"""`zoo export`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import zoo
from loaders.saving.outputs import locked, weight_files
from zoo.cli import options

_LOCK = ".zoo-exporting.lock"  # a killed export leaves it, which shows whose model the folder holds


def export(
    arch: options.Arch,
    output: Annotated[Path, Argument(metavar="FOLDER", help="Where to write it.")],
    quantize: options.Quantize = None,
    dtype: Annotated[
        str | None, Option(help="The type of the plain weights. Without --quantize, of all.")
    ] = None,
    adapter: Annotated[str | None, Option(help="A PEFT adapter to merge in.")] = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    gguf_file: options.GgufFile = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete any model that FOLDER holds.")] = False,
) -> None:
    """Write a model as a folder that transformers loads, quantised if asked."""
    _check_folder(output, overwrite)
    source = {"adapter": adapter, "revision": revision, "subfolder": subfolder, "gguf_file": gguf_file}
    with ExitStack() as lock:
        with zoo.load(arch, device="cpu", quantize=quantize, dtype=dtype or "auto", **source) as model:  # type: ignore[arg-type]
            if os.environ.get("RANK", "0") == "0":
                _check_folder(output, overwrite)  # loading may have taken long
                output.mkdir(parents=True, exist_ok=True)
                lock.enter_context(locked(output / _LOCK, f"another zoo export is writing to {output}"))
            model.save(output, dtype=None if quantize else dtype, overwrite=overwrite)
        print(f"{output} holds the model")


def _check_folder(output: Path, overwrite: bool) -> None:
    if output.is_file():
        raise ValueError(f"{output} is a file; name a folder")
    if weight_files(output) and not overwrite and not (output / _LOCK).exists():
        raise ValueError(f"{output} holds a model already; name another folder, or pass --overwrite")
