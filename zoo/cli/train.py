"""`zoo train`."""

import itertools
import math
import os
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from zoo.cli.options import (
    Arch,
    Device,
    Dtype,
    ExpertParallel,
    Lora,
    Pp,
    Quantize,
    Revision,
    Subfolder,
    Tp,
    lora_option,
)
from zoo.core.terminal import printable

if TYPE_CHECKING:
    from zoo import Model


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
    lora: Lora = None,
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
    seed: Annotated[int, Option(help="Decides the order of the records.")] = 0,
    tp: Tp = 1,
    pp: Pp = 1,
    expert_parallel: ExpertParallel = False,
    dp: Annotated[int | None, Option(help="Replicas that share out each step.")] = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    revision: Revision = None,
    subfolder: Subfolder = None,
    quantize: Quantize = None,
) -> None:
    """Fine-tune on texts, on the assistant's turns of conversations, or on preferences by DPO."""
    import zoo
    from zoo.checkpoint.address import Address
    from zoo.core.checks import number
    from zoo.data.records.omissions import checked_names
    from zoo.data.records.preferences import is_preference
    from zoo.data.records.supervised import read_records
    from zoo.finetuning.divergence import Health
    from zoo.finetuning.objectives import Preference, Supervised
    from zoo.finetuning.run_folder import RunFolder, batches, data_digest, model_identity

    number("--lr", lr)
    number("--weight-decay", weight_decay)
    number("--max-grad-norm", max_grad_norm, zero=False)
    if eval_every and not eval_data:
        raise ValueError("--eval-every needs --eval FILE")
    balancing, adapter, records = _router_loss(router_loss), lora_option(lora), read_records(data)
    dpo = dpo or is_preference(next(iter(records.values())))
    kind: Any = partial(Preference, beta=number("--beta", beta, zero=False)) if dpo else Supervised
    ignored = sorted({name.strip() for listed in ignore or [] for name in listed.split(",")} - {""})
    held_records = read_records(eval_data) if eval_data else {}
    checked_names(ignored, [*records.values(), *held_records.values()])
    objective = kind(records, ignore=ignored)
    held_out = kind(held_records, ignore=ignored) if held_records else None
    reports = os.environ.get("RANK", "0") == "0"
    load = partial(
        zoo.load,
        tp=tp,
        pp=pp,
        dp=dp,
        task="generate",
        device=device,
        quantize=quantize,
        expert_parallel=expert_parallel,
    )
    load_first = partial(
        load, arch, revision=revision, subfolder=subfolder, lora=adapter, seed=abs(seed) if adapter else 0
    )
    if show:
        with load_first(dtype=dtype) as model:
            objective.tokenize(model)
            if reports:
                _show(model, zip(records, objective.samples, strict=True), show)
        return
    fixed = {
        "data_digest": data_digest(records.values(), whole=dpo),
        "records_digest": data_digest(records.values(), whole=True),
        "batch_size": batch_size,
        "seed": seed,
        "ignore": ignored,
        "freeze": sorted(set(freeze or ())),
        "router_loss": balancing,
        "lora": adapter,
        "quantize": quantize,
        "dpo_beta": beta if dpo else None,
    }
    if dpo and isinstance(adapter, str):
        fixed["reference_adapter"] = model_identity(adapter)
    run = RunFolder(output, Address(arch, revision, subfolder), fixed, resume)
    load_first = partial(load_first, revision=run.revision)
    total = steps or epochs * math.ceil(len(records) / batch_size)
    dtype = run.dtype if dtype == "auto" else dtype

    def factor(step: int) -> float:
        return (step + 1) / warmup if step < warmup else max(total - step, 0) / max(total - warmup, 1)

    def prepare(model: "Model", is_reference: bool) -> None:
        order = itertools.chain.from_iterable(
            itertools.islice(batches(len(records), batch_size, seed), total)
        )
        for own, used in [
            (objective, order),
            *([(held_out, range(len(held_out.names)))] if held_out else []),
        ]:
            if is_reference or not dpo:
                own.tokenize(model)
            if is_reference and dpo:
                own.compare_with(model, used)

    if run.saved and dpo:
        run.require_first_model("DPO compares with the model that the run began with")
        with load_first(dtype=dtype) as reference:
            prepare(reference, True)
    if not run.saved:
        load_latest = load_first
    elif adapter and not run.is_model:
        load_latest = partial(load_first, lora=output)
    else:
        load_latest = partial(load, output, lora=output if adapter else None)
    with load_latest(trainable=True, dtype=dtype) as model, ExitStack() as stack:
        prepare(model, not run.saved)
        optimizer = model.optimizer(
            lr=lr,
            weight_decay=weight_decay,
            frozen=freeze or (),
            schedule=factor,
            resume=output if run.saved else None,
        )
        done, started = optimizer.steps + optimizer.skipped, time.monotonic()
        measuring = {"backward": False, "router_loss": 0, "microbatch_tokens": microbatch_tokens}
        learning = {
            "microbatch_tokens": microbatch_tokens,
            "activation_checkpointing": activation_checkpointing,
        }
        health = Health(
            lambda own: objective.run(model, own, **measuring)["loss"], done if run.saved else None
        )
        if reports:
            dtype_name = str(model.dtype).removeprefix("torch.")
            stack.enter_context(run.recording(dtype_name, model.checkpoint.address, done))
        remaining = itertools.islice(batches(len(records), batch_size, seed), done, total)
        for step, chosen in enumerate(remaining, done + 1):
            measured = objective.run(model, chosen, router_loss=run.fixed["router_loss"], **learning)
            measured |= {"lr": optimizer.lr, "grad_norm": health.step(optimizer, max_grad_norm)}
            if loads := model.expert_load.values():
                measured["max_expert_load"] = max(float(load.max() / load.float().mean()) for load in loads)
            saves = step % save_every == 0 or step == total
            if held_out and (saves or step % (eval_every or save_every) == 0):
                found = held_out.run(model, range(len(held_out.names)), **measuring)
                measured |= {f"eval_{name}": value for name, value in found.items()}
            if reports:
                run.note(step, measured)
                _report(step, total, measured, (time.monotonic() - started) / (step - done))
            health.after_step(step, chosen, skipped=not math.isfinite(measured["grad_norm"]))
            if saves:
                health.before_save(step, optimizer.skipped)
                if reports:
                    run.sync_log()
                model.save(output, optimizer=optimizer)
                health.saved_step = step
    if reports:
        skipped = f", of which {optimizer.skipped} were skipped" if optimizer.skipped else ""
        print(
            f"{output} holds the {'adapter' if adapter else 'model'} after {max(done, total)} steps{skipped}"
        )


def _report(step: int, total: int, measured: dict[str, float], seconds: float) -> None:
    evaluated = f"  eval loss {measured['eval_loss']:.4f}" if "eval_loss" in measured else ""
    losses = f"loss {measured['loss']:.4f}  norm {measured['grad_norm']:.3f}{evaluated}"
    print(f"step {step}/{total}  {losses}  {seconds * (total - step) / 60:.1f} min left", file=sys.stderr)


def _router_loss(text: str | None) -> float | str | None:
    if text is None or text == "config":
        return text
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--router-loss must be a number or config, not {text!r}") from None


def _show(model: "Model", named: Iterable[tuple[str, list[dict[str, list[int]]]]], count: int) -> None:
    samples = ((name, sample) for name, own in named for sample in own)
    for name, sample in itertools.islice(samples, count):
        learnt = sum(label >= 0 for label in sample["labels"][1:])
        print(
            f"{printable(name)}: {learnt} of {len(sample['labels'])} tokens are learnt, those between ⟦ and ⟧"
        )
        print(printable(model.marked_text(sample)), end="\n\n")
