"""A plan: what each rank of a layout would hold."""

from dataclasses import dataclass, replace

from parallel.mesh import Layout
from zoo.planning.memory import CACHE_SHARE, WorkingMemory


@dataclass(frozen=True)
class RankPlan:
    layers: range
    heads: range
    kv_heads: range
    weight_bytes: int  # the inference form, and the master weights too if trainable
    state_bytes: int  # gradients and AdamW's state, if trainable
    token_bytes: int  # what one token takes in the KV cache, while every layer still sees it
    sequence_bytes: int = 0  # the slots and windows of latents of one sequence, whatever its length
    image_row_bytes: int = 0  # what one row of an image's states takes in the cache, if layers attend to them
    working: WorkingMemory = WorkingMemory()

    @property
    def held_bytes(self) -> int:
        """What the rank keeps between calls, besides its cache."""
        return self.weight_bytes + self.state_bytes

    @property
    def needed_bytes(self) -> int:
        """What the rank needs during a call, besides its cache."""
        return self.held_bytes + self.working.total

    def cache_tokens(self, memory: int) -> int:
        cache_bytes = int(max(memory - self.needed_bytes, 0) * CACHE_SHARE)
        return cache_bytes // max(self.token_bytes, 1)


@dataclass(frozen=True)
class Plan:
    tp: int
    pp: int
    dp: int
    ranks: list[RankPlan]  # numbered as in a `Layout`

    @property
    def name(self) -> str:
        return f"tp={self.tp} pp={self.pp} dp={self.dp}"

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.pp, self.dp)

    @property
    def peak_bytes(self) -> int:
        """What the fullest rank needs before its cache."""
        return max(rank.needed_bytes for rank in self.ranks)

    def cache_tokens(self, memory: int) -> int:
        """How many tokens one replica would cache if each rank had `memory`."""
        return min(rank.cache_tokens(memory) for rank in self.ranks)

    def at_rest(self) -> "Plan":
        """This plan with no working memory."""
        return replace(self, ranks=[replace(rank, working=WorkingMemory()) for rank in self.ranks])


def size_text(size: float) -> str:
    """A number of bytes for people to read, such as "1.5 GB"."""
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"
