"""`zoo calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import zoo
from loaders.saving.output_checks import check_output
from zoo.cli import options
from zoo.cli.load_flags import Loading, with_load_flags

_PASSAGE_TOKENS = 512
_CHARACTERS_FOR_A_TOKEN = 16  # more than ordinary text has, so that enough of the file is read
_DEFAULT_OUTPUT = Path("kv_scales.json")


@with_load_flags()
def calibrate(
    arch: options.Arch,
    text: Annotated[Path, Argument(metavar="FILE", help="A UTF-8 file of sample text.")],
    output: Annotated[Path, Option("--output", "-o", help="The JSON file to write.")] = _DEFAULT_OUTPUT,
    max_tokens: Annotated[int, Option(min=1, help="How much of the text to use.")] = 16384,
    *,
    loading: Loading,
) -> None:
    """Write scales for an FP8 KV cache, measured on sample text."""
    sample = sample_text(text, max_tokens)
    check_output(output, text)
    with zoo.load(arch, **loading) as model:
        options.require_language_model(model, arch)
        ids = model.tokenize(sample)[0][:max_tokens]
        length = min(_PASSAGE_TOKENS, model.max_length)
        passages = [ids[start : start + length] for start in range(0, len(ids), length)]
        model.calibrate(passages, output)
    print(f"Wrote {output} from {len(ids)} tokens.")


def sample_text(path: Path, max_tokens: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_CHARACTERS_FOR_A_TOKEN * max_tokens).strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if not text or "\0" in text:
        raise ValueError(f"{path} holds no UTF-8 text")
    return text
