"""Sending tokens to their experts, and summing what comes back."""

from dataclasses import replace

from torch import Tensor, nn

from parallel.collectives import as_term, copy_to_tp, gather_from_tp, reduce_from_tp, with_one_gradient_sum
from parallel.layers import Linear, StackedLinear, Summed, term_of
from parallel.partition import column_counts
from parallel.placement import set_partial
from zoo.blocks.experts.router import Router
from zoo.blocks.experts.weights import ExpertWeights
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch
from zoo.kernels.routing import Routing

_SIGMOID = Routing(1, normalize=False, score="sigmoid")


class ComposedExperts(Summed):
    """The sum of each token's experts, weighted by the router, plus the block `shared`.

    `router(x, batch)` gives weights and int64 experts, both `[tokens, chosen]`. It is shown `router_input` if
    a call gives one. Every rank runs all of it, so its weights must be whole. `latent` is a pair of layers
    into and out of the narrower space that the routed experts work in.
    """

    def __init__(
        self,
        at: Scope,
        router: nn.Module,
        weights: nn.Module,
        shared: nn.Module | None = None,
        *,
        latent: tuple[Linear, Linear] | None = None,
    ) -> None:
        super().__init__()
        for part in router.modules():
            if isinstance(part, StackedLinear | Summed):
                raise ValueError(
                    f"the router of {at.key} has a {type(part).__name__}, which is split over tp"
                )
        if at.ep.size > 1 and not any(isinstance(part, ExpertWeights) for part in weights.modules()):
            raise ValueError(
                f"expert_parallel={at.ep.size} cannot divide the {type(weights).__name__} of {at.key}, "
                "which has no ExpertWeights"
            )
        set_partial(router, True)  # each rank's copy sees only that rank's part of the experts' outputs
        self.kernels = at.kernels
        self.tp = at.tp
        self.router = router
        self.weights = weights
        self.shared = shared
        self.into = latent[0] if latent else None
        self.out_of = latent[1] if latent else None
        self.is_exact = at.splits_exactly
        if self.into:
            set_partial(self.into, True)
        if self.out_of and not self.is_exact:
            self.out_of.placements["weight"] = replace(self.out_of.placements["weight"], partial=True)

    def forward(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        if not self.is_exact:
            return reduce_from_tp(self.term(x, batch, router_input), self.tp)
        # With exact sums, each rank computes some output columns whole, so they are gathered and not added.
        x = with_one_gradient_sum(x, self.tp)
        sizes = column_counts(self.weights.width, self.tp.size)
        routed = gather_from_tp(self._routed(x, batch, router_input), self.tp, sizes)
        if self.out_of is not None:
            routed = self.out_of(routed)
        if self.shared is None:
            return routed
        return self.kernels.add(routed, self.shared(x, batch))

    def term(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        if self.is_exact:
            return as_term(self(x, batch, router_input), self.tp)
        x = with_one_gradient_sum(x, self.tp)
        routed = self._routed(x, batch, router_input)
        if self.out_of is not None:  # this layer is linear, so it may come before the sum over the ranks
            bias = None if self.out_of.bias is None else as_term(self.out_of.bias, self.tp).to(x.dtype)
            routed = self.out_of.matrix.product(routed, bias)
        if self.shared is None:
            return routed
        return self.kernels.add(routed, term_of(self.shared, self.tp, x, batch))

    def _routed(self, x: Tensor, batch: Batch, router_input: Tensor | None) -> Tensor:
        x = copy_to_tp(x, self.tp)
        router_input = x if router_input is None else copy_to_tp(router_input, self.tp)
        weights, experts = self.router(router_input, batch)
        if self.into is not None:
            x = self.into(x)
        if isinstance(self.weights, ExpertWeights) and self.weights.sums_choices:
            return self.weights(x, experts, weights.float())
        return self.kernels.combine(self.weights(x, experts), weights.float())


def mixtures(model: nn.Module) -> list[ComposedExperts]:
    return [module for module in model.modules() if isinstance(module, ComposedExperts)]


class SigmoidScaled(Summed):
    """`block`, times the sigmoid of the layer of one output that is stored at `at`."""

    def __init__(self, at: Scope, width: int, block: nn.Module) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.tp = at.tp
        self.block = block
        self.gate = Linear(at, width, 1)
        set_partial(self.gate, True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return reduce_from_tp(self.term(with_one_gradient_sum(x, self.tp), batch), self.tp)

    def term(self, x: Tensor, batch: Batch) -> Tensor:
        logit = self.gate(copy_to_tp(x, self.tp))
        weight, _ = self.kernels.select_experts(logit, _SIGMOID)  # as if the block were the only expert
        term = term_of(self.block, self.tp, x, batch)
        return self.kernels.combine(term[:, None], weight)


class Experts(ComposedExperts):
    """Each token goes through `chosen` of `count` experts.

    `keys` name an expert's gate, up and down layers under `experts.N`. The stacked `experts.gate_up_proj` and
    `experts.down_proj` of transformers 5 are read as well.
    """

    def __init__(
        self,
        at: Scope,
        width: int,
        inner: int,
        activation: str,
        *,
        count: int,
        chosen: int,
        normalize: bool = True,
        keys: tuple[str, str, str] | None = ("gate_proj", "up_proj", "down_proj"),
        shared: nn.Module | None = None,
    ) -> None:
        router = Router(at / "gate", width, count=count, chosen=chosen, normalize=normalize)
        weights = ExpertWeights(at / "experts", width, inner, activation, count=count, keys=keys)
        super().__init__(at, router, weights, shared)
