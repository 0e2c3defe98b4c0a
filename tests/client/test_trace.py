"""`model.trace`."""

from collections import Counter
from itertools import pairwise

import pytest

from parallel.mesh import Layout
from tests.support.families import tiny
from tests.support.tiny import random_prompts
from tests.support.traces import spans_in
from tests.training.support import labelled
from zoo.client.trace import Trace
from zoo.core.timeline import Span
from zoo.rank.tracing import RankTrace


def test_a_training_step_shows_every_pass_once_and_after_what_it_needs(load, tmp_path):
    model = load(tiny("llama").folder, 1, 2, trainable=True, pipeline="zero-bubble")
    optimizer = model.optimizer()
    file = tmp_path / "traces" / "step.json"
    with model.trace(file) as trace:
        model.forward_backward(labelled(5, 6, 7), microbatch_tokens=1)
        optimizer.step()

    forwards = {}
    for rank in range(2):
        spans = spans_in(file, rank)
        work = [span for span in spans if span["cat"] == "work"]
        names = Counter(span["name"] for span in work)
        assert names == {"forward": 6, "backward": 6, "weights": 6, "optimizer": 1}
        assert any(span["cat"] == "wait" for span in spans)
        assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in pairwise(spans))
        busy_share = sum(span["dur"] for span in work) / 1e6 / trace.seconds
        assert trace.idle_shares[rank] == pytest.approx(1 - busy_share, abs=0.01)
        for span in work:
            if span["name"] == "forward" and span["args"]["microbatch"] == 0:
                forwards[span["args"]["range"]] = span["ts"]
    assert sorted(forwards, key=forwards.get) == [0, 1, 2, 3]
    assert 0 < trace.idle_share < 1


def test_generation_and_scoring_are_traced_only_within_the_block(load, tmp_path):
    model = load(tiny("llama").folder)
    file = tmp_path / "trace.json"
    model.logits(random_prompts(3))
    with model.trace(file):
        model.generate(random_prompts(9), max_tokens=3, ignore_eos=True)
        model.logits(random_prompts(4))
    assert [span["name"] for span in spans_in(file, 0)] == ["prefill", "decode", "decode", "forward"]
    with model.trace() as empty:
        pass
    assert (empty.seconds, empty.idle_share) == (0, 0)


def test_misuse_is_refused_and_leaves_the_model_and_an_earlier_file_whole(load, tmp_path):
    model = load(tiny("llama").folder)
    file = tmp_path / "trace.json"
    file.write_text("earlier")
    with pytest.raises(IsADirectoryError), model.trace(tmp_path):
        pytest.fail("the work must not start")
    with pytest.raises(ValueError, match="cannot overlap"), model.trace(file) as trace:
        with pytest.raises(RuntimeError, match="until its `with` block ends"):
            trace.idle_share  # noqa: B018
        with model.trace():
            pass
    assert file.read_text() == "earlier"
    with model.trace() as trace:
        model.logits(random_prompts(4))
    assert trace.seconds > 0


def test_clocks_are_aligned_and_a_full_timeline_ends_the_trace():
    first = RankTrace([Span("forward", True, 10, 11, {}), Span("forward", True, 13, 20, {})], True, 0)
    second = RankTrace(
        [Span("receive", False, 105, 111, {}), Span("forward", True, 111, 114, {})], False, 100
    )
    trace = Trace(Layout(pp=2))
    trace._fill([first, second])
    assert (trace.seconds, trace.idle_shares) == (4, [0.5, 0.25])
    assert str(trace) == "38% idle in the first 4 s (by rank: 50%, 25%)"
