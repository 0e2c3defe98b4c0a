"""`zoo serve`."""

import os
import signal
from typing import Annotated, Any

from typer import Argument, Context, Option

import zoo
from zoo.cli import options
from zoo.cli.listening import Listening, api_key_from
from zoo.cli.load_flags import Loading, flag_of, with_load_flags
from zoo.cli.serve_vllm import VLLM_LOAD_OPTIONS, run_vllm


@with_load_flags()
def serve(
    context: Context,
    arch: options.Arch,
    vllm_options: Annotated[
        list[str] | None, Argument(metavar="-- VLLM_OPTION", help="Passed on to vLLM's server.")
    ] = None,
    engine: Annotated[
        str | None, Option(help="zoo or vllm. The default is zoo, unless options of vLLM's follow --.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 lets other hosts in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 is any free one.")] = 8000,
    no_key: Annotated[
        bool, Option("--no-key", help="Let in anyone who reaches an address other than loopback.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name to answer to besides local ones, as a proxy's. May be repeated."),
    ] = None,
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=FOLDER", help="A LoRA to serve as NAME. May be repeated.")
    ] = None,
    name: Annotated[str | None, Option(help="What requests call the model. The default is MODEL.")] = None,
    max_queue: Annotated[
        int | None, Option(min=1, help="Unfinished outputs, past which it answers 429.")
    ] = None,
    *,
    loading: Loading,
) -> None:
    """Start an OpenAI-compatible server, on zoo's engine or on vLLM's.

    ZOO_API_KEY sets the key that requests must bear. Of the loading options, vLLM's engine takes --tp, --pp,
    --dtype, --revision, --kv-cache-dtype and --kv-scales. --adapter, --name and --max-queue are for zoo's.
    """
    from zoo.core.checks import one_of

    one_of("--engine", engine, (None, "zoo", "vllm"))
    adapters = [_named_folder(text) for text in adapter or ()]
    serving = {"name": name, "max_queue": max_queue}
    serving = {option: value for option, value in serving.items() if value is not None}
    only_for_zoo = [option for option in [*loading, *serving] if option not in VLLM_LOAD_OPTIONS]
    if adapters:
        only_for_zoo.append("adapter")

    if vllm_options and not vllm_options[0].startswith("-"):
        raise ValueError(f"serve takes one model, so {vllm_options[0]!r} is an argument too many. See --help")
    if vllm_options and (engine == "zoo" or only_for_zoo):
        raise ValueError(f"{vllm_options[0]} is not an option of zoo's engine. See --help")
    if engine == "vllm" and only_for_zoo:
        flag = flag_of(only_for_zoo[0])
        raise ValueError(f"{flag} is not an option of vLLM's engine, which takes its own after --")

    listening = Listening(host, port, no_key, allow_host or [])
    if engine == "vllm" or vllm_options:
        definitions = context.find_root().params.get("define") or []
        run_vllm(arch, loading, listening, vllm_options or [], definitions)
        return
    if _is_first_rank():
        print("Engine: zoo", flush=True)
    serving["api_key"] = api_key_from("ZOO_API_KEY", "VLLM_API_KEY")
    _run_zoo(arch, loading, listening, serving, adapters)


def _is_first_rank() -> bool:
    from parallel.launch import launched_size

    return not launched_size() or os.environ.get("RANK") == "0"


def _named_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise ValueError(f"--adapter must be NAME=FOLDER, not {text!r}")
    return name, folder


def _run_zoo(
    arch: str,
    loading: Loading,
    listening: Listening,
    serving: dict[str, Any],
    adapters: list[tuple[str, str]],
) -> None:
    from zoo.server import server as lifecycle

    is_first_rank = _is_first_rank()
    if is_first_rank:
        # A missing key, or a port that is taken, is refused before the long wait for the model.
        listening.access([serving["api_key"]])
        lifecycle.listen(listening.host, listening.port).close()
    with zoo.load(arch, **loading) as model:
        for name, folder in adapters:
            model.add_adapter(name, folder)
        if is_first_rank:
            with model.serve(**listening._asdict(), **serving) as server:
                server.wait(lambda: print(f"Serving {server.name} at {server.url}", flush=True))
        else:
            # torchrun signals every rank, but these must go on following while the first drains its requests.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        model.follow()
