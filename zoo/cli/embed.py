import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import zoo
from loaders.saving.outputs import check_output
from zoo.cli import options
from zoo.client.progress import progress_bar
from zoo.data.files.texts import SUFFIXES, Record, TextFile

if TYPE_CHECKING:
    from torch import Tensor

# What is held in memory at once.
_BATCH_TEXTS = 1024
_BATCH_CHARACTERS = 2**18


def embed(
    arch: options.Arch,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT", help="Texts to embed.")] = None,
    file: Annotated[
        Path | None,
        Option("--input", "-i", help="A file of texts: one a line, JSON or CSV. - is stdin."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .npy or .safetensors file. Without, prints JSON lines.")
    ] = None,
    format: Annotated[str | None, Option(help="text, jsonl or csv. By default the suffix tells.")] = None,
    field: Annotated[
        str | None, Option("--column", "--field", help="The CSV column or JSON field, if not 'text'.")
    ] = None,
    encoding: Annotated[str, Option(help="The input's encoding.")] = "utf-8-sig",
    quotes: Annotated[
        bool | None, Option(help="Whether quotes enclose CSV fields, or are characters like any other.")
    ] = None,
    prompt_name: Annotated[str | None, Option(help="A saved prompt to put before each text.")] = None,
    prefix: Annotated[str | None, Option(help="A text to put before each text.")] = None,
    dimensions: Annotated[int | None, Option(help="Keep this many leading values.")] = None,
    truncate: Annotated[
        bool | None, Option(help="Cut long texts, or refuse them. By default the model's folder tells.")
    ] = None,
    allow_empty: Annotated[
        bool,
        Option("--allow-empty", help="Take an input without texts, and give zeros to a text without tokens."),
    ] = False,
    pooling: Annotated[str | None, Option(help="last, mean, cls or max, in place of the folder's.")] = None,
    tp: options.Tp = 1,
    pp: options.Pp = 1,
    expert_parallel: options.ExpertParallel = False,
    dp: Annotated[int | None, Option(help="Replicas that share out the texts.")] = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    quantize: options.Quantize = None,
    activations: options.Activations = None,
    gguf_file: options.GgufFile = None,
    kernels: options.KernelChoice = "auto",
    progress: Annotated[bool | None, Option(help="Show a progress bar. By default, on a terminal.")] = None,
) -> None:
    """Make a vector of each text, in the order of the input."""
    from zoo.data.files.vectors import json_lines, vector_file

    if bool(texts) == bool(file):
        raise ValueError("give either texts or --input FILE")
    if output:
        check_output(output, file)
    records = TextFile(file, format, field, encoding, quotes) if file else _arguments(texts or [])
    # A first pass finds a bad record before any work is done.
    total, blanks = _survey(records) if isinstance(records, list) or records.rereadable else (None, [])
    loading: dict[str, Any] = {"dtype": dtype, "device": device, "revision": revision, "kernels": kernels}
    loading |= {"subfolder": subfolder, "expert_parallel": expert_parallel}
    loading |= {"quantize": quantize, "activations": activations, "gguf_file": gguf_file}
    reading: dict[str, Any] = {"prompt_name": prompt_name, "prefix": prefix, "truncate": truncate}
    reading |= {"dimensions": dimensions, "allow_empty": allow_empty}
    with (
        vector_file(output) if output else nullcontext(json_lines()) as write,
        zoo.load(arch, tp, pp, dp=dp, task="embed", pooling=pooling, progress=False, **loading) as model,
        progress_bar("Texts", total, progress) as report,
    ):
        if blanks:  # one that is refused should not end the run when most of the work is done
            _vectors(model, blanks, **reading)
        done = 0
        for batch in _batches(records):
            write(_vectors(model, batch, **reading).numpy())
            done += len(batch)
            report(done)
        if not done and not allow_empty:  # as a failed export leaves it; an older output must not give way
            raise ValueError("the input holds no texts; pass --allow-empty for a result without rows")


def _vectors(model: "zoo.Model", records: list[Record], *, allow_empty: bool, **options: Any) -> "Tensor":
    places = [record.place for record in records]
    vectors = model.embed([record.text for record in records], names=places, allow_empty=True, **options)
    for index, record in enumerate(records):
        if not allow_empty and not record.text.strip() and not vectors[index].any():
            raise ValueError(
                f"{record.place} is blank and has no tokens, so it has no vector; remove it, or pass "
                "--allow-empty for a row of zeros"
            )
    return vectors


def _survey(records: Iterable[Record]) -> tuple[int, list[Record]]:
    """The number of records, and the first of each kind of blank one."""
    total = 0
    blanks: dict[str, Record] = {}
    for record in records:
        total += 1
        if not record.text.strip() and len(blanks) < _BATCH_TEXTS:
            blanks.setdefault(record.text, record)
    return total, list(blanks.values())


def _arguments(texts: list[str]) -> list[Record]:
    for text in texts:
        if Path(text).suffix.lower() in SUFFIXES and os.path.isfile(text):
            raise ValueError(f"{text} is a file; to embed what it holds, pass --input {text}")
    return [Record(f"text {number}", text) for number, text in enumerate(texts, 1)]


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """At least one batch, so that even no records give a result with the model's width."""
    batch: list[Record] = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += len(record.text)
        if len(batch) == _BATCH_TEXTS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch
