import json
import sys
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli import options
from zoo.core.terminal import printable

Config = Annotated[
    str | None, Option(metavar="JSON", help="Changes to the checkpoint's config; null drops a field.")
]
GenerationConfig = Annotated[
    str | None,
    Option(metavar="JSON", help='Changes to its generation config, as in {"num_beams": null}.'),
]


def generate(
    arch: options.Arch,
    prompts: Annotated[list[str], Argument(metavar="PROMPT", help="Texts to continue.")],
    tp: options.Tp = 1,
    pp: options.Pp = 1,
    expert_parallel: options.ExpertParallel = False,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    images: options.Images = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    quantize: options.Quantize = None,
    activations: options.Activations = None,
    gguf_file: options.GgufFile = None,
    kernels: options.KernelChoice = "auto",
    kv_cache_dtype: options.KvCacheDtype = None,
    kv_scales: options.KvScales = None,
    draft: options.Draft = None,
    config: Config = None,
    generation_config: GenerationConfig = None,
) -> None:
    """Continue each prompt, and print what is new."""
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling |= {"max_tokens": max_tokens, "stop": stop or None}
    loading: dict[str, Any] = {"dtype": dtype, "device": device, "revision": revision, "kernels": kernels}
    loading |= {"subfolder": subfolder, "expert_parallel": expert_parallel, "draft": draft}
    loading |= {"quantize": quantize, "activations": activations, "gguf_file": gguf_file}
    loading |= json_options(config=config, generation_config=generation_config)
    with zoo.load(arch, tp, pp, kv_cache_dtype=kv_cache_dtype, kv_scales=kv_scales, **loading) as model:
        options.require_language_model(model, arch)
        if images:
            outputs = model.chat([[user_turn(prompt, images)] for prompt in prompts], **sampling)
        elif len(prompts) > 1:
            outputs = model.generate(prompts, **sampling)
        else:
            show(model.stream(prompts[0], **sampling))
            return
        print(*(_for_stdout(output.text) for output in outputs), sep="\n\n")


def json_options(**texts: str | None) -> dict[str, Any]:
    """The values of those options that were given."""
    values = {}
    for name, text in texts.items():
        if text is None:
            continue
        try:
            values[name] = json.loads(text)
        except ValueError as error:
            raise ValueError(f"--{name.replace('_', '-')} is not JSON: {error}") from None
    return values


def user_turn(text: str, images: list[str] | None) -> dict[str, Any]:
    parts = [*({"type": "image", "image": path} for path in images or []), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def show(pieces: Iterable[str]) -> str:
    """Print text as it comes, and return all of it."""
    text = ""
    for piece in pieces:
        print(_for_stdout(piece), end="", flush=True)
        text += piece
    print()
    return text


def _for_stdout(text: str) -> str:
    """A model can write escape codes, which a terminal would obey. A pipe gets the exact text."""
    return printable(text) if sys.stdout.isatty() else text
