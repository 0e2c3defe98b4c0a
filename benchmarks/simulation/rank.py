"""Trains one simulated rank for two steps, and reports the second."""

import gc
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import zoo
from benchmarks.simulation.gpu import simulated_gpu
from benchmarks.simulation.ledger import Allocation, Ledger, block_of
from benchmarks.simulation.operations import Operations
from benchmarks.simulation.peers import Peers
from benchmarks.simulation.tensors import GPU, simulated_tensors, unsimulated
from loaders.tensors.sources import InMemory
from zoo.api.preparation import choose_layout, make_blueprint, make_rank_options, open_checkpoint
from zoo.client.weights.names import trained_keys_matching
from zoo.core.load_options import LoadOptions
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.plan import size_text
from zoo.rank import training
from zoo.rank.trainable import TrainableRuntime
from zoo.training.losses import Loss
from zoo.training.optimizer import ParameterGroup
from zoo.training.router_loss import default_weight, experts_per_token
from zoo.training.samples import MASKED, Group, Sample
from zoo.training.step import TrainingStep

KINDS = ("weights", "gradients", "optimizer", "gathered", "activations", "transients")
_FIRST_STEP_TOKENS = 64


@dataclass(frozen=True)
class Step:
    """Each replica runs `microbatches`. Each of those is one sample, of which every token is learnt."""

    microbatch_tokens: int = 4096
    microbatches: int = 1
    activation_checkpointing: bool = False


@dataclass(frozen=True)
class SimulatedRank:
    peak_bytes: int  # of the GPU's live tensors
    # What they are at that moment. "gathered" is FSDP2's whole weights and its buffers. "activations" were
    # made by a forward pass and outlived it. "transients" are the rest, with what checkpointing recomputes.
    by_kind: Mapping[str, int]
    by_site: Mapping[tuple[str, str], int]  # the same by kind and line of source, from the largest down
    host_bytes: int  # the peak of what the GPU has handed to the host
    sent_bytes: Mapping[str, int]  # during the step, by the mesh's first name for each group
    seconds: float  # of this process's CPU

    def __str__(self) -> str:
        def listed(sizes: Mapping[str, int]) -> str:
            return ", ".join(f"{name} {size_text(size)}" for name, size in sizes.items() if size) or "nothing"

        memory = f"{size_text(self.peak_bytes)} ({listed(self.by_kind)})"
        offloaded = f"; {size_text(self.host_bytes)} on the host" if self.host_bytes else ""
        return f"{memory}{offloaded}; sends {listed(self.sent_bytes)}"


def simulate(arch: Any, rank: int, step: Step, **options: Any) -> SimulatedRank:
    """What `rank` of `zoo.load(arch, trainable=True, **options)` would take to train with AdamW on GPUs."""
    blueprint, rank_options = _prepared(arch, options | {"trainable": True, "device": "cuda"})
    keys = sorted(trained_keys_matching(blueprint, {}, ""))
    first_step = _training_step(
        blueprint, replace(step, microbatch_tokens=_FIRST_STEP_TOKENS, microbatches=1)
    )
    second_step = _training_step(blueprint, step)
    start = time.process_time()

    peers = Peers(rank, blueprint.layout.size)
    operations = Operations(peers.communicate)
    gpu = operations.gpu
    with peers.joined(), simulated_gpu(), simulated_tensors(operations), _without_collection():
        runtime = _started_runtime(peers, blueprint, rank_options)
        gc.collect()
        _label_rest(gpu, "weights")
        # The first step only makes the optimizer's state.
        training.start_optimizer(
            runtime, [ParameterGroup(keys, torch.optim.AdamW, {}, None)], frozenset(), None
        )
        training.forward_backward(runtime, first_step)
        training.optimizer_step(runtime, max_norm=math.inf)
        gc.collect()
        _label_rest(gpu, "optimizer")

        gpu.start_peak()
        operations.host.start_peak()
        peers.sent_bytes.clear()
        with _labelling_activations(runtime.trainer.root, gpu):
            training.forward_backward(runtime, second_step)
        _label_gradients(runtime.module)
        training.optimizer_step(runtime, max_norm=1.0)

    by_kind = dict.fromkeys(KINDS, 0)
    by_site: Counter[tuple[str, str]] = Counter()
    for allocation in gpu.at_peak():
        by_kind[_kind_of(allocation)] += allocation.size
        by_site[_kind_of(allocation), allocation.site] += allocation.size
    return SimulatedRank(
        peak_bytes=gpu.peak_bytes,
        by_kind=by_kind,
        by_site=dict(by_site.most_common()),
        host_bytes=operations.host.peak_bytes,
        sent_bytes=dict(peers.sent_bytes),
        seconds=time.process_time() - start,
    )


