"""`layers="measured"`: the ranks' timings, and the cut that follows from them."""

import gc

import pytest
import torch

from parallel.launch import Rank
from parallel.layer_cut import Costs
from parallel.mesh import Layout
from parallel.placement import placed_weights
from tests.support import gguf_files
from tests.support.checks import check
from tests.support.families import CASES, tiny
from tests.support.matrix import run
from tests.support.quantized import RECIPES, quantized
from tests.support.tiny import random_model, saved
from zoo.api.plan import PlanOptions, make_planner
from zoo.rank.cutting import timing
from zoo.rank.cutting.choice import _stage_costs
from zoo.rank.cutting.specimens import Specimens
from zoo.rank.runtime import Runtime

LORA = {"r": 2, "target_modules": "all-linear"}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
WIDE |= {"head_dim": 32}
DEEP = {"num_hidden_layers": 18, "hidden_size": 512, "intermediate_size": 1024, "dtype": "bfloat16"}

pytestmark = pytest.mark.filterwarnings("ignore:.*random")


def lone_runtime(arch, **options):
    planner = make_planner(PlanOptions(arch, **{"device": "cpu"} | options), Layout())
    return Runtime(Rank(), planner.blueprint, planner.options), planner.parts(0).kinds


@pytest.fixture
def check_timing(monkeypatch):
    """Runs each part once. Every layer's output must be finite, since NaN is slow and upsets routers."""
    monkeypatch.setattr(timing, "SECONDS", 0)
    build = Specimens.layer

    def require_finite(module, inputs, output):
        assert output.isfinite().all()

    def watched_layer(*arguments):
        specimen = build(*arguments)
        specimen.network.register_forward_hook(require_finite)
        return specimen

    monkeypatch.setattr(Specimens, "layer", watched_layer)

    def check_timing(arch, **options):
        runtime, kinds = lone_runtime(arch, **options)
        state = torch.get_rng_state()
        costs = timing.time_parts(runtime, kinds)
        assert len(costs.layers) == runtime.blueprint.family.depth
        assert min(*costs.layers, costs.first, costs.last) > 0
        assert torch.equal(state, torch.get_rng_state())

    return check_timing


@pytest.mark.parametrize("options", [{}, {"trainable": True}, {"memory": 100_000}], ids=str)
@pytest.mark.parametrize("case", [run(case, quick=case in ("gemma4_text", "mixtral")) for case in CASES])
def test_every_family_can_be_timed(check_timing, case, options):
    """With little memory, only a piece of each part is built."""
    check_timing(tiny(case).folder, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"trainable": True}, {"memory": 100_000}], ids=str)
@pytest.mark.parametrize("name", ["llava", "mllama", "qwen2_5_vl", "qwen3_vl", "gemma3", "bert"])
def test_vision_models_and_encoders_can_be_timed(check_timing, name, options):
    check_timing(name, **options)


@pytest.mark.parametrize(
    "options",
    [
        run({"quantize": "int4", "lora": LORA, "trainable": True}, quick=True),
        run({"quantize": "int8"}, quick=False),
        run({"lora": LORA, "trainable": True}, quick=False),
        run({"task": "embed"}, quick=False),
        run({"new_head": 2, "trainable": True}, quick=False),
        run({"exact": True}, quick=False),
        run({"kernels": "torch", "dtype": "float16"}, quick=False),
        run({"expert_parallel": True, "memory": 100_000}, quick=False),
        run({"max_length": 3}, quick=False),
    ],
    ids=str,
)
def test_the_options_of_a_load_can_be_timed(check_timing, options):
    check_timing(tiny("qwen3_moe").folder, **options)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_quantised_checkpoints_can_be_timed(check_timing, recipe):
    check_timing(quantized(saved(random_model("llama", **WIDE)), RECIPES[recipe]).folder)


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["int8", "float"])
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q6_K", "Q8_0"])
def test_gguf_files_can_be_timed(check_timing, kind, activations):
    written = gguf_files.write_gguf(gguf_files.family_model("llama", **WIDE), [kind])
    check_timing(written.folder, activations=activations)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"trainable": True}, {"quantize": "int8"}], ids=str)
def test_a_gpu_can_be_timed_and_gets_its_memory_back(stand_in, check_timing, options):
    check_timing("llama", config=WIDE, device="cuda", chunk_tokens=32, **options)
    gc.collect()  # the runtime's kernels have buffers of their own
    assert torch.cuda.memory_allocated() < 10_000


def test_a_quantised_model_is_timed_quantised_and_a_large_layer_in_part():
    runtime, _ = lone_runtime("llama", config=DEEP, quantize="int4")
    layer_weights = runtime.blueprint.costs().layers[0]
    specimen = Specimens(runtime, trains=False).layer(0, most_weights=layer_weights // 3)
    assert specimen.weight_count <= layer_weights // 3
    assert specimen.weight_count * specimen.scale == pytest.approx(layer_weights)
    matrices = [module.packed for module, *_ in placed_weights(specimen.network) if hasattr(module, "packed")]
    assert {type(matrix).__name__ for matrix in matrices} == {"IntegerMatrix"}


def test_a_stage_counts_as_its_slowest_rank():
    timings = [Costs([rank, 10 - rank], first=rank, last=1) for rank in range(8)]
    assert _stage_costs(Layout(2, 2, 2), timings) == [Costs([5, 10], 5, 1), Costs([7, 8], 7, 1)]


def test_a_measured_model_gives_the_results_of_any_other_within_its_memory(load):
    reference = tiny("llama")
    listed = load(reference.folder, 1, 2, layers=[0, 3])
    memory = listed.plan.ranks[0].held_bytes + 5000
    model = load(reference.folder, 1, 2, layers="measured", memory=[memory, "1GB"])
    assert model.plan.layers == [0, 3]
    check(model, reference)
