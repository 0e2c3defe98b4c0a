"""A rank works only on its replica's samples, and what it exchanges in a step barely grows with the world."""

import math
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from parallel.communicator import Communicator
from parallel.launch.channel import Channel
from parallel.launch.watchdog import watched_ranks
from parallel.mesh import Layout, Mesh
from tests.support.families import tiny
from tests.support.one_host import run_launched
from tests.support.thread_ranks import on_threads
from tests.training.support import gradients, labelled, logits_of, mean_loss, norm_of, reference
from zoo.data.samples import SampleReader
from zoo.training.expert_load import ExpertLoad
from zoo.training.losses import LossTotals
from zoo.training.router_loss import RouterLoss
from zoo.training.totals import sum_over_replicas


@pytest.mark.parametrize("dp", [2, 4])
def test_a_worker_is_sent_only_its_replicas_samples(load, dp):
    model = load(tiny("llama").folder, dp=dp, trainable=True)
    samples = [sample | {"ballast": torch.zeros(25_000)} for sample in labelled(*[5] * dp)]
    with mock.patch.object(Channel, "send_bytes", autospec=True, side_effect=Channel.send_bytes) as send:
        model.evaluate(samples, loss=lambda out, sample: (0, {"count": 1}))
    assert model.metrics == {"count": dp}
    ballasts = [len(call.args[1]) // 100_000 for call in send.call_args_list]
    assert [count for count in ballasts if count] == [1] * dp

    samples[-1]["ballast"] = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to the workers"):
        model.evaluate(samples, loss=lambda out, sample: 0)
    assert model.evaluate(samples[:-1], loss=lambda out, sample: 1) == dp - 1


@pytest.mark.parametrize("has_default_loss", [True, False])
def test_an_unchecked_sample_measures_as_it_would_once_checked(load, has_default_loss):
    model = load(tiny("llama").folder)
    reader = SampleReader(model.prompt_reader, model.blueprint, has_default_loss)
    [sample] = labelled(6)
    marks = [
        {"attention_mask": [0, 1, 1, 1, 1, 0]},
        {"attention_mask": torch.tensor([[True] * 5 + [False]])},
        {"attention_mask": [1, 1, 2, 2, 2, 0]},
        {"attention_mask": [1] * 6, "position_ids": [0, 1, 0, 1, 2, 3]},
        {"seq_lengths": [2, 4], "attention_mask": None},
        {"input_ids": torch.tensor([sample["input_ids"]])},
    ]
    samples = [sample, *(sample | fields for fields in marks)]
    for item in [*samples, samples, reader.check(samples[3], "checked")]:
        assert reader.group_sizes(item) == [group.tokens for group in reader.groups_of(item, 0)]


def test_the_totals_take_few_messages_whose_size_does_not_grow():
    def add_up(world):
        mesh = replace(Mesh.unconnected(Layout(dp=world.size), world.rank, "cpu"), world=world)
        outputs = {world.rank: {"each": torch.zeros(1000)}}
        totals = sum_over_replicas(LossTotals(1.0, metrics={"one": 1.0, "each": 0.0}, outputs=outputs), mesh)
        router_loss = RouterLoss(top_k=1)
        router_loss(torch.zeros(1), [torch.zeros(3, 4)])
        router_loss.finish_counting(mesh)
        expert_load = ExpertLoad(torch.nn.Module())
        expert_load._counts["experts"] = torch.tensor([1, 2])
        return totals.loss, totals.metrics, router_loss.value, expert_load.total(mesh)["experts"].tolist()

    largest_messages = []
    for dp in 6, 50:
        results, groups = on_threads(dp, add_up)
        assert results == [(dp, {"one": dp}, pytest.approx(1), [dp, 2 * dp])] * dp
        assert max(len(group.received) for group in groups) == 3 * math.ceil(math.log2(dp))
        largest_messages.append(max(size for group in groups for size in group.sent))
    assert largest_messages[1] < 1.05 * largest_messages[0] < 1000


@pytest.mark.parametrize("size", [2, 7, 100, 2048])
def test_a_rank_watches_few_others_but_all_that_it_waits_for_at_the_end_of_a_call(size):
    for rank in range(size):
        watched = watched_ranks(rank, size)
        parent, children = Communicator(rank, size)._tree()
        assert {0, rank, parent or 0, *children} <= set(watched)
        assert len(watched) <= 2 * math.ceil(math.log2(size)) + 2


@pytest.mark.slow
@pytest.mark.ci
def test_launched_ranks_check_only_their_replicas_samples_and_still_refuse_together(tmp_path):
    samples = labelled(*range(4, 16))
    model = reference("llama")
    loss = mean_loss(model, samples)
    loss.backward()
    logprobs = []
    packed = {"input_ids": [], "labels": [], "position_ids": []}
    for sample in samples:
        ids = sample["input_ids"]
        logprobs.append(logits_of(model, sample).detach().log_softmax(-1)[range(len(ids) - 1), ids[1:]])
        packed["input_ids"] += ids
        packed["labels"] += [-100, *sample["labels"][1:]]
        packed["position_ids"] += range(len(ids))
    torch.save([samples, packed, loss.item(), norm_of(gradients(model)), logprobs], tmp_path / "expected")
    run_launched(
        6, Path(__file__).with_name("replica_program.py"), tiny("llama").folder, tmp_path / "expected"
    )
