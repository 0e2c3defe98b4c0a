"""How a checkpoint says that it is quantised: older files and keys, other names, unknown settings."""

import json
import re
from functools import partial

import pytest
import torch

import zoo
from loaders.quantized import format_of, unread_settings
from tests.loaders.quantized.support import LAYER, checkpoint, edited, held_bytes, plain
from tests.models.vision import support as vision
from tests.support.checks import check
from tests.support.quantized import (
    RECIPES,
    Recipe,
    compressed_recipe,
    fp8,
    gptq_recipe,
    in_block,
    packed,
    write_quantized,
)
from tests.support.rewritten import respelt
from tests.support.tiny import new_folder

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint asks for quantised activations")


# Over tp=4, the 104 columns of down_proj and the 48 of o_proj are cut inside groups and inside words.
@pytest.mark.parametrize(
    ("recipe", "file", "fields"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 16}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 16, "zero_point": True}),
    ],
)
def test_older_config_files(load, recipe, file, fields):
    folder = edited(recipe, bias=torch.zeros(48))  # the bias that AutoGPTQ adds
    (folder / "config.json").write_text((plain("llama").folder / "config.json").read_text())
    (folder / file).write_text(json.dumps(fields))
    check(load(folder), checkpoint(recipe))


@pytest.mark.parametrize("recipe", ["fp8/tensor", "bitsandbytes/int8"])
def test_unquantised_activations_are_announced(load, recipe):
    with pytest.warns(UserWarning, match="keeps activations in the model's dtype"):
        load(checkpoint(recipe).folder)


