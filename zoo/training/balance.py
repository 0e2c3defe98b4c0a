"""The routers' auxiliary loss, which spreads tokens over the experts.

As in transformers, it is `experts * sum(chosen * probability)`, where both are each expert's mean over all
tokens and layers. `chosen` has no gradient, but needs the whole call: so a first forward pass counts it, and
then each stage can add its part of the gradient as each micro-batch goes by.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel.mesh import Mesh
from zoo.blocks import Router
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import Family, transformers_config
from zoo.training.gradient_injection import inject


def experts_per_token(blueprint: Blueprint) -> int:
    """0 if the model has no experts."""
    routers = (module for module in blueprint.whole.modules() if isinstance(module, Router))
    return next((router.chosen for router in routers), blueprint.family.config.get("num_experts_per_tok", 0))


def configured_weight(family: Family) -> float:
    if family.config.get("router_aux_loss_coef") is None:
        raise ValueError(
            f"the config of {family.architectures[0]} has no router_aux_loss_coef; give router_loss a number"
        )
    return family.config.number("router_aux_loss_coef")


def default_weight(family: Family) -> float:
    """The weight in transformers' own loss: the config's, if that asks for the routers' logits."""
    config = family.config
    if not config.flag("output_router_logits") or config.get("router_aux_loss_coef") is None:
        return 0.0
    # A family that has no such loss in transformers ignores a weight in its config.
    reference = transformers_config(config.get("model_type"))
    if reference is not None and not hasattr(reference(), "router_aux_loss_coef"):
        return 0.0
    return configured_weight(family)


class Balance:
    def __init__(self, top_k: int) -> None:
        self.top_k = top_k
        self.sums: list[Tensor] = []  # for each micro-batch: [times chosen, probability] by expert
        self.slope: Tensor | None = None  # the gradient of every token's probabilities, once known
        self.loss = 0.0
        self.factor = 1.0  # on its gradients

    def __call__(self, hidden: Tensor, logits: Sequence[Tensor]) -> Tensor:
        """Count a micro-batch's choices, or in the second pass, tie their gradients to `hidden`."""
        probabilities = torch.cat(list(logits)).float().softmax(-1)
        if self.slope is not None:
            gradient = (self.slope * self.factor).expand_as(probabilities)
            return inject(hidden, [probabilities], [gradient])
        chosen = probabilities.topk(self.top_k).indices.flatten().bincount(minlength=probabilities.shape[1])
        self.sums.append(torch.stack([chosen.double(), probabilities.double().sum(0)]).cpu())
        return hidden

    def settle(self, mesh: Mesh) -> None:
        """End the first pass, which gives the `loss`."""
        sums = [
            found for own in mesh.world.all_gather_objects([] if mesh.tp.rank else self.sums) for found in own
        ]
        if not sums:
            return
        chosen, probability = torch.stack(sums).sum(0)
        rows = chosen.sum() / self.top_k
        slope = len(chosen) * chosen / rows**2
        # Every tp rank adds this to its copy of the routers, and their gradients are summed.
        self.slope = (slope / mesh.tp.size).to(mesh.device, torch.float32)
        self.loss = float(slope @ probability)
