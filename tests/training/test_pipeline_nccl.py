"""No schedule deadlocks over NCCL, even if every pass first waits for all that its GPU has queued.

CUDA waits so when it loads a kernel or frees memory, and a send stays queued until its receiver asks for it.
"""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from parallel.mesh import PIPELINES, Layout
from parallel.transport.cuda import NcclCommunicator
from zoo.training.pipeline.inbox import Inbox
from zoo.training.pipeline.order import stage_orders


def events_of(stage, layout, count, link):
    """What a stage does in turn: ("receive", the source), or ("pass", the stage that it sends to, if any)."""
    events = []
    previous, following = (stage - 1) % layout.pp, (stage + 1) % layout.pp
    ranges = {number: Mock() for number in layout.range_numbers(stage)}
    stub = SimpleNamespace(
        network=SimpleNamespace(range_by_number=ranges),
        mesh=SimpleNamespace(pp=link),
        previous=previous,
        next=following,
        receive=lambda boundary, source, chunks: events.append(("receive", source)),
    )
    orders = stage_orders(layout.pipeline, layout.pp, count)
    inbox = Inbox(stub, orders, [()] * count)
    for action in orders[stage]:
        is_first, is_last = action.range == 0, action.range == layout.range_count - 1
        inbox.clear_links(action)
        if action.kind == "forward" and not is_first or action.kind == "backward" and not is_last:
            inbox.take(action)
        receivers = {"forward": None if is_last else following, "backward": None if is_first else previous}
        events.append(("pass", receivers.get(action.kind)))
    return events


def deadlocks(layout, count, link):
    events = [events_of(stage, layout, count, link) for stage in range(layout.pp)]
    sent, received = Counter(), Counter()  # by source and receiver
    has_moved = True
    while has_moved:
        has_moved = False
        for stage, remaining in enumerate(events):
            while remaining:
                kind, peer = remaining[0]
                if kind == "receive" and sent[peer, stage] > received[peer, stage]:
                    received[peer, stage] += 1
                elif kind == "pass" and all(
                    sent[stage, to] == received[stage, to] for to in range(layout.pp)
                ):
                    sent[stage, peer] += 1
                else:
                    break
                remaining.pop(0)
                has_moved = True
    return any(events)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_every_stage_ends(pipeline):
    link = Mock(spec=NcclCommunicator)
    for pp in 2, 3, 4, 7:
        for count in range(1, 18):
            assert not deadlocks(Layout(pp=pp, pipeline=pipeline), count, link), (pp, count)


@pytest.mark.parametrize("pipeline", ["interleaved", "zero-bubble"])
def test_stages_that_receive_only_what_they_need_would_not_end(pipeline):
    assert deadlocks(Layout(pp=2, pipeline=pipeline), 4, link=None)
