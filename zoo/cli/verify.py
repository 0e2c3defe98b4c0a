from typing import Annotated

from typer import Exit, Option

from zoo.cli import options


def verify(
    arch: options.Arch,
    tp: options.Tp = 1,
    pp: options.Pp = 1,
    expert_parallel: options.ExpertParallel = False,
    prompt: Annotated[str | None, Option(help="A text to compare on, in place of random token ids.")] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest prompt to run, in order to pass a window. 5000 by default.")
    ] = None,
    device: options.Device = "auto",
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    kernels: options.KernelChoice = "auto",
) -> None:
    """Compare a checkpoint with transformers in float32, and name the first layer that differs."""
    from zoo.verification.comparison import MAX_TOKENS, TOLERANCE, compare

    found, unchecked = compare(
        arch,
        tp,
        pp,
        prompt,
        MAX_TOKENS if max_tokens is None else max_tokens,
        device=device,
        revision=revision,
        subfolder=subfolder,
        kernels=kernels,
        expert_parallel=expert_parallel,
    )
    width = max(len(difference.part) for difference in found)
    for difference in found:
        verdict = "ok" if difference.matches else "DIFFERS"
        print(f"{difference.part:<{width}}  {difference.error:.1e}  {verdict}")
    for part in unchecked:
        print(f"Not checked: {part}")
    if first := next((difference for difference in found if not difference.matches), None):
        print(
            f"The first difference is in {first.part}: {first.error:.1e}, where {TOLERANCE:.0e} is allowed."
        )
        raise Exit(1)
    if unchecked:
        print(f"The parts that were compared match transformers at tp={tp}, pp={pp}; the rest is unknown.")
    else:
        print(f"Everything matches transformers at tp={tp}, pp={pp}.")
