"""Experts that are chosen by the token alone."""

from dataclasses import replace

from torch import Tensor, nn

from zoo.blocks.experts.router import Router
from zoo.blocks.scope import Scope
from zoo.blocks.weight import Weight
from zoo.core.batch import Batch


class HashRouter(nn.Module):
    """Looks each token's experts up in the integers stored at `at`. `router` only weighs them."""

    def __init__(self, at: Scope, vocabulary: int, router: Router) -> None:
        super().__init__()
        self.router = router
        self.count = router.count
        self.table = Weight(at.in_float32(), "", vocabulary, router.chosen, trained=False)
        placements = self.table.placements
        placements["weight"] = replace(placements["weight"], indices_below=router.count)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        experts = self.table().index_select(0, batch.ids).long()
        return self.router(x, replace(batch, router_logits=None), experts)  # no loss could balance a table
