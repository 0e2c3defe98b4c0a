"""`zoo export`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import zoo
from loaders.files.atomic_write import locked
from loaders.saving.output_checks import weight_files
from zoo.cli import options
from zoo.cli.load_flags import Loading, with_load_flags
from zoo.core.terminal import is_first_process

_LOCK = ".zoo-exporting.lock"  # a killed export leaves it, which shows whose model the folder holds


@with_load_flags()
def export(
    arch: options.Arch,
    output: Annotated[Path, Argument(metavar="FOLDER", help="Where to write it.")],
    dtype: Annotated[
        str | None, Option(help="The type of the plain weights. Without --quantize, of all.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete any model that FOLDER holds.")] = False,
    *,
    loading: Loading,
) -> None:
    """Write a model as a folder that transformers loads, quantised if asked."""
    _check_folder(output, overwrite)
    loading.setdefault("device", "cpu")  # nothing is computed, so a GPU would only limit the size
    saved_dtype = None if "quantize" in loading else dtype
    with ExitStack() as lock:
        with zoo.load(arch, dtype=dtype or "auto", **loading) as model:
            if is_first_process():
                _check_folder(output, overwrite)  # loading may have taken long
                output.mkdir(parents=True, exist_ok=True)
                lock.enter_context(locked(output / _LOCK, f"another zoo export is writing to {output}"))
            model.save(output, dtype=saved_dtype, overwrite=overwrite)
        print(f"{output} holds the model")


def _check_folder(output: Path, overwrite: bool) -> None:
    if output.is_file():
        raise ValueError(f"{output} is a file; name a folder")
    if weight_files(output) and not overwrite and not (output / _LOCK).exists():
        raise ValueError(f"{output} holds a model already; name another folder, or pass --overwrite")
