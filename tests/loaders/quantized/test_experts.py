"""FP8, MXFP4 and NVFP4 experts, single and stacked, against the dequantisation of other libraries."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from parallel.layers import Product
from tests.loaders.quantized.experts import BLOCKS, SINGLE, STACKED, checkpoint, plain
from tests.support.checks import check
from tests.support.matrix import run
from tests.support.networks import network_of
from tests.support.quantized import FP8
from zoo.kernels.quantized.matrix import QuantizedMatrix

pytestmark = pytest.mark.filterwarnings(
    "ignore:the checkpoint asks for quantised activations", "error:the config has"
)

STACK = "model.layers.0.mlp.experts.gate_up_proj"


def stored_bytes(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        name: (x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes())
        for name, x in tensors.items()
    }


def each(*quick):
    return pytest.mark.parametrize("case", [run(case, quick=case in quick) for case in SINGLE | STACKED])


@each("mxfp4", "transposed-fp8-e8m0", "compressed-nvfp4")
def test_columns_cut_through_groups_and_a_save_loses_nothing(load, tmp_path, case):
    model = load(checkpoint(case).folder, 3)
    check(model, checkpoint(case))
    model.save(tmp_path)
    assert stored_bytes(tmp_path) == stored_bytes(checkpoint(case).folder)


@each()
def test_whole_experts_and_a_dequantised_save(load, tmp_path, case):
    model = load(checkpoint(case).folder, 3, expert_parallel=True)
    check(model, checkpoint(case))
    model.save(tmp_path, dtype="float32")
    check(load(tmp_path), checkpoint(case))


@each("mxfp4", "fp4", "modelopt-nvfp4")
def test_weights_stay_packed_in_the_bytes_that_were_planned(load, case):
    reference = checkpoint(case)
    model = load(reference.folder)
    assert isinstance(network_of(model).layers[0].mlp.block.weights.down.packed, QuantizedMatrix)
    for name, weight in reference.model.state_dict().items():
        weight = weight.mT if case.startswith("transposed") and weight.dim() == 3 else weight
        torch.testing.assert_close(model.get_weight(name), weight, rtol=1e-6, atol=0)
    matrices = [module.packed for module in network_of(model).modules() if isinstance(module, Product)]
    held = sum(x.nbytes for x in (*matrices, *network_of(model).parameters()))
    assert zoo.plan(reference.folder, device="cpu").ranks[0].weight_bytes == held


@pytest.mark.parametrize(
    ("case", "name", "change", "cause"),
    [
        ("mxfp4", f"{STACK}_scales", lambda x: x.fill_(255), "gate_up_proj_scales holds NaN"),
        ("mxfp4", f"{STACK}_scales", lambda x: x[:3], "but there are 4 experts"),
        ("mxfp4", f"{STACK}_blocks", None, "lacks .*gate_up_proj_blocks"),
        ("mxfp4", f"{STACK}_blocks", lambda x: x[:, :7], "gate_up_proj_blocks has shape"),
        ("transposed-fp8-e8m0", f"{STACK}_scale_inv", None, "float8_e4m3fn"),
        ("compressed-nvfp4", "model.layers.0.self_attn.q_proj.weight_global_scale", torch.zeros_like, "is 0"),
        ("modelopt-nvfp4", "model.layers.0.self_attn.q_proj.weight_scale_2", None, "lacks .*weight_scale_2"),
    ],
)
def test_damaged_tensors_are_named(load, tmp_path, case, name, change, cause):
    shutil.copy(checkpoint(case).folder / "config.json", tmp_path)
    tensors = load_file(checkpoint(case).folder / "model.safetensors")
    tensor = tensors.pop(name).clone()
    save_file(
        tensors | ({name: change(tensor).contiguous()} if change else {}), tmp_path / "model.safetensors"
    )
    with pytest.raises(OSError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("rows", [40, 48])  # 4 rows of scales fit both readings, or only starting afresh
def test_blocks_that_may_start_afresh_between_gate_and_up_are_refused(load, tmp_path, rows):
    source = plain("qwen3_moe")
    stack = {STACK: torch.zeros(4, 128, 96).to(FP8), f"{STACK}_scale_inv": torch.ones(4, 4, 3)}
    save_file(source.model.state_dict() | stack, tmp_path / "model.safetensors")
    shutil.copy(source.folder / "config.json", tmp_path)
    with pytest.raises(OSError, match=f"64 outputs, but its blocks have {rows}"):
        load(tmp_path, config={"quantization_config": BLOCKS | {"weight_block_size": [rows, 32]}})
