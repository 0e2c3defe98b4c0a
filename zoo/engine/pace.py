"""How a pipeline's work is cut into steps, so that every stage has one to compute.

Time is counted here in tokens: 1 is what the products of one token take.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from parallel.mesh import Mesh
from parallel.transport.cuda import NcclCommunicator
from zoo.core.batch import PAGE
from zoo.core.state import Alias, Paged
from zoo.definition.blueprint import Blueprint

# What a step costs whatever its size: reading the weights, and for a chunk the Python that runs it too.
_CPU_STEP_COST = 8
_GPU_STEP_COST = 256
_LEAST_STEP_COSTS_IN_A_CHUNK = 8
_MOST_MICROBATCHES_PER_STAGE = 8
_TIMED_STEPS = 32
_PINGS = 3


@dataclass(frozen=True)
class StepCosts:
    """The default describes a lone stage, whose steps may be as large as the limits allow."""

    stages: int = 1
    fixed: float = _CPU_STEP_COST
    # By the length of the window, or None for no window: what a token pays for each key that it attends to.
    per_key: Mapping[int | None, float] | None = None
    delay_seconds: float = 0.0  # how long a step spends on links between hosts

    @classmethod
    def of(cls, blueprint: Blueprint, mesh: Mesh, on_gpus: bool) -> "StepCosts":
        """Every rank must call this at once."""
        layout = blueprint.layout
        laps = layout.range_count // layout.pp
        delay_seconds = laps * _ring_seconds(mesh)
        if laps > 1 and isinstance(mesh.pp, NcclCommunicator):
            # A send occupies its GPU until it is received, so more steps could jam the ring of stages.
            delay_seconds = 0.0
        return cls(
            stages=layout.pp,
            fixed=_GPU_STEP_COST if on_gpus else _CPU_STEP_COST,
            per_key=_costs_per_key(blueprint),
            delay_seconds=delay_seconds,
        )

    def of_token(self, position: float) -> float:
        cost = 1.0
        for window, key_cost in (self.per_key or {}).items():
            cost += key_cost * min(position, window or math.inf)
        return cost

    def of_chunk(self, start: int, stop: int) -> float:
        return (stop - start) * self.of_token((start + stop) / 2)


class StepBudget:
    """What one step may still take of the prompts: at most `tokens`, which may cost at most `cost`."""

    def __init__(self, costs: StepCosts, tokens: int, cost: float) -> None:
        self._costs = costs
        self._tokens = tokens
        self._cost = cost

    def __bool__(self) -> bool:
        return self._tokens > 0 and self._cost > 0

    def tokens_from(self, start: int) -> int:
        """The length of the longest chunk that may begin at the position `start`."""
        if self._cost == math.inf:
            return self._tokens
        rough_length = self._cost / self._costs.of_token(start)
        length = self._cost / self._costs.of_token(start + rough_length / 2)
        pages = max(round(length / PAGE), 1)
        return min(pages * PAGE, self._tokens)

    def spend(self, start: int, token_count: int) -> None:
        self._tokens -= token_count
        self._cost -= self._costs.of_chunk(start, start + token_count)
        # Less than half a page is what rounding leaves. It must not buy a page of another prompt.
        if self._cost < self._costs.of_token(start + token_count) * PAGE / 2:
            self._cost = 0


class Pace:
    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self._prompts_cost = 0.0  # of all prompts since the scheduler last had none
        self._token_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)  # one stage's time for a cost of 1

    def add_prompt(self, length: int) -> None:
        self._prompts_cost += self.costs.of_chunk(0, length)

    def skip_prefix(self, length: int) -> None:
        """Note that this much of a prompt is cached."""
        self._prompts_cost = max(self._prompts_cost - self.costs.of_chunk(0, length), 0)

    def end_prompts(self) -> None:
        self._prompts_cost = 0.0

    def step_budget(self, tokens: int) -> StepBudget:
        """A pipeline's steps all get one cost, so a prompt's chunks shrink as they attend to more keys.

        While the pipeline fills and drains, each stage idles for `stages - 1` steps. Smaller steps shorten
        that, but pay the fixed cost more often. The square root makes the sum of the two losses least.
        """
        costs = self.costs
        if costs.stages == 1:
            return StepBudget(costs, tokens, math.inf)
        best_cost = math.sqrt(self._prompts_cost * costs.fixed / (costs.stages - 1))
        return StepBudget(costs, tokens, max(best_cost, _LEAST_STEP_COSTS_IN_A_CHUNK * costs.fixed))

    def time_decode_step(self, rows: int, seconds: float) -> None:
        """Note how long a step took from its start until its tokens came back."""
        costs = self.costs
        stage_seconds = max(seconds - costs.delay_seconds, 0) / costs.stages
        self._token_seconds.append(stage_seconds / (costs.fixed + rows))

    def microbatch_count(self, sequence_count: int) -> int:
        """Over how many steps the decoding sequences are spread.

        Each stage needs one, and so does a slow link. More than that only pay the fixed cost more often.
        """
        costs = self.costs
        if not costs.delay_seconds or not self._token_seconds or sequence_count <= costs.stages:
            return costs.stages
        token_seconds = min(self._token_seconds)  # the other steps waited behind one another

        def seconds_between_tokens(count: int) -> float:
            step_seconds = token_seconds * (costs.fixed + sequence_count / count)
            return max(count * step_seconds, costs.stages * step_seconds + costs.delay_seconds)

        most = min(sequence_count, _MOST_MICROBATCHES_PER_STAGE * costs.stages)
        return min(range(costs.stages, most + 1), key=seconds_between_tokens)


def _costs_per_key(blueprint: Blueprint) -> dict[int | None, float]:
    """Each query head multiplies by a key and by a value, as a product multiplies by so many weights."""
    heads = blueprint.family.heads.query
    table_weights = blueprint.family.vocabulary * blueprint.family.table_width
    table_count = 1 if blueprint.family.tied else 2
    layer_weights = max(blueprint.weights_for_a_token - table_count * table_weights, 1)
    values: Counter[int | None] = Counter()
    for state in blueprint.states.values():
        pages = state.pages if isinstance(state, Alias) else state
        if isinstance(pages, Paged) and not pages.of_images:
            values[pages.window] += 2 * heads * pages.head_size // pages.ratio
    return {window: count / layer_weights for window, count in values.items()}


def _ring_seconds(mesh: Mesh) -> float:
    """On the first stage, the time of a message through all stages and back, if it leaves the host."""
    pp = mesh.pp
    hosts = {mesh.hosts[rank] for rank in mesh.layout.group("pp", mesh.world.rank)}
    if len(hosts) == 1:
        return 0.0
    times = []
    for _ in range(_PINGS):
        start = time.monotonic()
        if pp.rank == 0:
            pp.post(None, 1)
            pp.fetch(pp.size - 1)
        else:
            pp.fetch(pp.rank - 1)
            pp.post(None, (pp.rank + 1) % pp.size)
        times.append(time.monotonic() - start)
    return min(times)
