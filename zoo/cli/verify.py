"""`zoo verify`."""

from typing import Annotated

from typer import Exit, Option

from zoo.cli import options
from zoo.cli.load_flags import Loading, with_load_flags

_CHANGES_THE_MODEL = "transformers is given the checkpoint as it is stored; export the changed model first"
_ROUNDS = "both sides compute in float32, so that any difference is a fault and not rounding"
_REFUSED = {
    **dict.fromkeys(
        ["config", "weights", "gguf_file", "task", "new_head", "pooling", "lora"], _CHANGES_THE_MODEL
    ),
    **dict.fromkeys(["dtype", "quantize", "activations", "kv_cache_dtype", "kv_scales"], _ROUNDS),
}


@with_load_flags(_REFUSED)
def verify(
    arch: options.Arch,
    prompt: Annotated[str | None, Option(help="A text to compare on, in place of random token ids.")] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest prompt to run, in order to pass a window. 5000 by default.")
    ] = None,
    *,
    loading: Loading,
) -> None:
    """Compare a checkpoint with transformers in float32, and name the first layer that differs."""
    from zoo.verification.comparison import MAX_TOKENS, TOLERANCE, compare

    tp = loading.pop("tp", 1)
    pp = loading.pop("pp", 1)
    if max_tokens is None:
        max_tokens = MAX_TOKENS
    differences, unchecked = compare(arch, tp, pp, prompt, max_tokens, **loading)

    width = max(len(difference.part) for difference in differences)
    for difference in differences:
        verdict = "ok" if difference.matches else "DIFFERS"
        print(f"{difference.part:<{width}}  {difference.error:.1e}  {verdict}")
    for part in unchecked:
        print(f"Not checked: {part}")
    mismatches = [difference for difference in differences if not difference.matches]
    if mismatches:
        first = mismatches[0]
        print(
            f"The first difference is in {first.part}: {first.error:.1e}, where {TOLERANCE:.0e} is allowed."
        )
        raise Exit(1)
    layout = f"tp={tp}, pp={pp}"
    layout += "".join(
        f", {name}={loading[name]}" for name in ("cp", "dp", "expert_parallel") if name in loading
    )
    if unchecked:
        print(f"The parts that were compared match transformers at {layout}; the rest is unknown.")
    else:
        print(f"Everything matches transformers at {layout}.")
