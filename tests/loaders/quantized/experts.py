"""Tiny checkpoints with FP8, MXFP4 and NVFP4 experts, which other libraries dequantise for the reference."""

import json
from functools import cache, partial

import torch
from safetensors.torch import save_file

from tests.support.quantized import FP8, Recipe, compressed_config, in_block, quantized
from tests.support.tiny import Tiny, following_its_config, new_folder, random_model, saved

# Over tp=3, an expert's 64 columns are cut inside groups, and inside a byte.
SIZES = {"hidden_size": 96, "num_key_value_heads": 3, "num_hidden_layers": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96, "head_dim": 16, "swiglu_limit": 1.0},
}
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
