"""`zoo plan`."""

import json
from typing import Annotated

from typer import Option

from zoo.cli import options
from zoo.cli.load_flags import Loading, parse_size, with_load_flags
from zoo.core.load_options import LoadOptions


@with_load_flags()
def plan(
    arch: options.Arch,
    gpus: Annotated[int, Option(min=1, max=4096, help="How many GPUs there are. At least tp x pp.")] = 1,
    memory: Annotated[str, Option(help="Each GPU's memory, such as 80GB or 24GiB.")] = "80GB",
    tp: Annotated[int | None, Option(min=1, help="Show only layouts with this tp.")] = None,
    pp: Annotated[int | None, Option(min=1, help="Show only layouts with this pp.")] = None,
    dp: Annotated[int | None, Option(min=1, help="Show only layouts with this dp.")] = None,
    device: Annotated[str, Option(help="cuda, or cpu to plan for ranks on CPUs.")] = "cuda",
    train: Annotated[
        bool, Option("--train", help="Count master weights, gradients and AdamW's state.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the picture and tables.")] = False,
    *,
    loading: Loading,
) -> None:
    """Recommend a layout, draw it, and show what each rank would hold. Reads only the config."""
    rank_bytes = parse_size("--memory", memory)
    from parallel.mesh import Layout
    from zoo.api.plan import make_planner
    from zoo.planning.recommend import recommend, smallest_fitting
    from zoo.planning.report import plans_document, plans_text

    asked = Layout(tp or 1, pp or 1, dp or 1)
    if gpus == 1:
        gpus = asked.size
    if gpus % asked.size:
        factors = f"tp={asked.tp} x pp={asked.pp}" + (f" x dp={dp}" if dp else "")
        raise ValueError(f"--gpus {gpus} is not a multiple of {factors}")
    if train or "lora" in loading:
        loading["trainable"] = True
    planner = make_planner(LoadOptions(arch, device=device, **loading), asked)

    plans = []
    for candidate in planner.plans(gpus):
        if tp in (None, candidate.tp) and pp in (None, candidate.pp) and dp in (None, candidate.dp):
            plans.append(candidate)
    best = None
    if recommendation := recommend(plans, rank_bytes):
        best, reason = recommendation
    else:
        reason = "no such layout fits" if tp or pp or dp else "no layout fits"
        if larger := smallest_fitting(planner, rank_bytes):
            reason += f"; tp={larger.tp}, pp={larger.pp} would, on {len(larger.ranks)} GPUs"

    if as_json:
        print(json.dumps(plans_document(plans, best, reason, rank_bytes)))
        return
    print(f"Recommended: {best.name}, because {reason}." if best else f"On {gpus} × {memory}, {reason}.")
    print()
    print(plans_text(plans, best, rank_bytes))
