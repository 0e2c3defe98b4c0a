"""A plan: what each rank of a layout would hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from parallel.mesh import Layout
from zoo.planning.memory import CACHE_SHARE, WorkingMemory
from zoo.planning.speed import StepTime
from zoo.planning.step import Step
from zoo.planning.step_memory import StepMemory


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    ranges: tuple[range, ...]  # of layers: one, or two under a schedule that interleaves
    heads: range
    kv_heads: range
    experts: range  # those of each layer that it holds, whole or in part
    weight_bytes: int  # for a model that trains, the master weights and any frozen ones
    token_bytes: int  # what one token takes in the KV cache, while every layer still sees it
    sequence_bytes: int  # the slots and windows of latents of one sequence, whatever its length
    image_row_bytes: int  # what one row of an image's states takes in the cache, if layers attend to them
    longest_sequence_bytes: int  # the cache that one sequence of `max_length` needs
    working: WorkingMemory
    # These are for a model that trains.
    state_bytes: int = 0  # gradients and AdamW's state
    copy_bytes: int = 0  # the weights for inference, which the first call that generates or scores allocates
    host_bytes: int = 0  # what `offload` moves from its GPU to the host
    step: StepMemory | None = None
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
    def total_bytes(self) -> int:
        """Its peak: in training if the model trains, and else in a call, with any given `cache_bytes`."""
        if self.step:
            return self.held_bytes + self.step.total
        return self.needed_bytes + (self.cache_bytes or 0)

    @property
    def needed_bytes(self) -> int:
        """What the rank needs for calls of every kind, besides its cache."""
        return self.held_bytes + self.copy_bytes + self.working.total

    @property
    def least_bytes(self) -> int:
        """What it needs however small the calls are. Only this is a reason to refuse a load."""
        return self.held_bytes + self.working.gathered + self._generating_bytes

    @property
    def spare_bytes(self) -> int:
        """What its peak, and any given `cache_bytes`, leave of its `memory`. This may be negative."""
        return self._memory(None) - self.total_bytes - (self._generating_bytes if self.step else 0)

    @property
    def _generating_bytes(self) -> int:
        """A model that trains need never generate, unless it is given a cache to do so."""
        return self.copy_bytes + self.cache_bytes if self.cache_bytes else 0

    @property
    def fullness(self) -> float:
        """The share of its `memory` that its peak takes."""
        return 1 - self.spare_bytes / self._memory(None)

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
    gpus_per_host: int
    # These are for a model that trains.
    step: Step | None = None
    offload: tuple[str, ...] = ()
    time: StepTime | None = None  # of that step

    @property
    def tp(self) -> int:
        return self.layout.tp

    @property
    def cp(self) -> int:
        return self.layout.cp

    @property
    def pp(self) -> int:
        return self.layout.pp

    @property
    def dp(self) -> int:
        return self.layout.dp

    @property
    def expert_parallel(self) -> int:
        return self.layout.ep

    @property
    def name(self) -> str:
        context = f" cp={self.cp}" if self.cp > 1 else ""
        experts = f" expert_parallel={self.expert_parallel}" if self.expert_parallel > 1 else ""
        return f"tp={self.tp}{context} pp={self.pp} dp={self.dp}{experts}"

    @property
    def tp_spans_hosts(self) -> bool:
        return tp_spans_hosts(self.layout, self.gpus_per_host)

    @property
    def layers(self) -> list[int]:
        """How many layers each range has, as `layers=` lists them."""
        return [len(layers) for layers in self.layout.layers]

    @property
    def peak_bytes(self) -> int:
        """The peak of the fullest rank."""
        return max(rank.total_bytes for rank in self.ranks)

    @property
    def spare_bytes(self) -> int:
        """What the rank with the least room has to spare."""
        return min(rank.spare_bytes for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.spare_bytes > 0

    @cached_property
    def fullness(self) -> float:
        return max(rank.fullness for rank in self.ranks)

    @property
    def caching_ranks(self) -> list[RankPlan]:
        """The ranks that limit how many tokens are cached. One that keeps no keys sets no limit."""
        return [rank for rank in self.ranks if rank.token_bytes] or self.ranks

    def cache_tokens(self, memory: int | None = None) -> int:
        """How many tokens one replica would cache if each rank had `memory`, by default its own."""
        return min(rank.cache_tokens(memory) for rank in self.caching_ranks)

    def at_rest(self) -> "Plan":
        """This plan with no working memory."""
        ranks = [
            replace(rank, working=WorkingMemory(), step=rank.step and StepMemory()) for rank in self.ranks
        ]
        return replace(self, ranks=ranks)


def tp_spans_hosts(layout: Layout, gpus_per_host: int) -> bool:
    """Whether any stage's tp ranks lie on more than one host."""
    return layout.size > gpus_per_host and gpus_per_host % layout.tp != 0


def size_text(size: float) -> str:
    """A number of bytes for people to read, such as "1.5 GB"."""
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"
