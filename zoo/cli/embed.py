"""`zoo embed`: a vector for each text of the command line or of a file."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import zoo
from loaders.saving.output_checks import check_output
from zoo.cli import options
from zoo.cli.load_flags import Loading, with_load_flags
from zoo.client.progress import progress_bar
from zoo.data.files.texts import FORMAT_BY_SUFFIX, NamedText, TextFile

if TYPE_CHECKING:
    from torch import Tensor

# The most that is held in memory at once.
_BATCH_TEXTS = 1024
_BATCH_CHARACTERS = 2**18


@with_load_flags(dict.fromkeys(["task", "new_head"], "it loads every model with task='embed'"))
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
    delimiter: Annotated[
        str | None,
        Option(
            help="Between CSV fields: a character such as ';', or tab. By default a comma, or a tab for .tsv."
        ),
    ] = None,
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
    progress: Annotated[bool | None, Option(help="Show a progress bar. By default, on a terminal.")] = None,
    *,
    loading: Loading,
) -> None:
    """Make a vector of each text, in the order of the input."""
    from zoo.data.files.vectors import vector_file, vector_printer  # `zoo --help` must not wait for NumPy

    if bool(texts) == bool(file):
        raise ValueError("give either texts or --input FILE")
    if output:
        check_output(output, file)
    inputs: TextFile | list[NamedText]
    if file:
        inputs = TextFile(
            file, format=format, field=field, encoding=encoding, delimiter=delimiter, quotes=quotes
        )
    else:
        inputs = _named_arguments(texts or [])

    # A first pass finds a bad record before any work is done.
    total = None
    blank_texts: list[NamedText] = []
    if isinstance(inputs, list) or inputs.can_be_read_twice:
        total, blank_texts = _count_and_find_blanks(inputs)

    embed_options: dict[str, Any] = {
        "prompt_name": prompt_name,
        "prefix": prefix,
        "truncate": truncate,
        "dimensions": dimensions,
        "allow_empty": allow_empty,
    }
    with (
        vector_file(output) if output else nullcontext(vector_printer()) as write,
        zoo.load(arch, task="embed", progress=False, **loading) as model,
        progress_bar("Texts", total, progress) as report,
    ):
        if blank_texts:  # if one is refused, that should not happen when most of the work is done
            _embed_batch(model, blank_texts, **embed_options)
        done = 0
        for batch in _batches(inputs):
            vectors = _embed_batch(model, batch, **embed_options)
            write(vectors.numpy())
            done += len(batch)
            report(done)
        # A failed export leaves an empty input, whose result must not replace an older output.
        if not done and not allow_empty:
            raise ValueError("the input holds no texts; pass --allow-empty for a result without rows")


def _named_arguments(texts: list[str]) -> list[NamedText]:
    for text in texts:
        if Path(text).suffix.lower() in FORMAT_BY_SUFFIX and os.path.isfile(text):
            raise ValueError(f"{text} is a file; to embed what it holds, pass --input {text}")
    return [NamedText(f"text {number}", text) for number, text in enumerate(texts, 1)]


def _count_and_find_blanks(inputs: Iterable[NamedText]) -> tuple[int, list[NamedText]]:
    """The number of texts, and where each distinct blank text first occurs, up to one batch of those."""
    total = 0
    blanks: dict[str, NamedText] = {}
    for item in inputs:
        total += 1
        if not item.text.strip() and len(blanks) < _BATCH_TEXTS:
            blanks.setdefault(item.text, item)
    return total, list(blanks.values())


def _batches(inputs: Iterable[NamedText]) -> Iterator[list[NamedText]]:
    """The last batch may be empty, so that even an empty input gives a result of the model's width."""
    batch: list[NamedText] = []
    characters = 0
    for item in inputs:
        batch.append(item)
        characters += len(item.text)
        if len(batch) == _BATCH_TEXTS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


def _embed_batch(
    model: "zoo.Model", batch: list[NamedText], *, allow_empty: bool, **options: Any
) -> "Tensor":
    texts = [item.text for item in batch]
    names = [item.name for item in batch]
    # The model gives zeros for a text without tokens, so that the error below can name the command's flag.
    vectors = model.embed(texts, names=names, allow_empty=True, **options)
    if allow_empty:
        return vectors
    for index, item in enumerate(batch):
        if not item.text.strip() and not vectors[index].any():
            raise ValueError(
                f"{item.name} is blank and has no tokens, so it has no vector; remove it, or pass "
                "--allow-empty for a row of zeros"
            )
    return vectors
