"""A rank's share of an optimizer."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from parallel.communicator import Refusal
from zoo.training.schedule import Schedule
from zoo.training.shards import Part, Shards

# These treat each element alone, so they can run on shards. Any other class gets whole tensors.
_ELEMENT_WISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)
# These treat each tensor alone, so the ranks can deal the tensors out. Any other class runs on rank 0.
_TENSOR_WISE = (optim.Adafactor, optim.Muon)


@dataclass(frozen=True)
class ParameterGroup:
    """How the tensors `keys` are updated."""

    keys: Sequence[str]
    kind: type[optim.Optimizer]
    options: Mapping[str, Any]
    scheduler: Callable[[optim.Optimizer], Any] | None


class Status(NamedTuple):
    steps: int
    skipped: int
    skipped_in_a_row: int
    lr: float


class Updater:
    """A torch optimizer over the parts of a group's tensors that this rank owns."""

    def __init__(self, weight_group: ParameterGroup, shards: Shards) -> None:
        """Does not communicate."""
        self.weight_group, rank, size = weight_group, shards.world.rank, shards.world.size
        if self.in_place:
            parts = [part for key in weight_group.keys for part in shards.parts(key)]
        else:
            owners = size if weight_group.kind in _TENSOR_WISE else 1
            parts = [shards.whole(key, index % owners) for index, key in enumerate(weight_group.keys)]
        self.parts = [p for p in parts if p.owner == rank or any(shard.rank == rank for shard in p.shards)]

        def blank(shape: Sequence[int]) -> Tensor:
            return torch.zeros(shape, dtype=torch.float32, device=shards.device)

        owned = [part for part in self.parts if part.owner == rank]
        values = {part: blank(part.region.shape) if part.whole else shards.weight(part) for part in owned}
        self.weights = {part: nn.Parameter(value) for part, value in values.items() if value is not None}
        # A rank that owns nothing still follows the schedule, and torch refuses an empty list.
        weights = [*self.weights.values()] or [nn.Parameter(blank((1, 1)))]
        options = dict(weight_group.options)
        if weight_group.kind in (optim.Adam, optim.AdamW) and "foreach" not in options:
            options.setdefault("fused", all(weight.is_contiguous() for weight in weights))
        try:
            self.optimizer = weight_group.kind(weights, **options)
            if self.in_place:  # some options fail only in a step, which for these could not be undone
                trial = nn.Parameter(blank((1, 1)))
                trial.grad = blank((1, 1))
                weight_group.kind([trial], **options).step()
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise ValueError(
                f"{weight_group.kind.__name__} refused its weights or options: {error}"
            ) from None
        self.schedule = weight_group.scheduler and Schedule(weight_group.scheduler, self.optimizer)

    @property
    def in_place(self) -> bool:
        """Whether it updates the model's own memory, and not copies."""
        return self.weight_group.kind in _ELEMENT_WISE


class RankOptimizer:
    """Every rank makes the same calls."""

    def __init__(
        self, shards: Shards, weight_groups: Sequence[ParameterGroup], frozen: frozenset[str]
    ) -> None:
        self.shards, self.frozen = shards, frozen
        self.updaters = [Updater(weight_group, shards) for weight_group in weight_groups]
        self.schedules = [updater.schedule for updater in self.updaters if updater.schedule]
        self.steps = self.skipped = self.skipped_in_a_row = 0
        self.failure: str | None = None  # what a class raised within a step, with its state half changed

    def require_sound(self) -> None:
        if self.failure is not None:
            message = f"the optimizer is closed, since its class raised {self.failure} within a step"
            advice = "The weights are as before that step; make a new optimizer"
            raise Refusal(RuntimeError(f"{message}. {advice}"))

    def start_schedules(self) -> None:
        """Bring them to where they are after `steps`. Replaying them spares storing their objects."""
        for schedule in self.schedules:
            schedule.prepare(self.steps)
            schedule.apply()

    def prepare_step(self) -> None:
        """Must come before `step`. If it fails, nothing has changed."""
        with self.shards.world.together():
            for schedule in self.schedules:
                schedule.prepare(self.steps + 1)

    @property
    def status(self) -> Status:
        group = self.updaters[0].optimizer.param_groups[0]
        return Status(self.steps, self.skipped, self.skipped_in_a_row, float(group.get("lr") or 0))

    @property
    def state_bytes(self) -> int:
        states = (state for updater in self.updaters for state in updater.optimizer.state.values())
        return sum(value.nbytes for state in states for value in state.values() if isinstance(value, Tensor))

    @torch.no_grad()
    def step(self, max_norm: float, idle: Set[str]) -> float:
        """Update all but the `idle` weights, unless the gradients' norm, which is returned, is not finite."""
        shards = self.shards
        active: list[tuple[Part, Tensor | None]] = [
            (part, updater.weights.get(part))
            for updater in self.updaters
            for part in updater.parts
            if part.region.key not in idle
        ]
        # Whole tensors go one at a time, so that no second copy of them all is ever in flight.
        batches = [[pair] for pair in active if pair[0].whole] + [
            [pair for pair in active if not pair[0].whole]
        ]
        gradients = []
        for batch in batches:
            for (part, weight), gradient in zip(
                batch, shards.gradients([part for part, _ in batch]), strict=True
            ):
                value = shards.weight(part)
                if weight is not None and value is not None and gradient is not None:
                    weight.data = value  # FSDP2 may have moved it, and a whole tensor may have been updated
                    weight.grad = gradient
                    gradients.append(gradient)
        try:
            norm = math.sqrt(sum(shards.world.all_gather_objects(_square_sum(gradients))))
            if not math.isfinite(norm):
                self.skipped += 1
                self.skipped_in_a_row += 1
                return norm
            if (factor := max_norm / (norm + 1e-6)) < 1:
                for alike in _by_density(gradients):
                    torch._foreach_mul_(alike, factor)
            # A user's class may fail. It works on copies, so if it goes first, the weights stay as they are.
            self._update_copies()
            self._update(in_place=True)
        finally:
            for updater in self.updaters:
                updater.optimizer.zero_grad()
        for batch in batches:
            shards.spread(batch)
        self.steps += 1
        self.skipped_in_a_row = 0
        for schedule in self.schedules:
            schedule.apply()
        return norm

    def _update_copies(self) -> None:
        try:
            with self.shards.world.together():
                self._update(in_place=False)
        except Refusal as refusal:
            self.failure = repr(refusal.error)
            raise

    def _update(self, in_place: bool) -> None:
        for updater in self.updaters:
            if updater.weights and updater.in_place == in_place:
                with torch.device("cpu"):  # torch may put its step counts on the program's default device
                    updater.optimizer.step()


def _by_density(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """One tensor with gaps would make a GPU launch a kernel for each of a list."""
    kinds = ([tensor for tensor in tensors if tensor.is_contiguous() == dense] for dense in (True, False))
    return [alike for alike in kinds if alike]


def _square_sum(gradients: Sequence[Tensor]) -> float:
    if gradients and gradients[0].is_cuda:
        norms = [
            torch.stack([norm for alike in _by_density(gradients) for norm in torch._foreach_norm(alike)])
        ]
    else:
        # By rows, since a CPU's float32 loses digits over millions of terms. A GPU sums in a tree.
        norms = [torch.linalg.vector_norm(gradient, dim=-1) for gradient in gradients]
    return float(sum(each.double().square().sum() for each in norms))