def _prepared(arch: Any, arguments: dict[str, Any]) -> tuple[Blueprint, RankOptions]:
    """Unless `layers` gives the cut, it is the one that a load would choose."""
    if arguments.get("pp", 1) > 1 and "layers" not in arguments:
        arguments = arguments | {"layers": zoo.plan(arch, **arguments).layers}
    options = LoadOptions(arch, **arguments)
    blueprint = make_blueprint(options, open_checkpoint(options, config_only=True), choose_layout(options))
    if blueprint.lora or blueprint.is_quantized:
        raise ValueError("only the training of all weights is simulated, and not a LoRA or quantised weights")
    return blueprint, make_rank_options(options, blueprint)


def _started_runtime(peers: Any, blueprint: Blueprint, options: RankOptions) -> TrainableRuntime:
    runtime = TrainableRuntime(peers, blueprint, replace(options, devices=(str(GPU),) * len(options.devices)))
    with unsimulated():
        shapes = blueprint.inventory.usual_shapes
        stored = {
            key: torch.empty(shape, dtype=blueprint.dtype, device="meta") for key, shape in shapes.items()
        }
        source = InMemory(stored)
    runtime.load(source)
    # Generation takes its memory when it is first used, which a run that only trains never does.
    with patch.object(runtime, "_start_engine"):
        runtime.start()
    return runtime


def _training_step(blueprint: Blueprint, step: Step) -> TrainingStep:
    tokens = step.microbatch_tokens
    targets = torch.zeros(tokens, dtype=torch.int64)
    targets[-1] = MASKED
    group = Group("the sample", [Sample(blueprint.family.prompt([0] * tokens, {}), targets)])
    count = step.microbatches * blueprint.layout.dp
    chosen_experts = experts_per_token(blueprint)
    return TrainingStep(
        microbatches=[[group]] * step.microbatches,
        loss=Loss(function=None, targets=count * (tokens - 1), temperature=1.0, scale=1.0),
        backward=True,
        checkpointing=step.activation_checkpointing,
        dropout=0.0,
        seed=0,
        router_loss=default_weight(blueprint.family) if chosen_experts else 0.0,
        chosen_experts=chosen_experts,
    )


@contextmanager
def _without_collection() -> Iterator[None]:
    """A tensor in a reference cycle then counts to the step's end, and not until a moment that varies."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _label_rest(ledger: Ledger, kind: str) -> None:
    """Between calls, a rank holds only what lasts. So whatever is new since the last call is of one kind."""
    for allocation in ledger.live:
        allocation.kind = allocation.kind or kind


def _label_gradients(network: nn.Module) -> None:
    for weight in network.parameters():
        if weight.grad is not None:
            block_of(weight.grad).allocation.kind = "gradients"


@contextmanager
def _labelling_activations(root: nn.Module, ledger: Ledger) -> Iterator[None]:
    start = 0

    def before_forward(module: nn.Module, inputs: Any) -> None:
        nonlocal start
        start = ledger.clock

    def after_forward(module: nn.Module, inputs: Any, output: Tensor) -> None:
        for allocation in ledger.live:
            # The last allocation before the pass is its input, if it came from another stage.
            if allocation.born >= start and allocation.kind is None and not allocation.is_from_fsdp:
                allocation.kind = "activations"

    with (
        root.register_forward_pre_hook(before_forward, prepend=True),
        root.register_forward_hook(after_forward),
    ):
        yield


def _kind_of(allocation: Allocation) -> str:
    return allocation.kind or ("gathered" if allocation.is_from_fsdp else "transients")
