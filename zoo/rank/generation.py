"""The calls that reach a model's engine."""

import torch

from zoo.core.interrupts import HeldSignals
from zoo.engine.limits import SchedulerLimits
from zoo.engine.sampling.params import Grammar
from zoo.rank.captures import prepare_engine
from zoo.rank.runtime import Runtime
from zoo.text.grammars.token_table import TokenTable


def scheduler_limits(runtime: Runtime) -> SchedulerLimits:
    assert runtime.engine is not None
    return runtime.limits


def run_engine(runtime: Runtime, mailbox: int) -> None:
    assert runtime.engine is not None
    prepare_engine(runtime)
    runtime.engine.run(runtime.rank.message_queue(mailbox), runtime.weight_version)


def add_token_table(runtime: Runtime, table: TokenTable) -> None:
    assert runtime.engine is not None
    if sampler := runtime.engine.runner.sampler:
        sampler.constraints.tables[table.key] = table


def is_compiled(runtime: Runtime, grammar: Grammar) -> bool:
    """Whether every sampler has compiled it. Those that have not start to, while the engine runs on."""
    assert runtime.engine is not None
    sampler = runtime.engine.runner.sampler
    is_busy = sampler and not sampler.constraints.tables[grammar.table].compile(grammar.text).done()
    return not runtime.mesh.world.all_reduce(torch.tensor([float(bool(is_busy))])).item()


def release_cache(runtime: Runtime) -> None:
    if runtime.engine:
        with HeldSignals():  # a second Ctrl-C must not leave the cache's books half cleared
            runtime.engine.release()
    if runtime.options.on_gpu:
        torch.cuda.empty_cache()
