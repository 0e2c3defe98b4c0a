"""The calls that reach a model's engine."""

from dataclasses import replace

import torch

from zoo.core.interrupts import HeldSignals
from zoo.engine.limits import SchedulerLimits
from zoo.engine.sampling.params import Grammar
from zoo.rank.captures import prepare_engine
from zoo.rank.runtime import Runtime
from zoo.text.grammars.token_table import TokenTable


def scheduler_limits(runtime: Runtime) -> SchedulerLimits:
    """The limits of the replica with the fewest pages, since a request may go to any replica."""
    assert runtime.engine is not None
    pages = min(runtime.mesh.copies.all_gather_objects(runtime.limits.pages))
    return replace(runtime.limits, pages=pages)


def run_engine(runtime: Runtime, queue_key: int) -> None:
    """Generate until the engine pauses or has no request left. The caller sends messages to `queue_key`."""
    assert runtime.engine is not None
    prepare_engine(runtime)
    runtime.engine.run(runtime.rank.message_queue(queue_key), runtime.weight_version)


def add_token_table(runtime: Runtime, table: TokenTable) -> None:
    """Give the samplers a tokenizer's table, which grammars then refer to by its key."""
    assert runtime.engine is not None
    if sampler := runtime.engine.runner.sampler:
        sampler.constraints.tables[table.key] = table


def is_compiled(runtime: Runtime, grammar: Grammar) -> bool:
    """Whether every sampler has compiled the grammar. Those that have not start to, in the background."""
    assert runtime.engine is not None
    is_compiling = False
    if sampler := runtime.engine.runner.sampler:
        compilation = sampler.constraints.tables[grammar.table].compile(grammar.text)
        is_compiling = not compilation.done()
    compiling_ranks = runtime.mesh.world.all_reduce(torch.tensor([float(is_compiling)]))
    return compiling_ranks.item() == 0


def release_cache(runtime: Runtime) -> None:
    if runtime.engine:
        with HeldSignals():  # even a second Ctrl-C must not leave the engine half cleared
            runtime.engine.release()
    if runtime.options.on_gpu:
        torch.cuda.empty_cache()
