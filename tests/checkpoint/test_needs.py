"""The names that a rank is said to need, against those that it reads when it loads."""

import pytest
import torch

from loaders.tensors.load import load_weights
from loaders.tensors.sources import InMemory
from parallel.mesh import Layout, Mesh
from tests.loaders.quantized import experts
from tests.loaders.quantized.support import checkpoint
from tests.support.families import CASES, sampled, tiny
from tests.support.matrix import run
from tests.support.quantized import RECIPES
from tests.support.stored import stored_tensors
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.needs import needed_names
from zoo.checkpoint.tensors import split_tensors
from zoo.kernels.interface import Kernels


class Recording(InMemory):
    def __init__(self, values):
        super().__init__(values)
        self.names_read = set()

    def read(self, name, index=()):
        self.names_read.add(name)
        return super().read(name, index)


def needed_and_read(folder, layout):
    """For each rank, the names that it is said to need and those that it reads."""
    blueprint = Checkpoint(folder).blueprint(layout, "auto", torch.float32)
    stored = Recording(stored_tensors(folder))
    source, _ = split_tensors(stored, blueprint, None, 0, [])
    for rank in range(layout.size):
        stored.names_read.clear()
        network = blueprint.build(Mesh.unconnected(blueprint.layout, rank, "cpu"), Kernels())
        load_weights(network, source, torch.device("cpu"))
        yield needed_names(stored.tensors, blueprint, rank), set(stored.names_read)


@pytest.mark.parametrize("case", sampled(CASES))
def test_a_rank_needs_exactly_what_it_reads(case):
    depth = Checkpoint(tiny(case).folder).family.depth
    empty_ends = Layout(pp=3).with_layers([range(0), range(depth), range(depth, depth)])
    for layout in empty_ends, Layout(pp=2, pipeline="interleaved"):
        for needed, read in needed_and_read(tiny(case).folder, layout):
            assert needed == read


def test_a_replica_needs_only_its_own_experts():
    (first, first_read), (last, last_read) = needed_and_read(tiny("olmoe").folder, Layout(dp=2, ep=2))
    assert first == first_read and last == last_read
    assert {name.split(".")[5] for name in first - last} == {"0", "1", "2"}
    assert {name.split(".")[5] for name in last - first} == {"3", "4"}


@pytest.mark.filterwarnings("ignore:the checkpoint asks for quantised activations")
@pytest.mark.parametrize(
    "recipe",
    [run(name, quick=name in ("gptq", "mxfp4")) for name in (*RECIPES, *experts.SINGLE, *experts.STACKED)],
)
def test_a_rank_needs_every_part_of_its_quantised_layers_and_no_other(recipe):
    folder = (checkpoint if recipe in RECIPES else experts.checkpoint)(recipe).folder
    (first, first_read), (last, last_read) = needed_and_read(folder, Layout(pp=2))
    assert first >= first_read and last >= last_read
    assert first.isdisjoint(last) and first | last == set(stored_tensors(folder))
