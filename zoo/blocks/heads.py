"""What the last stage makes of the final hidden states."""

from torch import Tensor, nn

from parallel.layers import Linear, VocabularyTable
from zoo.blocks.scope import Scope


class LanguageHead(nn.Module):
    """Float32 logits: `soft_cap(scale * hidden @ table.T)`."""

    def __init__(
        self, at: Scope, table: VocabularyTable, *, scale: float = 1.0, soft_cap: float | None = None
    ) -> None:
        super().__init__()
        self.kernels, self.table, self.scale, self.soft_cap = at.kernels, table, scale, soft_cap

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.table.logits(hidden)
        if self.scale != 1:
            logits = self.kernels.scale(logits, self.scale)
        return self.kernels.soft_cap(logits, self.soft_cap) if self.soft_cap else logits


class ValueHead(nn.Module):
    """Float32 `[tokens, labels]`. A whole prompt's score is that of its token at `scored`."""

    def __init__(
        self,
        at: Scope,
        width: int,
        labels: int,
        bias: bool,
        *,
        before: nn.Module | None = None,
        scored: int = -1,
    ) -> None:
        super().__init__()
        self.before, self.scored = before, scored
        self.linear = Linear(at, width, labels, bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden if self.before is None else self.before(hidden), precise=True)
