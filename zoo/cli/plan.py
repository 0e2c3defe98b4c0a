"""`zoo plan`."""

import json
from math import lcm, prod
from typing import Annotated

from typer import Option

from zoo.cli import options
from zoo.cli.load_flags import Loading, flag_of, parse_devices, parse_sizes, with_load_flags

# A plain number below this was surely meant as gigabytes or megabytes.
_LEAST_PLAIN_BYTES = 10_000
_RANK_OPTIONS = ("memory", "device", "cache_bytes")  # which may list a value for each rank


@with_load_flags()
def plan(
    arch: options.Arch,
    gpus: Annotated[
        int, Option(min=1, max=4096, help="How many GPUs there are. By default, as few as the flags allow.")
    ] = 1,
    memory: Annotated[
        str, Option(help="A GPU's memory, such as 80GB or 24GiB, or each rank's: 8GB,64GB.")
    ] = "80GB",
    gpus_per_host: Annotated[int, Option(min=1, help="How many GPUs share a host's fast links.")] = 8,
    tp: Annotated[int | None, Option(min=1, help="Show only layouts with this tp.")] = None,
    cp: Annotated[int | None, Option(min=1, help="Show only layouts with this cp.")] = None,
    pp: Annotated[int | None, Option(min=1, help="Show only layouts with this pp.")] = None,
    dp: Annotated[int | None, Option(min=1, help="Show only layouts with this dp.")] = None,
    device: Annotated[str, Option(help="cuda, cpu, or one device for each rank: cuda,cpu.")] = "cuda",
    train: Annotated[bool, Option("--train", help="Find the fastest layout for a training step.")] = False,
    microbatch_tokens: Annotated[
        int | None,
        Option(
            min=1, help="Tokens in one forward pass of training, or in the longest sample. By default 4096."
        ),
    ] = None,
    batch_tokens: Annotated[
        int | None, Option(min=1, help="Tokens in a whole step. By default 16,384 for each GPU, or more.")
    ] = None,
    activation_checkpointing: Annotated[
        bool | None,
        Option(help="Compute layers twice to save memory. By default, where that is clearly better."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the picture and tables.")] = False,
    *,
    loading: Loading,
) -> None:
    """Recommend a layout, draw it, and show what each rank would hold. Reads only the config."""
    sizes = _rank_memories(memory)
    loading |= {"memory": sizes if len(sizes) > 1 else sizes[0], "device": parse_devices("--device", device)}
    if train or "lora" in loading:
        loading["trainable"] = True
    step = {
        "microbatch_tokens": microbatch_tokens,
        "batch_tokens": batch_tokens,
        "activation_checkpointing": activation_checkpointing,
    }
    step = {name: value for name, value in step.items() if value is not None}
    if "trainable" not in loading and (given := [*step, *loading.keys() & {"offload"}]):
        raise ValueError(f"{flag_of(given[0])} is for training; pass --train or --lora too")
    from zoo.api.plan import PlanOptions, make_planner
    from zoo.api.preparation import choose_layout
    from zoo.planning.document import plans_document
    from zoo.planning.layouts import Axes
    from zoo.planning.recommend import recommend_for_inference
    from zoo.planning.report import plans_text
    from zoo.planning.search import recommend_for_training

    layers = loading.get("layers")
    if isinstance(layers, list) and pp is None:
        ranges_per_stage = 1 if loading.get("pipeline", "1f1b") == "1f1b" else 2
        pp = max(len(layers) // ranges_per_stage, 1)
    gpus = _rank_count(gpus, {"tp": tp, "cp": cp, "pp": pp, "dp": dp}, loading)

    # The options are checked at one layout. Ranks that the flags leave open are replicas in it, or stages
    # if CPUs and GPUs mix, which replicas may not be allowed to.
    stage_size = (tp or 1) * (cp or 1)
    stages = pp or (gpus // stage_size // (dp or 1) if "cpu" in device and "cuda" in device else 1)
    loading |= step | {"cp": cp or 1, "dp": gpus // stage_size // stages, "gpus_per_host": gpus_per_host}
    asked = PlanOptions(arch, tp or 1, stages, **loading)
    planner = make_planner(asked, choose_layout(asked))

    cut = planner.blueprint.layout.layers if layers else ()
    axes = Axes(tp, cp, pp, dp, loading.get("expert_parallel"), cut)
    if planner.trains:
        recommendation = recommend_for_training(planner, gpus, axes, activation_checkpointing is None)
    else:
        recommendation = recommend_for_inference(planner, gpus, axes)
    if as_json:
        print(json.dumps(plans_document(recommendation, min(sizes))))
    else:
        print(plans_text(recommendation, memory if len(sizes) > 1 else f"{gpus} × {memory}"))


def _rank_count(gpus: int, axes: dict[str, int | None], loading: Loading) -> int:
    """`gpus`, or if that was left at 1, the length of a list of ranks, or the fewest that the flags allow."""
    given = {axis: size for axis, size in axes.items() if size}
    least_ranks = prod(given.values())
    rank_lists = [loading[name] for name in _RANK_OPTIONS if isinstance(loading.get(name), list)]
    if gpus == 1 and rank_lists:
        gpus = len(rank_lists[0])
    elif gpus == 1:
        gpus = lcm(least_ranks, given.get("pp", 1) * (loading.get("expert_parallel") or 1))

    factors = " x ".join(f"{axis}={size}" for axis, size in given.items())
    count = f"the number of listed ranks, {gpus}," if rank_lists else f"--gpus {gpus}"
    if gpus % least_ranks:
        raise ValueError(f"{count} is not a multiple of {factors}")
    return gpus


def _rank_memories(text: str) -> list[int]:
    """One size for all ranks, or one for each. A plan asks no machine, so none may be left open."""
    parsed = parse_sizes("--memory", text)
    sizes = [size or 0 for size in (parsed if isinstance(parsed, list) else [parsed])]
    if min(sizes) < _LEAST_PLAIN_BYTES:
        raise ValueError(f"--memory must give each size with a unit, such as 80GB or 24GiB, not {text!r}")
    return sizes
