"""Runs the micro-batches of one call through the pipeline, forward and backward."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.communicator import Refusal
from zoo.core.adapters import NO_ADAPTER
from zoo.core.batch import Batch, Chunk
from zoo.training.accumulation import accumulating_gradients
from zoo.training.activation_checkpointing import checkpointed_layers
from zoo.training.expert_load import ExpertLoad
from zoo.training.gradient_check import require_equal_gradients
from zoo.training.gradient_injection import inject_gradients
from zoo.training.loss_scaling import with_loss_scaling
from zoo.training.losses import Loss, LossTotals
from zoo.training.router_loss import RouterLoss
from zoo.training.samples import Group, samples_of
from zoo.training.trainer import Trainer
from zoo.training.vision_weights import has_images


@dataclass(frozen=True)
class TrainingStep:
    """One call of `forward_backward` or `evaluate`, as every rank gets it."""

    microbatches: Sequence[Sequence[Group]]  # of all replicas, which take them in turn
    loss: Loss
    backward: bool
    checkpointing: bool
    dropout: float
    seed: int
    router_loss: float  # the weight of the routers' auxiliary loss
    chosen_experts: int = 0  # how many experts each token chooses, as the router loss counts them
    adapter: int = NO_ADAPTER


def run_step(trainer: Trainer, step: TrainingStep) -> LossTotals:
    """Compute the loss, and with `step.backward` accumulate its gradients. Every rank must call this."""
    router_loss = RouterLoss(step.chosen_experts) if step.router_loss else None
    with torch.inference_mode(False):
        if step.backward:
            totals = _forward_backward(trainer, step, router_loss)
        else:
            totals = _Pass(trainer, step, router_loss).run(backward=False)
            if router_loss is not None:
                router_loss.finish_counting(trainer.mesh)
    if router_loss is not None:
        totals.loss += step.router_loss * router_loss.value
        totals.metrics["router_loss"] = router_loss.value
    return totals


def _forward_backward(trainer: Trainer, step: TrainingStep, router_loss: RouterLoss | None) -> LossTotals:
    mesh = trainer.mesh
    if router_loss is not None:
        _Pass(trainer, step, router_loss, computes_loss=False).run(backward=False)
        router_loss.finish_counting(mesh)

    def backward(scale: float) -> LossTotals:
        if router_loss is not None:
            router_loss.gradient_scale = step.router_loss * scale
        scaled_step = replace(step, loss=replace(step.loss, scale=scale))
        return _Pass(trainer, scaled_step, router_loss).run(backward=True)

    # The gradients of earlier calls are set aside wherever this call could harm them. A user's loss function
    # may fail half-way, a new torch pipeline clears FSDP2's gradients, and loss scaling may repeat the pass.
    has_loss_function = step.loss.function is not None
    has_pipeline_and_fsdp = mesh.pp.size > 1 and mesh.dp.size > 1
    is_float16 = trainer.stage.dtype == torch.float16
    set_aside = has_loss_function or has_pipeline_and_fsdp or is_float16

    checkpointing = checkpointed_layers(trainer.network) if step.checkpointing else nullcontext()
    with accumulating_gradients(trainer, set_aside=set_aside), checkpointing:
        if is_float16:
            totals = with_loss_scaling(trainer, backward, step.loss.scale)
        else:
            totals = backward(step.loss.scale)
        require_equal_gradients(trainer)
        if any(has_images(groups) for groups in step.microbatches):
            trainer.has_seen_images = True
    return totals


class _Pass:
    """One pass over this replica's micro-batches. Unless it `computes_loss`, it stops before the head."""

    def __init__(
        self,
        trainer: Trainer,
        step: TrainingStep,
        router_loss: RouterLoss | None,
        *,
        computes_loss: bool = True,
    ) -> None:
        self.trainer = trainer
        self.mesh = trainer.mesh
        self.network = trainer.network
        self.step = step
        self.router_loss = router_loss
        self.computes_loss = computes_loss
        self.totals = LossTotals()
        self.expert_load = ExpertLoad(self.network)
        # Stages that share a GPU are joined by Gloo, which sends only tensors in the host's memory.
        self.pipeline_device = torch.device("cpu") if self.mesh.pp.is_staged else self.mesh.device

        self.microbatches = step.microbatches[self.mesh.dp.rank :: self.mesh.dp.size]
        # For each micro-batch: its documents, and the shapes of what this stage receives and sends.
        self.chunks: list[list[Chunk]] = []
        self.inbound_shapes: list[tuple[int, ...]] = []
        self.outbound_shapes: list[tuple[int, ...]] = []
        for groups in self.microbatches:
            self._add_microbatch(groups)

    def _add_microbatch(self, groups: Sequence[Group]) -> None:
        prompts = [sample.prompt for sample in samples_of(groups)]
        if not prompts:
            # An empty micro-batch still runs, to keep the ranks in step. Its one token counts for nothing.
            prompts = [self.trainer.family.prompt([0], {})]
        self.chunks.append([Chunk.whole(replace(prompt, adapter=self.step.adapter)) for prompt in prompts])
        token_count = sum(len(prompt.ids) for prompt in prompts)
        image_rows = sum(prompt.image_rows for prompt in prompts)
        self.inbound_shapes.append(self.network.inbound.shape(token_count, image_rows))
        self.outbound_shapes.append(self.network.outbound.shape(token_count, image_rows))

    def run(self, *, backward: bool) -> LossTotals:
        """Run all micro-batches, and return the totals of all replicas."""
        root = self.trainer.root
        uses_1f1b = backward and self.mesh.pp.size > 1
        root.run_microbatch = self._run_padded_microbatch if uses_1f1b else self._run_microbatch
        try:
            with torch.set_grad_enabled(backward):
                if uses_1f1b:
                    self._run_1f1b()
                else:
                    self._run_sequentially()
        finally:
            del root.run_microbatch
        if self.mesh.dp.size > 1:
            root.reshard()  # type: ignore[operator]
        totals = self._sum_over_replicas()
        if self.computes_loss and self.step.chosen_experts:
            totals.expert_load = self.expert_load.total(self.mesh)
        return totals

    def _run_sequentially(self) -> None:
        """Run one micro-batch after another. A backward pass is possible this way only with one stage."""
        stage = self.trainer.stage
        for index, chunks in enumerate(self.chunks):
            output = self.trainer.root(stage.receive(chunks), index=index)
            if not self.network.last:
                stage.send(output)
            elif output.requires_grad:
                output.backward()

    def _run_1f1b(self) -> None:
        """Run torch's pipeline schedule in which each stage alternates one forward and one backward pass."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        pp = self.mesh.pp
        microbatch_count = len(self.chunks)
        # torch's pipeline wants an input for the first stage and a target for the last. Our first stage reads
        # its own tokens and our last computes its own loss, so both get a placeholder for each micro-batch.
        placeholders = torch.zeros(microbatch_count, dtype=torch.float32, device=self.pipeline_device)
        example_input = placeholders[:1] if self.network.first else self._example(self.inbound_shapes)
        example_output = placeholders[:1] if self.network.last else self._example(self.outbound_shapes)
        stage = PipelineStage(
            self.trainer.root,
            stage_index=pp.rank,
            num_stages=pp.size,
            device=self.pipeline_device,
            input_args=example_input,
            output_args=example_output,
            group=pp.group,
        )
        schedule = Schedule1F1B(
            stage, microbatch_count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False
        )
        inputs = (placeholders,) if self.network.first else ()
        schedule.step(*inputs, index=torch.arange(microbatch_count), target=placeholders)

    def _example(self, shapes: Sequence[tuple[int, ...]]) -> Tensor:
        """A tensor with no memory, which tells torch's pipeline to carry the largest of `shapes`."""
        return torch.empty(max(shapes), dtype=self.trainer.stage.dtype, device="meta", requires_grad=True)

    def _run_padded_microbatch(self, padded_hidden: Tensor | None, index: int) -> Tensor:
        """`_run_microbatch` for torch's pipeline, which carries one shape for all micro-batches."""
        hidden = None
        if padded_hidden is not None and not self.network.first:
            row_count = self.inbound_shapes[index][0]
            hidden = padded_hidden[:row_count].to(self.mesh.device)
        output = self._run_microbatch(hidden, index)
        if self.network.last:
            output = output.repeat(1)  # the scalar loss takes the shape of one placeholder
        else:
            padding_rows = max(self.outbound_shapes)[0] - len(output)
            output = F.pad(output, (0, 0, 0, padding_rows))
        # The pipeline runs a backward pass from every output, even if all weights before it are frozen.
        return output.to(self.pipeline_device).requires_grad_()

    def _run_microbatch(self, hidden: Tensor | None, index: int) -> Tensor:
        """This stage's output for a micro-batch. On the last stage, that is the scalar to differentiate."""
        groups = self.microbatches[index]
        batch = self._make_batch(index)
        router_logits = []

        def take_router_logits(*_: object) -> None:
            # The batch's list is emptied after every layer. If it held tensors that have gradients, FSDP2
            # would hand the next layer a copy of it, and that layer's logits would be lost.
            while batch.router_logits:
                router_logits.append(batch.router_logits.pop())

        with self.expert_load.counting() if groups else nullcontext():
            hidden = self.network(batch, hidden, take_router_logits)
        take_router_logits()
        if self.router_loss is not None and groups and router_logits:
            hidden = self.router_loss(hidden, router_logits)
        if not self.network.last:
            return hidden
        if groups and self.computes_loss:
            return self.step.loss(self.network.head, hidden, groups, self.mesh.tp, self.totals)
        # Without a loss, a backward pass must still go through the stages, to keep the ranks in step.
        zero_loss = hidden.new_zeros((), dtype=torch.float32)
        return inject_gradients(zero_loss, [hidden], [torch.zeros_like(hidden)])

    def _make_batch(self, index: int) -> Batch:
        batch = Batch.pack(self.chunks[index], self.mesh.device)
        batch.router_logits = None if self.router_loss is None else []
        # The seed leaves out the tp rank, so that the tp ranks share their dropout masks.
        seed = hash((self.step.seed, self.trainer.passes, index, self.mesh.dp.rank, self.mesh.pp.rank))
        batch.dropout = self.step.dropout
        batch.dropout_seed = seed if self.step.backward else None
        if self.step.dropout:
            # torch's global generator is left to the program's own threads.
            batch.dropout_generator = torch.Generator(self.mesh.device).manual_seed(seed)
        return batch

    def _sum_over_replicas(self) -> LossTotals:
        """The totals of the whole call. If the loss function failed anywhere, all ranks raise its error."""
        layout = self.mesh.layout
        totals = LossTotals()
        for rank, rank_totals in enumerate(self.mesh.world.all_gather_objects(self.totals)):
            if rank_totals.failure is not None:
                raise Refusal(rank_totals.failure)
            totals.loss += rank_totals.loss
            for name, value in rank_totals.metrics.items():
                totals.metrics[name] += value
            replica = layout.coordinates(rank).dp
            for index, tensors in rank_totals.outputs.items():
                totals.outputs[replica, index] = tensors
        # A tensor with a value for each token has one element for a sample with one prediction, and was then
        # summed as a metric. If any sample's tensor of that name has another size, it is no metric.
        for tensors in totals.outputs.values():
            for name, tensor in tensors.items():
                if tensor.numel() != 1:
                    totals.metrics.pop(name, None)
        return totals
