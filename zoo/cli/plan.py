"""`zoo plan`."""

import json
from typing import Annotated

from typer import Option

from zoo.cli import options
from zoo.cli.load_flags import Loading, parse_devices, parse_sizes, with_load_flags
from zoo.core.load_options import LoadOptions

# A plain number below this was surely meant as gigabytes or megabytes.
_LEAST_PLAIN_BYTES = 10_000
_RANK_OPTIONS = ("memory", "device", "cache_bytes")  # which may list a value for each rank


@with_load_flags()
def plan(
    arch: options.Arch,
    gpus: Annotated[int, Option(min=1, max=4096, help="How many GPUs there are. At least tp x pp.")] = 1,
    memory: Annotated[
        str, Option(help="A GPU's memory, such as 80GB or 24GiB, or each rank's: 8GB,64GB.")
    ] = "80GB",
    tp: Annotated[int | None, Option(min=1, help="Show only layouts with this tp.")] = None,
    pp: Annotated[int | None, Option(min=1, help="Show only layouts with this pp.")] = None,
    dp: Annotated[int | None, Option(min=1, help="Show only layouts with this dp.")] = None,
    device: Annotated[str, Option(help="cuda, cpu, or one device for each rank: cuda,cpu.")] = "cuda",
    train: Annotated[
        bool, Option("--train", help="Count master weights, gradients and AdamW's state.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the picture and tables.")] = False,
    *,
    loading: Loading,
) -> None:
    """Recommend a layout, draw it, and show what each rank would hold. Reads only the config."""
    sizes = _rank_memories(memory)
    loading |= {"memory": sizes if len(sizes) > 1 else sizes[0], "device": parse_devices("--device", device)}
    if train or "lora" in loading:
        loading["trainable"] = True
    from zoo.api.plan import make_planner
    from zoo.api.preparation import choose_layout
    from zoo.planning.recommend import layouts_of, plans_of, recommend, smallest_fitting
    from zoo.planning.report import plans_document, plans_text

    layers = loading.get("layers")
    if isinstance(layers, list) and pp is None:
        ranges_per_stage = 1 if loading.get("pipeline", "1f1b") == "1f1b" else 2
        pp = max(len(layers) // ranges_per_stage, 1)
    least_ranks = (tp or 1) * (pp or 1) * (dp or 1)
    rank_lists = [loading[name] for name in _RANK_OPTIONS if isinstance(loading.get(name), list)]
    if gpus == 1:
        gpus = len(rank_lists[0]) if rank_lists else least_ranks
    if gpus % least_ranks:
        factors = f"tp={tp or 1} x pp={pp or 1}" + (f" x dp={dp}" if dp else "")
        count = f"the number of listed ranks, {gpus}," if rank_lists else f"--gpus {gpus}"
        raise ValueError(f"{count} is not a multiple of {factors}")

    # The options are checked at one layout. Ranks that the flags leave open are replicas in it, or stages
    # if CPUs and GPUs mix, which replicas may not be allowed to.
    stages = pp or (gpus // least_ranks if "cpu" in device and "cuda" in device else 1)
    asked = LoadOptions(arch, tp or 1, stages, dp=gpus // (tp or 1) // stages, **loading)
    planner = make_planner(asked, choose_layout(asked))

    layouts = []
    for layout in layouts_of(planner, gpus, pp):
        if tp in (None, layout.tp) and dp in (None, layout.dp):
            layouts.append(layout.with_layers(planner.blueprint.layout.layers) if layers else layout)
    plans = plans_of(planner, layouts)
    best = None
    if recommendation := recommend(plans):
        best, reason = recommendation
    else:
        reason = "no such layout fits" if tp or pp or dp else "no layout fits"
        if not rank_lists and (larger := smallest_fitting(planner, sizes[0])):
            reason += f"; tp={larger.tp}, pp={larger.pp} would, on {len(larger.ranks)} GPUs"

    if as_json:
        print(json.dumps(plans_document(plans, best, reason, min(sizes))))
        return
    hardware = memory if len(sizes) > 1 else f"{gpus} × {memory}"
    print(f"Recommended: {best.name}, because {reason}." if best else f"On {hardware}, {reason}.")
    print()
    print(plans_text(plans, best))


def _rank_memories(text: str) -> list[int]:
    """One size for all ranks, or one for each. A plan asks no machine, so none may be left open."""
    parsed = parse_sizes("--memory", text)
    sizes = [size or 0 for size in (parsed if isinstance(parsed, list) else [parsed])]
    if min(sizes) < _LEAST_PLAIN_BYTES:
        raise ValueError(f"--memory must give each size with a unit, such as 80GB or 24GiB, not {text!r}")
    return sizes
