"""The settings of a router and of a gated activation, and what they mean in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.kernels.activations import FUNCTIONS, activation_name


@dataclass(frozen=True)
class Routing:
    """How logits become `chosen` experts and their weights.

    `score` is "softmax" or an activation. Only the `kept_groups` best of `groups` equal runs of experts are
    chosen from, where a group counts as much as its two best. If `normalize`, the weights are divided by
    their sum plus `eps`. They are then multiplied by `scale`.
    """

    chosen: int
    normalize: bool = True
    score: str = "softmax"
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
    eps: float = 1e-20

    def check(self, count: int) -> None:
        """Refuse settings that `count` experts cannot meet."""
        if count % self.groups:
            raise ValueError(f"{count} experts do not form {self.groups} equal groups")
        if self.kept_groups > self.groups:
            raise ValueError(f"a router cannot keep {self.kept_groups} of {self.groups} groups")
        if self.kept_groups < self.groups == count:
            raise ValueError(f"a group is ranked by its two best experts, but {count} groups have one each")
        allowed = count // self.groups * self.kept_groups
        if self.chosen > allowed:
            raise ValueError(f"a token cannot be routed to {self.chosen} of {allowed} experts")


def select_experts(
    logits: Tensor, routing: Routing, correction: Tensor | None, scales: Tensor | None, experts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `Kernels.select_experts`."""
    logits = logits.float()
    scores = logits.softmax(-1) if routing.score == "softmax" else FUNCTIONS[routing.score](logits)
    if experts is None:
        merits = scores.detach() if correction is None else scores.detach() + correction
        if routing.kept_groups < routing.groups:
            grouped = merits.unflatten(1, (routing.groups, -1))
            group_merits = grouped.topk(2).values.sum(-1)
            kept = group_merits.topk(routing.kept_groups).indices
            dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, kept, False)
            merits = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        experts = merits.topk(routing.chosen).indices
    weights = scores.gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.eps)
    if routing.scale != 1:
        weights = weights * routing.scale
    if scales is not None:
        weights = weights * scales.float()[experts]
    return weights, experts


@dataclass(frozen=True)
class Gate:
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + shift)`.

    `slope` makes SiLU `x * sigmoid(slope * x)`. If `interleaved`, gate and up are alternate columns, and
    otherwise the two halves.
    """

    activation: str = "silu"
    limit: float | None = None
    slope: float = 1.0
    shift: float = 0.0
    interleaved: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "activation", activation_name(self.activation))
        if self.slope != 1 and self.activation != "silu":
            raise ValueError(f"only silu takes a slope, not {self.activation}")

    @classmethod
    def of(cls, activation: "str | Gate") -> "Gate":
        return activation if isinstance(activation, Gate) else cls(activation)

    @property
    def is_plain(self) -> bool:
        return self.limit is None and self.slope == 1 and not self.shift and not self.interleaved

    def __call__(self, gate_up: Tensor) -> Tensor:
        wide = gate_up.float()
        gate, up = wide.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else wide.chunk(2, -1)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        active = FUNCTIONS[self.activation](gate) if self.slope == 1 else gate * (self.slope * gate).sigmoid()
        return (active * (up + self.shift)).to(gate_up.dtype)