@pytest.mark.parametrize(
    ("recipe", "config", "cause"),
    [
        ("gptq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"bits": 5}, "bits is 5"),
        ("gptq", {"bits": 8}, r"qweight has shape \[\d+, \d+\], but the config gives"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"dynamic": {"-:(": {}}}, "bad pattern"),
        ("gptq", {"dynamic": {"-:.*q_proj": {}}}, "leaves .*q_proj unquantised"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("fp8/block", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("fp8/block", {"weight_block_size": [128, 128]}, "weight_scale_inv has shape"),
        ("compressed/packed", {"format": "mxfp6-pack-quantized"}, "mxfp6-pack-quantized"),
        ("compressed/packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed/packed", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("compressed/packed", {"kv_cache_scheme": {"type": "int"}}, "kv_cache_scheme.type is 'int'"),
        ("compressed/packed", {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ("fp8/tensor", {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("fp8/block", {"expert_dtype": "int4"}, "expert_dtype is 'int4'"),
        ("bitsandbytes/fp4", {"bnb_4bit_quant_type": "af4"}, "af4"),
    ],
)
def test_other_schemes_are_refused_by_name(load, recipe, config, cause):
    with pytest.raises(ValueError, match=cause):
        load(edited(recipe, config))


def assert_holds(model, weights):
    for name, weight in weights.items():
        torch.testing.assert_close(model.get_weight(name), weight, rtol=1e-6, atol=1e-7)


def reconfigured(recipe, **fields):
    """A copy whose config has `fields` in place of its quantization_config."""
    folder = edited(recipe)
    config = json.loads((plain("llama").folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


@pytest.mark.parametrize("case", ["llava", "qwen2_vl"])
@pytest.mark.parametrize("method", ["compressed-tensors", "gptq"])
def test_a_config_may_use_newer_names_than_the_tensors(load, case, method):
    reference, folder = vision.tiny(case), new_folder()
    pattern = r"model\.language_model\..*\.k_proj"
    if method == "gptq":
        usual, wide = gptq_recipe(), gptq_recipe(8)
        config = usual.config | {"dynamic": {f"+:{pattern}": {"bits": 8}}}
    else:
        usual, wide = compressed_recipe(), compressed_recipe(8)
        names = [name for name, _ in reference.model.named_modules() if name.endswith("self_attn.q_proj")]
        groups = {
            "named": usual.config["config_groups"]["group_0"] | {"targets": names},
            "matched": wide.config["config_groups"]["group_0"] | {"targets": [f"re:{pattern}"]},
        }
        config = usual.config | {"config_groups": groups}
    recipe = Recipe(
        config, lambda weight, layer: (wide if "k_proj" in layer else usual).quantize(weight, layer)
    )
    chosen = re.compile(r"model\.layers\.\d\.self_attn\.[qk]_proj").search
    weights = write_quantized(reference.folder, folder, recipe, chosen)
    assert not any(name.startswith("model.language_model") for name in weights)
    assert_holds(load(folder), {name: weight for name, weight in weights.items() if "_proj" in name})
    (keys,) = (name for name in weights if name.endswith("model.layers.0.self_attn.k_proj.weight"))
    assert format_of(config).scheme(keys.removesuffix(".weight")).bits == 8  # as `zoo.plan` asks


@pytest.mark.parametrize("nested", [False, True])
def test_the_older_key_compression_config(load, nested):
    section = RECIPES["compressed/packed"].config
    older = {"quantization_config": section, "sparsity_config": {"format": "dense"}} if nested else section
    model = load(reconfigured("compressed/packed", compression_config=older))
    assert_holds(model, checkpoint("compressed/packed").model.state_dict())
    model.save(folder := new_folder(), dtype="float32")
    assert (
        not {"compression_config", "quantization_config"}
        & json.loads((folder / "config.json").read_text()).keys()
    )


def test_a_dequantised_model_that_kept_the_older_key_is_still_trainable(load):
    folder, source = new_folder(), plain("llama").folder
    left = {"compression_config": RECIPES["compressed/packed"].config, "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | left))
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    assert_holds(load(folder, trainable=True), plain("llama").model.state_dict())


def _modelopt_blocks(weight, layer):
    parts, values = fp8(weight, layer, 128, 128)
    return parts | {"weight_scale": parts["weight_scale"][:, None, :, None]}, values


@pytest.mark.parametrize(
    ("algorithm", "quantize"),
    [("FP8", fp8), ("FP8_PER_CHANNEL_PER_TOKEN", partial(fp8, rows=1)), ("FP8_PB_WO", _modelopt_blocks)],
)
def test_modelopts_fp8_in_both_its_spellings(load, algorithm, quantize):
    own = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "*.1.mlp*"]}
    producer = {"producer": {"name": "modelopt", "version": "0.29.0"}}
    flat = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": own["exclude_modules"]}
    flat |= {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
    for config in (producer | flat, producer | {"quantization": own}):
        folder, recipe = new_folder(), Recipe(config, quantize)
        weights = write_quantized(
            plain("llama").folder, folder, recipe, chosen=lambda name: in_block(name) and "1.mlp" not in name
        )
        model = load(folder)
        assert_holds(model, weights)
        assert zoo.plan(folder, device="cpu").ranks[0].weight_bytes == held_bytes(model)


@pytest.mark.parametrize(
    ("bits", "writer", "offsets"),
    [
        (4, None, ["0001" * 8]),
        (4, "gptqmodel:2.2.0", ["0001" * 8]),
        (2, "gptqmodel:7.7.0", ["01" * 16]),
        (8, "gptqmodel:4.0.0-dev", ["00000001" * 4]),
        (3, "gptqmodel:2.2.0", [("001" * 11)[:32], ("100" * 11)[:32], ("010" * 11)[:32]]),
        (3, "gptqmodel:7.0.0", None),
        (4, "gptqmodel:7.8.0", None),
    ],
)
def test_a_gptq_v1_zero_point_of_0_is_read_as_its_writer_stored_it(load, bits, writer, offsets):
    """`offsets` are subtracted from a row's words in turn. With none, 1 is subtracted from each field."""

    def quantize(weight, layer):
        generator = torch.Generator().manual_seed(0)
        codes, zeros = (
            torch.randint(2**bits, shape, generator=generator) for shape in (weight.shape, (48, 1))
        )
        zeros[::5], scales = 0, torch.full((48, 1), 2.0**-bits).half()
        words = packed(zeros.T if offsets else (zeros.T - 1) % 2**bits, bits, 1).long()
        for place, offset in enumerate(offsets or ()):
            words[:, place :: len(offsets)] -= int(offset, 2)
        parts = {"qweight": packed(codes.T, bits, 0), "qzeros": words.int(), "scales": scales.T}
        return parts, (codes - zeros) * scales.float()

    config = gptq_recipe(bits, -1).config | ({"meta": {"quantizer": [writer]}} if writer else {})
    folder = new_folder()
    weights = write_quantized(plain("llama").folder, folder, Recipe(config, quantize), LAYER.__eq__)
    assert_holds(load(folder, tp=2), {f"{LAYER}.weight": weights[f"{LAYER}.weight"]})


def test_the_settings_that_the_tools_write_are_all_known(load):
    import transformers
    from compressed_tensors.quantization import QuantizationConfig

    written = {
        "gptq": transformers.GPTQConfig(4, group_size=16, dataset="c4").to_dict(),
        "awq": transformers.AwqConfig(group_size=16).to_dict(),
        "fp8/block": transformers.FineGrainedFP8Config(weight_block_size=(10, 20)).to_dict(),
        "bitsandbytes/fp4": transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict(),
        "bitsandbytes/int8": transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict(),
        "compressed/packed": QuantizationConfig(**RECIPES["compressed/packed"].config).model_dump(
            mode="json"
        ),
    }
    for recipe, section in written.items():
        assert [name for name in unread_settings(section) if section.get(name.split(".")[1])] == []
        model = load(reconfigured(recipe, quantization_config=section), kernels="torch")
        assert_holds(model, {f"{LAYER}.weight": checkpoint(recipe).model.get_parameter(f"{LAYER}.weight")})


@pytest.mark.filterwarnings("error")
def test_a_setting_that_the_formats_readers_ignore_is_silent(load):
    leftovers = {"shuffled": True, "dynamic": {".*": {"shuffled": 1}}, "hyb_act": False, "gptaq": True}
    check(load(edited("gptq", leftovers)), checkpoint("gptq"))


def _with_group(**changes):
    group = RECIPES["compressed/packed"].config["config_groups"]["group_0"]
    weights = group["weights"] | changes.pop("weights", {})
    return {"config_groups": {"group_0": group | {"weights": weights} | changes}}


@pytest.mark.parametrize(
    ("recipe", "config", "name"),
    [
        ("fp8/block", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ("fp8/block", {"store_dtype": "mxfp4"}, "store_dtype"),
        ("gptq", {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "adapter"),
        ("compressed/packed", _with_group(weights={"codebook": "e8"}), "codebook"),
        ("compressed/packed", _with_group(rotation="hadamard"), "rotation"),
    ],
)
def test_a_setting_that_they_read_is_refused_until_it_is_dropped(load, recipe, config, name):
    folder = edited(recipe, config)
    for call in (load, zoo.plan):
        with pytest.raises(ValueError, match=re.escape(f"config={{'{name}': None}}")):
            call(folder)
    weight = {f"{LAYER}.weight": checkpoint(recipe).model.get_parameter(f"{LAYER}.weight")}
    assert_holds(load(folder, config={name: None}, kernels="torch"), weight)


def test_config_amends_the_stored_settings_and_refuses_a_misspelt_one(load):
    folder = edited("gptq", {"rotation": "hadamard", "group_size": 4})
    change = {"rotation": None, "group_size": 16}
    check(load(folder, config={"quantization_config": change}), checkpoint("gptq"))
    with pytest.raises(ValueError, match="config= sets quantization_config.grop_size"):
        zoo.plan(folder, config={"quantization_config": change | {"grop_size": 16}})


def test_gptqmodels_name_for_the_method_is_read():
    with pytest.raises(ValueError, match="method is 'qqq'"):
        format_of({"method": "qqq", "bits": 4})


@pytest.mark.parametrize(
    "fields",
    [
        {"per_channel": True, "reduce_range": True, "per_model_config": {"model": {"weight_type": "QInt8"}}},
        {"modes": ["fp16", "q8"], "block_size": None, "is_symmetric": True},
    ],
)
def test_the_settings_of_an_onnx_export_are_neither_read_nor_deleted(load, fields):
    folder = respelt(plain("llama"))
    (folder / "quantize_config.json").write_text(json.dumps(fields))
    model = load(folder, trainable=True)
    assert_holds(model, plain("llama").model.state_dict())
    model.save(folder)
    assert json.loads((folder / "quantize_config.json").read_text()) == fields
