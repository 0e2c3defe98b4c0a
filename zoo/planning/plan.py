"""A plan: what each rank of a layout would hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from parallel.mesh import Layout
from zoo.planning.memory import CACHE_SHARE, WorkingMemory


@dataclass(frozen=True)
class RankPlan:
    ranges: tuple[range, ...]  # of layers: one, or two under a schedule that interleaves
    heads: range
    kv_heads: range
    weight_bytes: int  # the inference form, and the master weights too if trainable
    state_bytes: int  # gradients and AdamW's state, if trainable
    token_bytes: int  # what one token takes in the KV cache, while every layer still sees it
    sequence_bytes: int  # the slots and windows of latents of one sequence, whatever its length
    image_row_bytes: int  # what one row of an image's states takes in the cache, if layers attend to them
    longest_sequence_bytes: int  # the cache that one sequence of `max_length` needs
    working: WorkingMemory
    # These are the rank's options. A size that the caller did not give is None.
    device: str
    memory: int | None
    cache_bytes: int | None

    @property
    def layers(self) -> Sequence[int]:
        """The numbers of its layers, as a `range` if it has only one."""
        if len(self.ranges) == 1:
            return self.ranges[0]
        return tuple(layer for layers in self.ranges for layer in layers)

    @property
    def held_bytes(self) -> int:
        """What the rank keeps between calls, besides its cache."""
        return self.weight_bytes + self.state_bytes

    @property
    def needed_bytes(self) -> int:
        """What the rank needs during a call, besides its cache."""
        return self.held_bytes + self.working.total

    @property
    def least_bytes(self) -> int:
        """What it needs however small the calls are. Only this is a reason to refuse a load."""
        return self.held_bytes + self.working.gathered + (self.cache_bytes or 0)

    @property
    def spare_bytes(self) -> int:
        """What a call leaves of its `memory`, besides any given `cache_bytes`. This may be negative."""
        return self._memory(None) - self.needed_bytes - (self.cache_bytes or 0)

    def cache_tokens(self, memory: int | None = None) -> int:
        """How many tokens it would cache if it had `memory`, by default its own."""
        room = max(self._memory(memory) - self.needed_bytes, 0)
        cache_bytes = min(self.cache_bytes, room) if self.cache_bytes else int(room * CACHE_SHARE)
        return cache_bytes // max(self.token_bytes, 1)

    def _memory(self, memory: int | None) -> int:
        if memory is not None:
            return memory
        if self.memory is None:
            raise ValueError("this plan was made without memory=, so it does not know what is left of it")
        return self.memory


@dataclass(frozen=True)
class Plan:
    layout: Layout  # with its cut of the layers
    ranks: list[RankPlan]  # numbered as in the layout

    @property
    def tp(self) -> int:
        return self.layout.tp

    @property
    def pp(self) -> int:
        return self.layout.pp

    @property
    def dp(self) -> int:
        return self.layout.dp

    @property
    def name(self) -> str:
        return f"tp={self.tp} pp={self.pp} dp={self.dp}"

    @property
    def layers(self) -> list[int]:
        """How many layers each range has, as `layers=` lists them."""
        return [len(layers) for layers in self.layout.layers]

    @property
    def peak_bytes(self) -> int:
        """What the fullest rank needs before its cache."""
        return max(rank.needed_bytes for rank in self.ranks)

    @property
    def spare_bytes(self) -> int:
        """What the rank with the least room has to spare."""
        return min(rank.spare_bytes for rank in self.ranks)

    @property
    def caching_ranks(self) -> list[RankPlan]:
        """The ranks that limit how many tokens are cached. One that keeps no keys sets no limit."""
        return [rank for rank in self.ranks if rank.token_bytes] or self.ranks

    def cache_tokens(self, memory: int | None = None) -> int:
        """How many tokens one replica would cache if each rank had `memory`, by default its own."""
        return min(rank.cache_tokens(memory) for rank in self.caching_ranks)

    def at_rest(self) -> "Plan":
        """This plan with no working memory."""
        return replace(self, ranks=[replace(rank, working=WorkingMemory()) for rank in self.ranks])


def size_text(size: float) -> str:
    """A number of bytes for people to read, such as "1.5 GB"."""
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"
