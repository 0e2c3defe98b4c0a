"""Gemma's experts, which stand beside a dense MLP."""

from torch import Tensor, nn

from zoo.blocks.experts.mixture import ComposedExperts
from zoo.blocks.experts.router import Router
from zoo.blocks.experts.weights import ExpertWeights
from zoo.blocks.norms import RMSNorm
from zoo.blocks.scope import Scope
from zoo.blocks.weight import Weight
from zoo.core.batch import Batch
from zoo.core.config import Config


class ScaledRouter(nn.Module):
    """A softmax router that norms its own input, and has a learned factor for each expert's weight."""

    def __init__(self, at: Scope, width: int, eps: float, *, count: int, chosen: int) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.eps = eps
        self.factor = width**-0.5
        self.scale = Weight(at, "scale", width)
        self.router = Router(
            at / "proj", width, count=count, chosen=chosen, expert_scales=at / "per_expert_scale"
        )

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        normed = self.kernels.rms_norm(x, self.scale(), self.eps)
        return self.router(self.kernels.scale(normed, self.factor), batch)


class ExpertsBesideMLP(nn.Module):
    """The sum of `mlp` and the experts of the layer at `at`.

    Each has a norm before and after it, so the two cannot share an all-reduce.
    """

    def __init__(self, at: Scope, config: Config, mlp: nn.Module) -> None:
        super().__init__()
        width = config.size("hidden_size")
        eps = config.number("rms_norm_eps")
        count = config.size("num_experts")
        inner = config.size("moe_intermediate_size")
        activation = config.text("hidden_activation")
        router = ScaledRouter(at / "router", width, eps, count=count, chosen=config.size("top_k_experts"))
        weights = ExpertWeights(at / "experts", width, inner, activation, count=count, keys=None)
        self.kernels = at.kernels
        self.mlp = mlp
        self.experts = ComposedExperts(at, router, weights)
        self.before_mlp = RMSNorm(at / "pre_feedforward_layernorm", width, eps)
        self.after_mlp = RMSNorm(at / "post_feedforward_layernorm_1", width, eps)
        self.before_experts = RMSNorm(at / "pre_feedforward_layernorm_2", width, eps)
        self.after_experts = RMSNorm(at / "post_feedforward_layernorm_2", width, eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        dense = self.after_mlp(self.mlp(self.before_mlp(x), batch))
        routed = self.after_experts(self.experts(self.before_experts(x), batch, router_input=x))
        return self.kernels.add(dense, routed)
