"""The training step that a plan is made for."""

from dataclasses import dataclass
from math import ceil

from parallel.mesh import Layout

_TOKENS_FOR_A_RANK = 2**14
_LARGE_BATCH_TOKENS = 2**22


@dataclass(frozen=True)
class Step:
    """The defaults are those of `forward_backward`."""

    microbatch_tokens: int = 4096  # before the cp ranks divide them
    checkpointing: bool = False
    batch_tokens: int | None = None  # of all micro-batches of all replicas

    def tokens(self, rank_count: int) -> int:
        """The `batch_tokens`, or if they are left open, a usual number for a job of that many ranks.

        Long samples make a step larger, so that each rank has one, but not beyond a size that is usual.
        """
        if self.batch_tokens:
            return self.batch_tokens
        one_for_each_rank = min(rank_count * self.microbatch_tokens, _LARGE_BATCH_TOKENS)
        return max(rank_count * _TOKENS_FOR_A_RANK, one_for_each_rank, self.microbatch_tokens)

    def microbatches(self, layout: Layout) -> int:
        """How many each of the dp replicas runs."""
        return ceil(self.tokens(layout.size) / (self.microbatch_tokens * layout.dp))

    def rank_tokens(self, layout: Layout) -> int:
        """How many of a micro-batch's tokens a cp rank has."""
        return ceil(self.microbatch_tokens / layout.cp)
