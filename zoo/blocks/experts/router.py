"""Choosing each token's experts."""

from torch import Tensor, nn

from parallel.layers import Linear
from zoo.blocks.scope import Scope
from zoo.blocks.weight import Weight
from zoo.core.batch import Batch
from zoo.core.config import Config
from zoo.kernels.activations import activation_name
from zoo.kernels.routing import Routing


class Router(nn.Module):
    """The `chosen` best of `count` experts, by the scores of the layer stored at `at`.

    `normalize`, `score`, `groups`, `kept_groups`, `scale` and `eps` are those of `Routing`. `bias` is the
    layer's own. `correction` and `expert_scales` are the keys of tensors with a value for each expert: the
    first is added to the scores for the choice alone, and the second multiplies the final weights.
    """

    def __init__(
        self,
        at: Scope,
        width: int,
        *,
        count: int,
        chosen: int,
        normalize: bool = True,
        score: str = "softmax",
        groups: int = 1,
        kept_groups: int = 1,
        scale: float = 1.0,
        eps: float = 1e-20,
        bias: bool = False,
        correction: Scope | None = None,
        expert_scales: Scope | None = None,
    ) -> None:
        super().__init__()
        if score != "softmax":
            score = activation_name(score)
        self.routing = Routing(chosen, normalize, score, groups, kept_groups, scale, eps)
        self.routing.check(count)
        self.kernels = at.kernels
        self.count = count
        self.chosen = chosen
        self.normalize = normalize
        self.linear = Linear(at, width, count, bias)
        # Corrections are large beside the gaps between scores, so 16 bits would change the choice.
        self.correction = Weight(correction.in_float32(), "", count, trained=False) if correction else None
        self.expert_scales = Weight(expert_scales, "", count) if expert_scales else None

    def forward(self, x: Tensor, batch: Batch, experts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Float32 weights and int64 experts, both `[tokens, chosen]`. Given `experts`, it weighs those."""
        if self.linear.at.precise:
            x = self.kernels.to_float32(x)
        logits = self.linear(x)
        if batch.router_logits is not None and experts is None:
            batch.router_logits.append(logits)
        correction = self.correction() if self.correction else None
        scales = self.expert_scales() if self.expert_scales else None
        return self.kernels.select_experts(logits, self.routing, correction, scales, experts)


def grouped_router(at: Scope, config: Config) -> Router:
    """DeepSeek V3's router, which many families share: a sigmoid in float32, a correction, and groups."""
    return Router(
        at.in_float32(),
        config.size("hidden_size"),
        count=config.size("n_routed_experts"),
        chosen=config.size("num_experts_per_tok"),
        normalize=config.flag("norm_topk_prob"),
        score="sigmoid",
        groups=config.size("n_group", 1),
        kept_groups=config.size("topk_group", 1),
        scale=config.number("routed_scaling_factor"),
        correction=at / "e_score_correction_bias",
    )
