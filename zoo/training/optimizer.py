"""A rank's share of an optimizer: torch optimizers over the parts of the weights that the rank owns."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from parallel.communicator import Refusal
from zoo.training import offload
from zoo.training.schedule import Schedule
from zoo.training.shards import Part, Shards

# These classes update each element on its own, so they can run on shards. Any other class gets whole tensors.
_ELEMENT_WISE = (
    optim.SGD,
    optim.ASGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.Adadelta,
    optim.Adagrad,
    optim.RMSprop,
    optim.Rprop,
)
# These classes update each tensor on its own, so the ranks can divide the whole tensors among themselves.
# A class that is in neither list gets all tensors on rank 0.
_TENSOR_WISE = (optim.Adafactor, optim.Muon)

# A part, and the parameter by which a torch optimizer updates it. Only the part's owner has the parameter.
_PartUpdate = tuple[Part, Tensor | None]


@dataclass(frozen=True)
class ParameterGroup:
    """The tensors `keys`, and the optimizer class, options and scheduler that update them."""

    keys: Sequence[str]
    kind: type[optim.Optimizer]
    options: Mapping[str, Any]
    scheduler: Callable[[optim.Optimizer], Any] | None


class Status(NamedTuple):
    """What the caller's optimizer object reports."""

    steps: int
    skipped: int
    skipped_in_a_row: int
    lr: float


class GroupOptimizer:
    """A torch optimizer over the parts of one group that this rank owns. Making one does not communicate.

    `weights` are those parts on the rank's device. They are also the optimizer's `parameters`, unless its
    state is offloaded, and parameters on the host stand for them.
    """

    def __init__(self, group: ParameterGroup, shards: Shards, offloads: bool) -> None:
        self.optimizer_class = group.kind
        self._device = shards.device
        self._is_offloaded = offloads and shards.device.type != "cpu"
        if self._is_offloaded and group.kind not in (*_ELEMENT_WISE, *_TENSOR_WISE):
            raise ValueError(
                f"offload=['optimizer'] steps a few weights at a time, but {group.kind.__name__} may need "
                "all at once; use one of torch.optim's own classes, or load without that offload"
            )
        self.parts = self._parts(group.keys, shards, offloads)
        self.weights: dict[Part, nn.Parameter] = {}
        for part in self.parts:
            if part.owner == shards.world.rank:
                # A whole tensor is gathered anew at every step, so it starts as zeros.
                value = self._zeros(part.region.shape) if part.is_whole else shards.weight(part)
                assert value is not None
                self.weights[part] = nn.Parameter(value)
        self.parameters = self.weights
        if self._is_offloaded:
            self.parameters = {part: offload.host_parameter(part.region.shape) for part in self.weights}
        self._options = dict(group.options)
        if group.kind in (optim.Adam, optim.AdamW) and "foreach" not in group.options:
            self._options.setdefault("fused", all(weight.is_contiguous() for weight in self.weights.values()))
        self.optimizer = self._make_optimizer()
        self.schedule = None if group.scheduler is None else Schedule(group.scheduler, self.optimizer)

    @property
    def is_in_place(self) -> bool:
        """Whether the optimizer updates the model's own memory, and not gathered copies."""
        return self.optimizer_class in _ELEMENT_WISE

    def step(self) -> None:
        with torch.device("cpu"):  # torch may put its step counts on the program's default device
            if self._is_offloaded:
                pairs = [(self.parameters[part], weight) for part, weight in self.weights.items()]
                offload.step_in_buckets(self.optimizer, partial(self.optimizer_class, **self._options), pairs)
            else:
                self.optimizer.step()

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def _parts(self, keys: Sequence[str], shards: Shards, offloads: bool) -> list[Part]:
        """The parts that involve this rank."""
        if self.is_in_place:
            # A rank on a CPU cuts its parts as the GPUs do, since it may hold copies of theirs.
            most_values = offload.OFFLOAD_BUCKET_VALUES if offloads else None
            return [part for key in keys for part in shards.parts(key, most_values)]
        parts = []
        for index, key in enumerate(keys):
            owner = shards.directory.rank_in_stage(key, index) if self.optimizer_class in _TENSOR_WISE else 0
            parts.append(shards.whole(key, owner))
        return [part for part in parts if part.shards]

    def _make_optimizer(self) -> optim.Optimizer:
        optimizer_class = self.optimizer_class
        options = self._options
        parameters = list(self.parameters.values())
        if not parameters:
            # A rank that owns nothing still follows the schedule, and torch refuses an empty list.
            parameters = [nn.Parameter(self._zeros((1, 1)))]
        try:
            optimizer = optimizer_class(parameters, **options)
            if self.is_in_place:
                # Some wrong options fail only within a step, and a step in place could not be undone.
                trial = nn.Parameter(self._zeros((1, 1)))
                trial.grad = self._zeros((1, 1))
                optimizer_class([trial], **options).step()
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise ValueError(f"{optimizer_class.__name__} refused its weights or options: {error}") from None
        return optimizer

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._device)


