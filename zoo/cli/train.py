"""The flags of `zoo train`. The run itself is in zoo/finetuning."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from zoo.cli.load_flags import Loading, with_load_flags
from zoo.cli.options import Arch, comma_separated

_TRAINS_LANGUAGE_MODELS = "it trains language models; docs/training.md shows how to train other heads"
_RESUMES_FROM_MODEL = (
    "a run is checked against MODEL when it resumes, so `zoo export` the changed model first"
)
_REFUSED = {
    **dict.fromkeys(["task", "new_head", "pooling"], _TRAINS_LANGUAGE_MODELS),
    **dict.fromkeys(["weights", "adapter"], _RESUMES_FROM_MODEL),
}


@with_load_flags(_REFUSED)
def train(
    arch: Arch,
    data: Annotated[
        Path,
        Argument(metavar="DATA", help="JSON Lines or a JSON array of texts, conversations or preferences."),
    ],
    output: Annotated[Path, Option(help="The folder for the model and the loss log.")] = Path("trained"),
    resume: Annotated[bool, Option("--resume", help="Go on from the last save in --output, if any.")] = False,
    show: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Print N samples with the learnt tokens marked, and stop."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Fields or parts of records that may be left out, with commas between. May be repeated.",
        ),
    ] = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the data.")] = 1,
    steps: Annotated[int | None, Option(min=1, help="The number of steps, in place of --epochs.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Records in a step.")] = 8,
    lr: Annotated[float, Option(help="AdamW's learning rate, which falls linearly to 0.")] = 2e-5,
    warmup: Annotated[int, Option(min=0, help="Steps over which the rate first rises.")] = 0,
    weight_decay: Annotated[float, Option(help="AdamW's weight decay.")] = 0.0,
    max_grad_norm: Annotated[float, Option(help="Larger gradients are scaled down to this norm.")] = 1.0,
    dpo: Annotated[
        bool, Option("--dpo", help="Learn from chosen and rejected, even if the records have other answers.")
    ] = False,
    beta: Annotated[float, Option(help="How closely DPO keeps to the model that it began with.")] = 0.1,
    eval_data: Annotated[
        Path | None, Option("--eval", metavar="FILE", help="Records to measure the loss on, like DATA.")
    ] = None,
    eval_every: Annotated[
        int | None, Option(min=1, help="Steps between evaluations, besides those at each save.")
    ] = None,
    freeze: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Weights to leave alone. May be repeated.")
    ] = None,
    microbatch_tokens: Annotated[int, Option(min=1, help="Tokens in one forward pass.")] = 4096,
    activation_checkpointing: Annotated[
        bool, Option("--activation-checkpointing", help="Compute layers twice to save memory.")
    ] = False,
    router_loss: Annotated[
        str | None,
        Option(
            metavar="WEIGHT",
            help="The weight of the experts' balancing loss, or config for the model's own. "
            "By default the config's output_router_logits decides.",
        ),
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between saves.")] = 500,
    keep: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Keep N earlier saves, as the folders step-STEP within --output."),
    ] = None,
    seed: Annotated[int, Option(help="Decides the order of the records.")] = 0,
    *,
    loading: Loading,
) -> None:
    """Fine-tune on texts, on the assistant's turns of conversations, or on preferences by DPO."""
    # These import torch, which `zoo --help` must not wait for.
    from zoo.finetuning import run
    from zoo.finetuning.options import RunOptions

    lora = loading.pop("lora", None)
    run_options = RunOptions(
        model=arch,
        load_options=loading,
        lora=lora,
        data=data,
        ignore=comma_separated(ignore or []),
        output=output,
        resume=resume,
        save_every=save_every,
        keep=keep,
        eval_data=eval_data,
        eval_every=eval_every,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        seed=seed,
        lr=lr,
        warmup=warmup,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        freeze=freeze or [],
        router_loss=_router_loss_option(router_loss),
        dpo=dpo,
        beta=beta,
        microbatch_tokens=microbatch_tokens,
        activation_checkpointing=activation_checkpointing,
    )
    if show:
        run.show_samples(run_options, show)
    elif not run.train(run_options):
        raise Exit(128 + signal.SIGTERM)  # as a shell reports that signal, since the run is not finished


def _router_loss_option(text: str | None) -> float | str | None:
    if text is None or text == "config":
        return text
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--router-loss must be a number or config, not {text!r}") from None
