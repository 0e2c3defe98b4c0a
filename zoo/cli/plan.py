import json
import re
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from zoo.cli import options

if TYPE_CHECKING:
    from zoo.planning.plan import Plan

_BAR = 20


def plan(
    arch: options.Arch,
    gpus: Annotated[int, Option(min=1, max=4096, help="How many GPUs there are. At least tp x pp.")] = 1,
    memory: Annotated[str, Option(help="Each GPU's memory, such as 80GB or 24GiB.")] = "80GB",
    tp: Annotated[int | None, Option(min=1, help="Show only layouts with this tp.")] = None,
    pp: Annotated[int | None, Option(min=1, help="Show only layouts with this pp.")] = None,
    expert_parallel: options.ExpertParallel = False,
    train: Annotated[
        bool, Option("--train", help="Count master weights, gradients and AdamW's state.")
    ] = False,
    lora: options.Lora = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    dtype: options.Dtype = "auto",
    kv_cache_dtype: options.KvCacheDtype = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    quantize: options.Quantize = None,
    gguf_file: options.GgufFile = None,
) -> None:
    """Recommend a layout, and show what each rank would hold. Reads only the config."""
    size = parse_size(memory)
    from parallel.mesh import Layout
    from zoo.checkpoint.checkpoint import Checkpoint
    from zoo.core.rank_options import is_fp8
    from zoo.planning.plan import Planner
    from zoo.planning.recommend import recommend, smallest_fitting

    checkpoint = Checkpoint(
        arch,
        revision=revision,
        subfolder=subfolder,
        lora=options.lora_option(lora),
        gguf_file=gguf_file,
        config_only=True,
    )
    trainable = train or lora is not None
    blueprint_at = partial(
        checkpoint.blueprint,
        task="auto",
        dtype=dtype,
        quantize=quantize,
        trainable=trainable,
        expert_parallel=expert_parallel,
    )
    planner = Planner(blueprint_at(Layout()), True, "auto", trainable, is_fp8(kv_cache_dtype))
    if tp or pp:
        layout = Layout(tp or 1, pp or 1)
        gpus = layout.size if gpus == 1 else gpus
        if gpus % layout.size:
            raise ValueError(f"--gpus {gpus} is not a multiple of tp={layout.tp} x pp={layout.pp}")
        blueprint_at(layout)  # this says why, if the model cannot be split so
    plans = [each for each in planner.plans(gpus) if tp in (None, each.tp) and pp in (None, each.pp)]
    best, reason = recommend(plans, size) or (None, "no such layout fits" if tp or pp else "no layout fits")
    if best is None and (larger := smallest_fitting(planner, size)):
        reason += f"; tp={larger.tp}, pp={larger.pp} would, on {len(larger.ranks)} GPUs"
    if as_json:
        chosen = best and {"tp": best.tp, "pp": best.pp, "dp": best.dp}
        layouts = [_described(each, size) for each in plans]
        print(
            json.dumps(
                {"version": 1, "memory": size, "recommended": chosen, "reason": reason, "layouts": layouts}
            )
        )
        return
    print(f"Recommended: {_name(best)}, because {reason}." if best else f"On {gpus} × {memory}, {reason}.")
    print()
    for each in sorted(plans, key=lambda each: each is not best):
        _show(each, size)
    print("█ weights   ▒ gradients and optimizer state   ░ working memory   · room for the cache")


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])(i?)b?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"--memory must be a size with a unit, such as 80GB or 24GiB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def _name(plan: "Plan") -> str:
    return f"tp={plan.tp} pp={plan.pp} dp={plan.dp}"


def _described(plan: "Plan", memory: int) -> dict[str, Any]:
    ranks = [
        {name: [v.start, v.stop] if isinstance(v, range) else v for name, v in asdict(rank).items()}
        | {"free_bytes": memory - rank.held_bytes}
        for rank in plan.ranks
    ]
    most_tokens = min(max(memory - rank.held_bytes, 0) // max(rank.token_bytes, 1) for rank in plan.ranks)
    at_rest = {"fits": plan.at_rest().peak_bytes < memory, "cache_tokens": most_tokens}
    at_work = {"fits": plan.peak_bytes < memory, "cache_tokens": plan.cache_tokens(memory)}
    return {"tp": plan.tp, "pp": plan.pp, "dp": plan.dp, **at_rest, "at_work": at_work, "ranks": ranks}


def _show(plan: "Plan", memory: int) -> None:
    """One replica's ranks, with neighbours that hold the same amounts on one line."""
    from zoo.planning.recommend import size_text

    fits = plan.peak_bytes < memory
    print(
        f"{_name(plan)}: "
        + (f"room to cache {plan.cache_tokens(memory):,} tokens" if fits else "does not fit")
    )
    print(
        f"  {'ranks':<9}{'layers':<9}{'heads':>5}{'KV':>4}"
        f"{'weights':>11}{'state':>11}{'working':>11}{'free':>11}"
    )
    replica = list(enumerate(plan.ranks[: plan.tp * plan.pp]))
    for _, alike in groupby(replica, lambda pair: (pair[1].layers, len(pair[1].heads), pair[1].held_bytes)):
        (first, rank), *others = alike
        sizes = rank.weight_bytes, rank.held_bytes, rank.needed_bytes
        weights, held, needed = (min(round(_BAR * size / memory), _BAR) for size in sizes)
        state = size_text(rank.state_bytes) if rank.state_bytes else "-"
        free = size_text(memory - rank.needed_bytes) if rank.needed_bytes < memory else "none"
        print(
            f"  {_span(range(first, first + len(others) + 1)):<9}{_span(rank.layers):<9}{len(rank.heads):>5}"
            f"{len(rank.kv_heads):>4}{size_text(rank.weight_bytes):>11}{state:>11}"
            f"{size_text(rank.working.total):>11}{free:>11}  "
            + ("█" * weights + "▒" * (held - weights) + "░" * (needed - held)).ljust(_BAR, "·")
        )
    if most := max(rank.sequence_bytes for rank in plan.ranks):
        print(f"  each sequence also holds up to {size_text(most)} on a rank")
    print()


def _span(span: range) -> str:
    return f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0])