class RankOptimizer:
    """The optimizers of all parameter groups on one rank. All ranks must make the same calls."""

    def __init__(
        self, shards: Shards, groups: Sequence[ParameterGroup], frozen: frozenset[str], offloads: bool
    ) -> None:
        self.shards = shards
        self.frozen = frozen
        self.groups = [GroupOptimizer(group, shards, offloads) for group in groups]
        self.steps = 0
        self.skipped = 0
        self.skipped_in_a_row = 0
        self._schedules = [group.schedule for group in self.groups if group.schedule is not None]
        # What an optimizer class raised within a step, which may have left its state half changed.
        self._failure: str | None = None

    @property
    def status(self) -> Status:
        lr = self.groups[0].optimizer.param_groups[0].get("lr")
        return Status(self.steps, self.skipped, self.skipped_in_a_row, float(lr or 0))

    @property
    def state_bytes(self) -> int:
        """What the state takes of the rank's device."""
        total = 0
        for group in self.groups:
            for state in group.optimizer.state.values():
                tensors = [value for value in state.values() if isinstance(value, Tensor)]
                total += sum(
                    tensor.nbytes for tensor in tensors if tensor.device.type == self.shards.device.type
                )
        return total

    def require_sound(self) -> None:
        if self._failure is not None:
            message = f"the optimizer is closed, since its class raised {self._failure} within a step"
            advice = "The weights are as before that step; make a new optimizer"
            raise Refusal(RuntimeError(f"{message}. {advice}"))

    def start_schedules(self) -> None:
        """Replay the schedules up to `steps`, which spares a saved run from storing scheduler objects."""
        for schedule in self._schedules:
            schedule.prepare(self.steps)
            schedule.apply()

    def prepare_step(self) -> None:
        """Run the schedulers ahead of `step`, which must follow. If one fails, nothing has changed."""
        with self.shards.world.together():
            for schedule in self._schedules:
                schedule.prepare(self.steps + 1)

    @torch.no_grad()
    def step(self, max_norm: float, idle: Set[str]) -> float:
        """Update all weights but the `idle` ones, and return the norm of the gradients before clipping.

        The update is skipped if that norm is not finite.
        """
        batches = self._transfer_batches(idle)
        gradients = []
        for batch in batches:
            gradients += self._gather_on_owners(batch)
        try:
            norm = math.sqrt(self.shards.world.all_reduce_objects(_sum_of_squares(gradients), add))
            if not math.isfinite(norm):
                self.skipped += 1
                self.skipped_in_a_row += 1
                return norm
            _clip(gradients, norm, max_norm)
            # A user's optimizer class may fail. It works on gathered copies and goes first, so that the
            # model's weights are still unchanged if it does.
            self._update_gathered_copies()
            self._update(in_place=True)
        finally:
            for group in self.groups:
                group.zero_grad()
        for batch in batches:
            self.shards.scatter_weights(batch)
        self.steps += 1
        self.skipped_in_a_row = 0
        for schedule in self._schedules:
            schedule.apply()
        return norm

    def _transfer_batches(self, idle: Set[str]) -> list[list[_PartUpdate]]:
        """The parts to update, in the batches in which they move between the ranks.

        Whole tensors move one at a time, so that no second copy of them all is ever in flight. All other
        parts move together, in the last batch.
        """
        whole_batches: list[list[_PartUpdate]] = []
        sharded_batch: list[_PartUpdate] = []
        for group in self.groups:
            for part in group.parts:
                if part.region.key in idle:
                    continue
                update = (part, group.weights.get(part))
                if part.is_whole:
                    whole_batches.append([update])
                else:
                    sharded_batch.append(update)
        return [*whole_batches, sharded_batch]

    def _gather_on_owners(self, batch: Sequence[_PartUpdate]) -> list[Tensor]:
        """Give the owners' parameters their current weights and summed gradients. Returns those gradients."""
        gradients = self.shards.gradients([part for part, _ in batch])
        owned_gradients = []
        for (part, parameter), gradient in zip(batch, gradients, strict=True):
            weight = self.shards.weight(part)
            if parameter is None or weight is None or gradient is None:
                continue
            # A whole part has just been gathered, since a user may have set new weights.
            parameter.data = weight
            parameter.grad = gradient
            owned_gradients.append(gradient)
        return owned_gradients

    def _update_gathered_copies(self) -> None:
        try:
            with self.shards.world.together():
                self._update(in_place=False)
        except Refusal as refusal:
            self._failure = repr(refusal.error)
            raise

    def _update(self, *, in_place: bool) -> None:
        for group in self.groups:
            if group.weights and group.is_in_place == in_place:
                group.step()


def _clip(gradients: Sequence[Tensor], norm: float, max_norm: float) -> None:
    factor = max_norm / (norm + 1e-6)
    if factor < 1:
        for tensors in _split_by_contiguity(gradients):
            torch._foreach_mul_(tensors, factor)


def _sum_of_squares(gradients: Sequence[Tensor]) -> float:
    if gradients and gradients[0].is_cuda:
        tensor_norms: list[Tensor] = []
        for tensors in _split_by_contiguity(gradients):
            tensor_norms += torch._foreach_norm(tensors)
        return float(torch.stack(tensor_norms).double().square().sum())
    # A CPU's float32 sum loses digits over millions of terms, so it takes each row's norm. A GPU need not,
    # since it sums in a tree.
    row_norms = [torch.linalg.vector_norm(gradient, dim=-1) for gradient in gradients]
    return float(sum(norms.double().square().sum() for norms in row_norms))


def _split_by_contiguity(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Lists for torch's `_foreach` calls, which launch a kernel for every tensor if one of them has gaps."""
    contiguous = [tensor for tensor in tensors if tensor.is_contiguous()]
    strided = [tensor for tensor in tensors if not tensor.is_contiguous()]
    return [subset for subset in (contiguous, strided) if subset]
