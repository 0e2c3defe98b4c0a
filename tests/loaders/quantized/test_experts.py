"""FP8, MXFP4 and NVFP4 experts, single and stacked, against the dequantisation of other libraries."""

import json
import shutil
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from parallel.layers import Product
from tests.support.checks import check
from tests.support.matrix import run
from tests.support.networks import network_of
from tests.support.quantized import FP8, Recipe, compressed_config, in_block, quantized
from tests.support.tiny import Tiny, following_its_config, new_folder, random_model, saved
from zoo.kernels.quantized.matrix import QuantizedMatrix

pytestmark = pytest.mark.filterwarnings(
    "ignore:the checkpoint asks for quantised activations", "error:the config has"
)

# Over tp=3, an expert's 64 columns are cut inside groups, and inside a byte.
SIZES = {"hidden_size": 96, "num_key_value_heads": 3, "num_hidden_layers": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96, "head_dim": 16, "swiglu_limit": 1.0},
}
STACK = "model.layers.0.mlp.experts.gate_up_proj"
generator = torch.Generator().manual_seed(0)


@cache
def plain(family):
    return saved(random_model(family, **SIZES, **FAMILIES[family]))


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)


def by_transformers(codes, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def block_fp8(weight, name, scale="weight_scale_inv", dtype=torch.float32, block=(16, 32)):
    codes = (torch.randn(weight.shape, generator=generator) * 8).to(FP8)
    scales = random_bytes(
        118, 121, *weight.shape[:-2], *(-(-n // b) for n, b in zip(weight.shape[-2:], block, strict=True))
    )
    scales = scales / 10000 if dtype == torch.float32 else scales.view(dtype)
    return {"weight": codes, scale: scales}, by_transformers(codes, scales)


def fp4_experts(weight, name, scale="scale"):
    """As DeepSeek V4 is published."""
    if ".experts." not in name:
        return block_fp8(weight, name, scale, torch.float8_e8m0fnu)
    *rows, inputs = weight.shape
    codes = random_bytes(0, 256, *rows, inputs // 2).view(torch.int8)
    scales = random_bytes(120, 124, *rows, inputs // 32).view(torch.float8_e8m0fnu)
    return {"weight": codes, scale: scales}, by_transformers(codes, scales)


def mxfp4_blocks(weight, name):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    count, inputs, outputs = weight.shape
    blocks, scales = (
        random_bytes(0, 256, count, outputs, inputs // 32, 16),
        random_bytes(120, 124, count, outputs, inputs // 32),
    )
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(
        blocks, scales, dtype=torch.float32
    )


def compressed_fp4(weight, name, size):
    """The library's steps, in float32 where it would round to bfloat16."""
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    outputs, inputs = weight.shape
    codes, scales = (
        random_bytes(0, 256, outputs, inputs // 2),
        random_bytes(120, 124, outputs, inputs // size),
    )
    if size == 16:
        outer = 8000 + 1000 * torch.rand(1, generator=generator)
        parts = {
            "weight_scale": scales.view(FP8),
            "weight_global_scale": outer,
            "input_global_scale": torch.ones(1),
        }
        scales = scales.view(FP8).float()
    else:
        parts, scales, outer = {"weight_scale": scales}, decompress_mx_scale(scales).float(), None
    levels = unpack_fp4_from_uint8(codes, outputs, inputs, torch.float32)
    arguments = QuantizationArgs(type="float", num_bits=4, strategy="group", group_size=size)
    return parts | {"weight_packed": codes}, dequantize(levels, scales, args=arguments, global_scale=outer)


def modelopt_nvfp4(weight, name):
    parts, values = compressed_fp4(weight, name, 16)
    outer = {"weight_scale_2": 1 / parts["weight_global_scale"][0], "input_scale": torch.tensor(1.0)}
    return {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"], **outer}, values


def fp4_config(name, size, strategy):
    weights = {"type": "float", "num_bits": 4, "group_size": size, "strategy": strategy}
    return compressed_config(f"{name}-pack-quantized", **weights)


BLOCKS = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [16, 32]}
POWERS = BLOCKS | {"scale_fmt": "ue8m0"}
SINGLE = {
    "fp8": Recipe(BLOCKS, block_fp8),
    "fp8-e8m0": Recipe(POWERS, partial(block_fp8, dtype=torch.uint8)),
    "fp4": Recipe(POWERS | {"expert_dtype": "fp4"}, fp4_experts),
    "compressed-mxfp4": Recipe(fp4_config("mxfp4", 32, "group"), partial(compressed_fp4, size=32)),
    "compressed-mxfp8": Recipe(
        compressed_config("mxfp8-quantized", type="float", num_bits=8, group_size=32),
        partial(block_fp8, scale="weight_scale", dtype=torch.uint8, block=(1, 32)),
    ),
    "compressed-nvfp4": Recipe(fp4_config("nvfp4", 16, "tensor_group"), partial(compressed_fp4, size=16)),
    "modelopt-nvfp4": Recipe({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
}
STACKED = {
    "mxfp4": Recipe(
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, mxfp4_blocks
    ),
    "stacked-fp8": SINGLE["fp8"],
    "transposed-fp8-e8m0": Recipe(POWERS, partial(block_fp8, dtype=torch.float8_e8m0fnu)),
    "stacked-fp4": Recipe(SINGLE["fp4"].config, partial(fp4_experts, scale="weight_scale_inv")),
}


@cache
def checkpoint(case):
    if case in SINGLE:
        return quantized(plain("qwen3_moe"), SINGLE[case])
    source, recipe = plain("gpt_oss" if case == "mxfp4" else "qwen3_moe"), STACKED[case]
    stored, values, folder = {}, source.model.state_dict(), new_folder()
    for name, weight in values.items():
        if weight.dim() == 3:
            parts, values[name] = recipe.quantize(weight, name)
            turn = (lambda x: x.mT) if case.startswith("transposed") else (lambda x: x)
            stored |= {name + f"_{part}".removeprefix("_weight"): turn(x) for part, x in parts.items()}
        elif weight.dim() == 2 and case != "mxfp4" and in_block(layer := name.removesuffix(".weight")):
            parts, values[name] = recipe.quantize(weight, layer)
            stored |= {f"{layer}.{part}": x for part, x in parts.items()}
        else:
            stored[name] = weight
    save_file({name: x.contiguous() for name, x in stored.items()}, folder / "model.safetensors")
    config = json.loads((source.folder / "config.json").read_text()) | {"quantization_config": recipe.config}
    (folder / "config.json").write_text(json.dumps(config))
    model = following_its_config(type(source.model)(source.model.config)).eval()
    model.load_state_dict(values)
    return Tiny(folder, model)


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
