"""Blocks made of parts, against plain formulas."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import zoo
from parallel.communicator import Communicator
from parallel.mesh import Layout
from tests.blocks.composed_family import CONFIG, Composed, count_all_reduces, expected_logits
from tests.support.families import tiny
from tests.support.on_ranks import Normalised
from tests.support.tiny import assert_close, new_folder, random_prompts
from zoo import blocks
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import Task
from zoo.kernels.interface import Kernels

(IDS,) = random_prompts(11)
SAMPLES = [{"input_ids": IDS, "labels": IDS}]
BUFFERS = [f"model.layers.{key}" for key in ("0.scalar", "0.experts.router.correction")]
BUFFERS += ["model.layers.1.experts.router.correction"]


@cache
def checkpoint():
    folder = new_folder()
    generator = torch.Generator().manual_seed(0)
    blueprint = Blueprint(Composed(zoo.Config(CONFIG)), Task("generate"), torch.float32, Layout())
    shapes = blueprint.inventory.usual_shapes
    weights = {key: 0.3 * torch.randn(shapes[key], generator=generator) for key in sorted(shapes)}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder, weights


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (4, 1, 1), (2, 2, 1), (2, 1, 2)])
def test_the_parts_give_the_formulas_values_and_gradients(load, tp, pp, dp):
    folder, stored = checkpoint()
    weights = {key: weight.clone().requires_grad_(key not in BUFFERS) for key, weight in stored.items()}
    logits = expected_logits(weights, IDS)
    F.cross_entropy(logits[:-1], torch.tensor(IDS[1:])).backward()
    model = load(folder, tp, pp, dp=dp, trainable=True, dtype="float32")
    assert_close(model.logits([IDS])[0], logits.detach())
    model.forward_backward(SAMPLES)
    assert_close({key: model.get_gradient(key) for key in weights}, {k: w.grad for k, w in weights.items()})


@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 1, 1), (2, 1, 2)])
def test_a_weight_that_is_not_trained_changes_only_by_an_update(load, tmp_path, tp, pp, dp):
    folder, stored = checkpoint()
    model = load(folder, tp, pp, dp=dp, trainable=True, dtype="float32")
    model.optimizer(frozen="scalar|correction")  # the next optimizer thaws what this one froze
    for kind, options in [(Normalised, {}), (torch.optim.AdamW, {"weight_decay": 0.5})]:
        optimizer = model.optimizer(kind, lr=0.1, **options)
        model.forward_backward(SAMPLES)
        assert [model.get_gradient(key) for key in BUFFERS] == [None] * 3
        optimizer.step()
    assert {key for key in stored if torch.equal(model.get_weight(key), stored[key])} == set(BUFFERS)
    model.update_weights({BUFFERS[0]: torch.tensor([0.75])})
    model.save(tmp_path, optimizer=optimizer)
    saved = load_file(tmp_path / "model.safetensors")
    assert saved.keys() == stored.keys() and saved[BUFFERS[0]].item() == 0.75
    assert model.optimizer(resume=tmp_path).steps == 1
    assert_close(model.logits([IDS])[0], expected_logits(saved, IDS))


@pytest.mark.parametrize("case", ["cohere", "composed"])
def test_a_residual_branch_costs_one_all_reduce_each_way(load, case):
    folder = checkpoint()[0] if case == "composed" else tiny(case).folder
    model = load(folder, 2, trainable=True, dtype="float32")
    assert model._client.call(count_all_reduces) == [{"forward": 1, "backward": 1}] * 2


@pytest.mark.filterwarnings("ignore:.*the weights are random")
def test_the_manuals_example_generates_what_it_scores(load):
    page = Path(__file__).parents[2] / "docs/blocks.md"
    names = {"__name__": "manual"}
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[0], names)
    zoo.register("PartsForCausalLM", model_type="parts")(names["Parts"])
    (output,) = load("parts", 2, dtype="float32").generate([IDS], max_tokens=4, temperature=0)
    logits = load("parts", dtype="float32").logits([IDS + output.token_ids])[0]
    assert logits[len(IDS) - 1 : -1].argmax(-1).tolist() == output.token_ids


def test_parts_that_do_not_fit_are_refused():
    kernels = Kernels()
    at = blocks.Scope(Communicator(0, 2), torch.float32, kernels.pack, key="a", kernels=kernels, attend=None)
    heads, weights = blocks.Heads(2, 2, 4), blocks.ExpertWeights(at, 8, 8, "silu", count=2)
    with pytest.raises(ValueError, match="router of a has a ColumnLinear, which is split"):
        blocks.ComposedExperts(at, blocks.ColumnLinear(at, 8, 2), weights)
    with pytest.raises(ValueError, match="only queries"):
        blocks.Projections(at, 8, heads, keys=("q",), k_norm=blocks.RMSNorm(at, 4, 1e-5))
    with pytest.raises(ValueError, match="needs the keys of q"):
        blocks.Projections(at, 8, heads, keys=())
