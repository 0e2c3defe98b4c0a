"""Each rank works out its own parts, with no processes, and the ranks' answers fit together."""

import json
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch

from parallel.mesh import Layout, Mesh
from tests.checkpoint.support import built
from tests.support.families import tiny
from zoo.definition.blueprint import Blueprint
from zoo.engine.stage import Stage
from zoo.kernels.interface import Kernels
from zoo.training.shards import Shards


def blueprint_of(case, layout):
    unsplit = built(json.loads((Path(tiny(case).folder) / "config.json").read_text()))
    return Blueprint(unsplit.family, unsplit.task, torch.float32, layout)


def shards_of(blueprint, rank):
    mesh = Mesh.unconnected(blueprint.layout, rank)
    network = blueprint.build(mesh, Kernels(), trainable=True)
    return Shards(Stage(network, Kernels(), mesh, torch.float32), blueprint)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("llama/tied-biased", Layout(tp=4, pp=2, dp=3)),
        ("gpt_oss", Layout(tp=2, dp=7)),
        pytest.param("gpt_oss", Layout(tp=4, cp=3, ep=6), marks=pytest.mark.slow),
        pytest.param(
            "mixtral", Layout(tp=4, pp=2, dp=3, ep=2, pipeline="interleaved"), marks=pytest.mark.slow
        ),
        pytest.param("deepseek_v4", Layout(tp=2, dp=5, ep=5), marks=pytest.mark.slow),
    ],
)
def test_each_value_has_one_owner_and_all_its_holders_agree_on_it(case, layout):
    blueprint = blueprint_of(case, layout)
    ranks = [shards_of(blueprint, rank) for rank in range(layout.size)]
    owners = {}
    for shards in ranks:
        for shard, _ in shards.owned():
            region = shard.forms[0]
            region.view(owners.setdefault(region.key, torch.zeros(region.stored_shape))).add_(1)
    assert owners.keys() == {forms[0].key for forms in blueprint.inventory.needs}
    assert all(counts.eq(1).all() for counts in owners.values())

    # Two ranks exchange their common parts in one message, so they must also list them in one order.
    common = defaultdict(list)
    for rank, shards in enumerate(ranks):
        for key in sorted(owners):
            for part in shards.parts(key, most_values=100):
                for other in {shard.rank for shard in part.shards}:
                    common[rank, other].append((part.region, part.owner, part.shards))
    assert all(parts == common.get((other, rank)) for (rank, other), parts in common.items())


def test_a_ranks_work_does_not_grow_with_the_replicas():
    work = []
    for dp in 4, 512:
        blueprint = blueprint_of("mixtral", Layout(tp=2, pp=2, dp=dp, ep=4))
        shards = shards_of(blueprint, 1)
        with mock.patch.object(Blueprint, "build_ranges", wraps=blueprint.build_ranges) as build:
            shard_count = sum(len(part.shards) for key in shards.keys for part in shards.parts(key))
        work.append((build.call_count, shard_count))
    (few_builds, few_shards), (many_builds, many_shards) = work
    assert few_builds == many_builds == 3  # the two stages unsplit, and the other tp rank
    assert 0 < many_shards <= few_shards
