"""`zoo chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli import options
from zoo.cli.conversation import print_stream, user_message
from zoo.cli.load_flags import Loading, parse_json, with_load_flags


@with_load_flags()
def chat(
    arch: options.Arch,
    message: Annotated[
        str | None, Argument(metavar="MESSAGE", help="One message. Without it, each line of input is one.")
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    images: options.Images = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    template_options: Annotated[
        str, Option(metavar="JSON", help='For the chat template, as in {"enable_thinking": false}.')
    ] = "{}",
    *,
    loading: Loading,
) -> None:
    """Talk with a model. Images go with the first message."""
    sampling: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "template_options": parse_json("--template-options", template_options),
    }
    messages: list[dict[str, Any]] = []
    if system:
        messages.append({"role": "system", "content": system})
    texts = _typed_lines() if message is None else [message]
    with zoo.load(arch, **loading) as model:
        options.require_language_model(model, arch)
        for text in texts:
            messages.append(user_message(text, images))
            reply = print_stream(model.stream(messages, **sampling))
            messages.append({"role": "assistant", "content": reply})
            images = None


def _typed_lines() -> Iterator[str]:
    prompt = "> " if sys.stdin.isatty() else ""
    with suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line
