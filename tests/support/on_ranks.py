"""What the tests send to the workers, which would otherwise import transformers with it."""

import dataclasses
import itertools
import pkgutil

import torch
import torch.nn.functional as F
from torch import optim

from parallel.layers import Product
from parallel.mesh import Layout
from parallel.placement import placed_weights


class Normalised(optim.Optimizer):
    """A user's class, whose update depends on all the tensors at once."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        largest = max(weight.grad.abs().max() for weight in group["params"])
        for weight in group["params"]:
            self.state[weight]["count"] = count = self.state[weight].get("count", 0) + 1
            weight -= group["lr"] / count * weight.grad / largest


def own_regions(runtime):
    with runtime.weights() as module:
        own = [
            (piece.forms[0], piece.view(holder.read(name)).clone())
            for holder, name, placement in placed_weights(module)
            for piece in placement.pieces
        ]
    return [pair for pairs in runtime.mesh.world.gather_objects(own) for pair in pairs]


def weighted(out, sample):
    loss = (out.logprobs * sample["weights"]).mean() - 0.1 * out.entropy.square().mean()
    return loss, {"samples": 1, "entropy": out.entropy.sum()}


def pairwise(outs, samples):
    better, worse = (out.values[-1] for out in outs)
    return -F.logsigmoid(better - worse - samples[0]["margin"]).sum()


def fails_backward(out, sample):
    loss = out.logprobs.exp()
    return loss.mul_(2).sum()


def plant(rank, victim, method_name, blow, clock):
    owner, _, name = method_name.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner), itertools.count()
    method = getattr(owner, name)

    def doomed(*args, **options):
        if next(calls) == 1:
            clock.touch()
            blow()
        return method(*args, **options)

    if rank.index == victim:
        setattr(owner, name, doomed)


def from_each_rank(rank, function):
    """What `function()` gives on each of four ranks."""
    return rank.mesh(Layout(2, 2), "cpu").world.gather_objects(function())


def holdings(runtime):
    module = runtime.module
    products = [part for part in module.modules() if isinstance(part, Product)]
    packed = [part.packed.nbytes for part in products]
    packed += [matrix.nbytes for part in products if part.derived for matrix in part.absorbed()]
    held = sum(packed) + sum(weight.nbytes for weight in module.parameters())
    return runtime.mesh.world.gather_objects((module.local, held))


def engine_holdings(runtime):
    """What each rank's engine holds: pages, snapshots, seats, requests, prompts and their stores."""
    engine = runtime.engine
    scheduler, runner = engine.scheduler, engine.runner
    pools = [manager.pool for manager in (scheduler.state.pages, scheduler.state.slots) if manager]
    held = (
        sum(pool.capacity - pool.available for pool in pools)
        + engine.limits.seats
        - len(scheduler.seats.free)
    )
    held += sum(map(len, (scheduler.unfinished, engine.dispatcher.replicas, runner.prompts, runner.stores)))
    return runtime.mesh.world.all_gather_objects(held)


def plan_ahead(runtime):
    """Make the engine plan each step before the last one's tokens are back, as it does on a GPU."""
    engine = runtime.engine
    engine.runner.limits = dataclasses.replace(engine.limits, lookahead=True)
    runtime.engine = type(engine)(runtime.rank, engine.runner)


def captured_steps(runtime):
    """Each rank's captured steps: their rows, whether they have axes and adapters, and their image pages."""
    return runtime.mesh.world.all_gather_objects(sorted(runtime.engine.runner.graphs.steps))


def slot_bytes(runtime):
    """What the slots of one sequence take on each rank."""
    blocks = runtime.engine.runner.storage.blocks.values()
    return runtime.mesh.world.all_gather_objects(
        sum(own.slots[0].nbytes for own in blocks if hasattr(own, "slots"))
    )


def always_draft(runtime):
    """Make drafts seem free, as they are not for a tiny model."""
    if drafter := runtime.engine.runner.drafter:
        drafter.costs = dataclasses.replace(drafter.costs, knee=10**6, extra=1e-3, step=0)
