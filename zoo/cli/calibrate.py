from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import zoo
from zoo.cli import options

_PASSAGE = 512  # tokens


def calibrate(
    arch: options.Arch,
    text: Annotated[Path, Argument(help="A UTF-8 file of sample text.")],
    output: Annotated[Path, Option("--output", "-o", help="The JSON file to write.")] = Path(
        "kv_scales.json"
    ),
    tp: options.Tp = 1,
    pp: options.Pp = 1,
    max_tokens: Annotated[int, Option(min=1, help="How much of the text to use.")] = 16384,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    revision: options.Revision = None,
) -> None:
    """Write scales for an FP8 KV cache, measured on sample text."""
    try:
        with text.open(encoding="utf-8-sig") as file:
            words = file.read(16 * max_tokens).strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{text} is not UTF-8 text: {error}") from None
    if not words or "\0" in words:
        raise ValueError(f"{text} holds no UTF-8 text")
    if not output.absolute().parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent} for {output.name}")
    with zoo.load(arch, tp, pp, dtype=dtype, device=device, revision=revision) as model:
        ids, step = model.tokenize(words)[0][:max_tokens], min(_PASSAGE, model.max_length)
        model.calibrate([ids[start : start + step] for start in range(0, len(ids), step)], output)
    print(f"Wrote {output} from {len(ids)} tokens.")
