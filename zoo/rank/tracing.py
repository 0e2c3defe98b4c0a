"""The calls that start and stop every rank's timeline."""

import time
from typing import NamedTuple

from parallel.communicator import Refusal
from parallel.mesh import Mesh
from zoo.core.timeline import Span
from zoo.rank.runtime import Runtime

_PINGS = 3


class RankTrace(NamedTuple):
    spans: list[Span]
    is_complete: bool
    clock_offset: float  # how far this rank's clock is ahead of rank 0's


def start_trace(runtime: Runtime) -> None:
    timeline = runtime.stage.timeline
    if timeline.is_recording:
        raise Refusal(ValueError("this model is being traced already, and traces cannot overlap"))
    timeline.start(runtime.mesh.device)


def stop_trace(runtime: Runtime) -> list[RankTrace]:
    """Every rank's trace, on rank 0."""
    mesh = runtime.mesh
    spans, is_complete = runtime.stage.timeline.stop()
    offsets = _clock_offsets(mesh)
    traces = []
    for rank, (rank_spans, is_rank_complete) in enumerate(mesh.world.gather_objects((spans, is_complete))):
        traces.append(RankTrace(rank_spans, is_rank_complete, offsets[mesh.hosts[rank]]))
    return traces


def _clock_offsets(mesh: Mesh) -> dict[int, float]:
    """On rank 0, how far each host's clock is ahead, by that host's first rank."""
    world = mesh.world
    other_hosts = sorted(set(mesh.hosts) - {0})
    offsets = {0: 0.0}
    if world.rank in other_hosts:
        for _ in range(_PINGS):
            world.fetch(0)
            world.post(time.monotonic(), 0)
    elif world.rank == 0:
        for host in other_hosts:
            # The quickest exchange bounds the error best. The other clock is taken to be read in its middle.
            _, offsets[host] = min(_ping(mesh, host) for _ in range(_PINGS))
    return offsets


def _ping(mesh: Mesh, rank: int) -> tuple[float, float]:
    """The time of an exchange with `rank`, and the offset of its clock."""
    start = time.monotonic()
    mesh.world.post(None, rank)
    other_time = mesh.world.fetch(rank)
    stop = time.monotonic()
    return stop - start, other_time - (start + stop) / 2
