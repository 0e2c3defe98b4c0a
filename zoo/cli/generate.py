"""`zoo generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli import options
from zoo.cli.conversation import for_stdout, print_stream, user_message
from zoo.cli.load_flags import Loading, with_load_flags


@with_load_flags()
def generate(
    arch: options.Arch,
    prompts: Annotated[list[str], Argument(metavar="PROMPT", help="Texts to continue.")],
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A text that ends the output. May be repeated.")
    ] = None,
    images: options.Images = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write each rank's work and waits here, for Perfetto.")
    ] = None,
    *,
    loading: Loading,
) -> None:
    """Continue each prompt, and print what is new."""
    sampling: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop or None,
    }
    with zoo.load(arch, **loading) as model:
        options.require_language_model(model, arch)
        if trace is None:
            _print_continuations(model, prompts, images, sampling)
            return
        with model.trace(trace) as recorded:
            _print_continuations(model, prompts, images, sampling)
        print(recorded, file=sys.stderr)


def _print_continuations(
    model: "zoo.Model", prompts: list[str], images: options.Images, sampling: dict[str, Any]
) -> None:
    if images:
        outputs = model.chat([[user_message(prompt, images)] for prompt in prompts], **sampling)
    elif len(prompts) > 1:
        outputs = model.generate(prompts, **sampling)
    else:
        print_stream(model.stream(prompts[0], **sampling))
        return
    print("\n\n".join(for_stdout(output.text) for output in outputs))
