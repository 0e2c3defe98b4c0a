from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from loaders.saving.outputs import check_output
from zoo.cli import options

_PASSAGE = 512  # tokens


def calibrate(
    arch: options.Arch,
    text: Annotated[Path, Argument(metavar="FILE", help="A UTF-8 file of sample text.")],
    output: Annotated[Path, Option("--output", "-o", help="The JSON file to write.")] = Path(
        "kv_scales.json"
    ),
    tp: options.Tp = 1,
    pp: options.Pp = 1,
    expert_parallel: options.ExpertParallel = False,
    max_tokens: Annotated[int, Option(min=1, help="How much of the text to use.")] = 16384,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Write scales for an FP8 KV cache, measured on sample text."""
    words = sample_text(text, max_tokens)
    check_output(output, text)
    loading: dict[str, Any] = {"dtype": dtype, "device": device, "revision": revision, "subfolder": subfolder}
    with zoo.load(arch, tp, pp, expert_parallel=expert_parallel, **loading) as model:
        options.require_language_model(model, arch)
        ids, step = model.tokenize(words)[0][:max_tokens], min(_PASSAGE, model.max_length)
        model.calibrate([ids[start : start + step] for start in range(0, len(ids), step)], output)
    print(f"Wrote {output} from {len(ids)} tokens.")


def sample_text(text: Path, max_tokens: int) -> str:
    try:
        with text.open(encoding="utf-8-sig") as file:
            words = file.read(16 * max_tokens).strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{text} is not UTF-8 text: {error}") from None
    if not words or "\0" in words:
        raise ValueError(f"{text} holds no UTF-8 text")
    return words
