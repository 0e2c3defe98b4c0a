"""A call's micro-batches through the pipeline, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.communicator import Refusal
from zoo.core.adapters import NO_ADAPTER, AdapterChoice
from zoo.core.batch import Batch, Chunk
from zoo.definition.network import Network
from zoo.training.accumulation import accumulating, with_loss_scaling
from zoo.training.balance import Balance
from zoo.training.expert_load import ExpertLoad
from zoo.training.gradient_check import require_equal_gradients
from zoo.training.gradient_injection import inject
from zoo.training.losses import Loss, LossTotals
from zoo.training.samples import Group
from zoo.training.trainer import Trainer
from zoo.training.vision_weights import have_images


@dataclass(frozen=True)
class TrainingStep:
    microbatches: Sequence[Sequence[Group]]  # of all replicas
    loss: Loss
    backward: bool
    checkpointing: bool
    dropout: float
    seed: int
    router_loss: float
    chosen_experts: int = 0  # by each token, as the router's loss counts them
    adapter: int = NO_ADAPTER


def run_step(trainer: Trainer, step: TrainingStep) -> LossTotals:
    balance = Balance(step.chosen_experts) if step.router_loss else None
    with torch.inference_mode(False):
        if step.backward:
            totals = _forward_backward(trainer, step, balance)
        else:
            totals = _Pass(trainer, step, balance, scored=True).run(backward=False)
            if balance:
                balance.settle(trainer.mesh)
    if balance:
        totals.loss += step.router_loss * balance.loss
        totals.metrics["router_loss"] = balance.loss
    return totals


def _forward_backward(trainer: Trainer, step: TrainingStep, balance: Balance | None) -> LossTotals:
    def backward(scale: float) -> LossTotals:
        if balance:
            balance.factor = step.router_loss * scale
        scaled = replace(step, loss=replace(step.loss, scale=scale))
        return _Pass(trainer, scaled, balance, scored=True).run(backward=True)

    is_float16 = trainer.stage.dtype == torch.float16
    # The caller's function may fail half-way, and a new torch pipeline clears FSDP2's gradients.
    at_risk = step.loss.function is not None or min(trainer.mesh.pp.size, trainer.mesh.dp.size) > 1
    if balance:
        _Pass(trainer, step, balance, scored=False).run(backward=False)
        balance.settle(trainer.mesh)
    recomputing = _recomputed(trainer.network) if step.checkpointing else nullcontext()
    with accumulating(trainer, apart=at_risk or is_float16), recomputing:
        if is_float16:
            totals = with_loss_scaling(trainer, backward, step.loss.scale)
        else:
            totals = backward(step.loss.scale)
        require_equal_gradients(trainer)
        trainer.has_seen_images |= any(map(have_images, step.microbatches))
    return totals


class _Pass:
    """This replica's micro-batches, once. Unless it is `scored`, it stops before the head."""

    def __init__(self, trainer: Trainer, step: TrainingStep, balance: Balance | None, scored: bool) -> None:
        self.trainer, self.step, self.balance, self.scored = trainer, step, balance, scored
        self.mesh, self.network = trainer.mesh, trainer.network
        self.groups = step.microbatches[self.mesh.dp.rank :: self.mesh.dp.size]
        # An empty micro-batch still runs, on one token that counts for nothing, to keep the ranks in step.
        filler = [trainer.family.prompt([0], {})]
        prompts = [[s.prompt for group in groups for s in group.samples] or filler for groups in self.groups]
        self.chunks = [
            [Chunk.whole(replace(prompt, adapter=step.adapter)) for prompt in own] for own in prompts
        ]
        sizes = [(sum(len(p.ids) for p in own), sum(p.image_rows for p in own)) for own in prompts]
        self.inbound = [self.network.inbound.shape(*size) for size in sizes]
        self.outbound = [self.network.outbound.shape(*size) for size in sizes]
        self.totals, self.load = LossTotals(), ExpertLoad(self.network)
        # Where the pipeline's tensors are. Stages that share a GPU have Gloo, which sends only the host's.
        self.carrier = torch.device("cpu") if self.mesh.pp.is_staged else self.mesh.device

    def run(self, backward: bool) -> LossTotals:
        root, pipelined = self.trainer.root, backward and self.mesh.pp.size > 1
        root.work = self._padded if pipelined else self._work
        try:
            with torch.set_grad_enabled(backward):
                self._one_forward_one_backward() if pipelined else self._in_turn()
        finally:
            del root.work
        if self.mesh.dp.size > 1:
            root.reshard()  # type: ignore[operator]
        totals = self._total()
        if self.scored and self.step.chosen_experts:
            totals.expert_load = self.load.total(self.mesh)
        return totals

    def _in_turn(self) -> None:
        stage = self.trainer.stage
        for index, chunks in enumerate(self.chunks):
            output = self.trainer.root(stage.receive(chunks), index=index)
            if not self.network.last:
                stage.send(output)
            elif output.requires_grad:
                output.backward()

    def _one_forward_one_backward(self) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        pp, device, stage, count = self.mesh.pp, self.carrier, self.trainer.stage, len(self.chunks)
        inbound, outbound = (
            torch.empty(max(shapes), dtype=stage.dtype, device="meta", requires_grad=True)
            for shapes in (self.inbound, self.outbound)
        )
        # The first stage reads its tokens, and the last makes its own loss: torch gets a number at each end.
        ends = torch.zeros(count, dtype=torch.float32, device=device)
        shapes = (ends[:1] if self.network.first else inbound, ends[:1] if self.network.last else outbound)
        own = PipelineStage(self.trainer.root, pp.rank, pp.size, device, *shapes, group=pp.group)
        schedule = Schedule1F1B(own, count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        schedule.step(*[ends] * self.network.first, index=torch.arange(count), target=ends)

    def _padded(self, hidden: Tensor | None, index: int) -> Tensor:
        """The work on a micro-batch, between tensors of the one shape that torch's pipeline carries."""
        given = None if hidden is None or self.network.first else hidden[: self.inbound[index][0]]
        output = self._work(None if given is None else given.to(self.mesh.device), index)
        output = (
            output.repeat(1)
            if self.network.last
            else F.pad(output, (0, 0, 0, max(self.outbound)[0] - len(output)))
        )
        return output.to(self.carrier).requires_grad_()  # even where all that came before is frozen

    def _work(self, hidden: Tensor | None, index: int) -> Tensor:
        groups, logits = self.groups[index], []
        batch = Batch.pack(self.chunks[index], self.mesh.device)
        batch.dropout, batch.router_logits = self.step.dropout, [] if self.balance else None
        place = (self.step.seed, self.trainer.passes, index, self.mesh.dp.rank, self.mesh.pp.rank)
        batch.dropout_seed = hash(place) if self.step.backward else None
        if self.step.dropout:
            # The tp ranks share their masks, and torch's own generator is left to the program's threads.
            batch.dropout_generator = torch.Generator(self.mesh.device).manual_seed(hash(place))

        def take_logits(*_: object) -> None:
            # After every layer, for FSDP2 would hand the next one a copy of a list that has gradients.
            while batch.router_logits:
                logits.append(batch.router_logits.pop())

        with self.load.counting() if groups else nullcontext():
            hidden = self.network(batch, hidden, take_logits)
        take_logits()
        if self.balance and groups and logits:
            hidden = self.balance(hidden, logits)
        if not self.network.last:
            return hidden
        if groups and self.scored:
            return self.step.loss(self.network.head, hidden, groups, self.mesh.tp, self.totals)
        return inject(hidden.new_zeros((), dtype=torch.float32), [hidden], [torch.zeros_like(hidden)])

    def _total(self) -> LossTotals:
        total = LossTotals()
        for rank, totals in enumerate(self.mesh.world.all_gather_objects(self.totals)):
            if totals.failure is not None:
                raise Refusal(totals.failure)
            total.loss += totals.loss
            for name, value in totals.metrics.items():
                total.metrics[name] += value
            replica = self.mesh.layout.coordinates(rank).dp
            total.outputs |= {(replica, index): tensors for index, tensors in totals.outputs.items()}
        for tensors in total.outputs.values():  # a sample of one prediction must not make a metric of these
            for name in (name for name, value in tensors.items() if value.numel() != 1):
                total.metrics.pop(name, None)
        return total


@contextmanager
def _recomputed(network: Network) -> Iterator[None]:
    """Have each layer keep only its input, and run again in the backward pass."""
    layers = [network.layers[index] for index in network.local]
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward, network.adapters)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _checkpointed(
    forward: Callable[[Tensor, Batch], Tensor], adapters: AdapterChoice, x: Tensor, batch: Batch
) -> Tensor:
    from torch.utils.checkpoint import checkpoint

    found = dict(batch.bundle.tensors)
    generator = batch.dropout_generator
    random_state = None if generator is None else generator.get_state()

    def run(x: Tensor) -> Tensor:
        batch.bundle.tensors = dict(found)  # by the second run, later layers may have replaced some
        adapters.follow(batch)
        if generator is not None and random_state is not None:
            generator.set_state(random_state)
        return forward(x, batch)

    return checkpoint(run, x, use_reentrant=False)
