import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli import options
from zoo.cli.generate import Config, GenerationConfig, json_options, show, user_turn


def chat(
    arch: options.Arch,
    message: Annotated[
        str | None, Argument(metavar="MESSAGE", help="One message. Without it, each line of input is one.")
    ] = None,
    tp: options.Tp = 1,
    pp: options.Pp = 1,
    expert_parallel: options.ExpertParallel = False,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    images: options.Images = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    quantize: options.Quantize = None,
    activations: options.Activations = None,
    gguf_file: options.GgufFile = None,
    draft: options.Draft = None,
    config: Config = None,
    generation_config: GenerationConfig = None,
    template_options: Annotated[
        str, Option(metavar="JSON", help='For the chat template, as in {"enable_thinking": false}.')
    ] = "{}",
) -> None:
    """Talk with a model. Images go with the first message."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling |= json_options(template_options=template_options)
    loading: dict[str, Any] = {"dtype": dtype, "device": device, "revision": revision, "subfolder": subfolder}
    loading |= {"quantize": quantize, "activations": activations, "gguf_file": gguf_file}
    loading |= json_options(config=config, generation_config=generation_config)
    with zoo.load(arch, tp, pp, expert_parallel=expert_parallel, draft=draft, **loading) as model:
        options.require_language_model(model, arch)
        for text in _typed() if message is None else [message]:
            messages.append(user_turn(text, images))
            reply = show(model.stream(messages, max_tokens=max_tokens, **sampling))
            messages.append({"role": "assistant", "content": reply})
            images = None


def _typed() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
