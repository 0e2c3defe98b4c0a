"""Quantised checkpoints, against transformers on the dequantised weights and the formats' libraries."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from loaders.quantized.weight import unpack_fields
from tests.loaders.quantized.support import LAYER, checkpoint, edited, held_bytes, matrices, plain
from tests.support.checks import check
from tests.support.quantized import (
    RECIPES,
    Recipe,
    compressed_config,
    gptq_recipe,
    in_block,
    packed,
    quantized,
)
from tests.support.tiny import assert_close
from zoo.kernels.quantized.matrix import BandedMatrix, QuantizedMatrix

pytestmark = pytest.mark.filterwarnings(
    "ignore:the checkpoint asks for quantised activations", "error:the config has"
)


# Over tp=4, the 104 columns of down_proj and the 48 of o_proj are cut inside groups and inside words.
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_format_matches_transformers_when_cut_through_its_groups(load, recipe):
    check(load(checkpoint(recipe).folder, tp=4), checkpoint(recipe))


@pytest.mark.parametrize("recipe", RECIPES)
def test_weights_stay_quantised_in_the_bytes_that_were_planned(load, recipe):
    reference = checkpoint(recipe)
    model = load(reference.folder)
    assert sum(isinstance(matrix, QuantizedMatrix | BandedMatrix) for matrix in matrices(model)) == 2 * 4
    for name, weight in reference.model.state_dict().items():
        torch.testing.assert_close(model.get_weight(name), weight, rtol=1e-6, atol=1e-7)
    if not any(isinstance(matrix, BandedMatrix) for matrix in matrices(model)):  # no config tells of those
        assert zoo.plan(reference.folder, device="cpu").ranks[0].weight_bytes == held_bytes(model)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("biased", "gptq/act-order"),
        ("phi3", "awq"),
        ("gpt2", "gptq/act-order"),
        ("mixtral", "gptq/act-order"),
        ("mixtral", "fp8/block"),
    ],
)
def test_biases_fused_layers_transposed_layers_and_experts(load, family, recipe):
    reference = checkpoint(recipe, family)
    check(load(reference.folder, 2, 2), reference)
    check(load(reference.folder, kernels="torch"), reference)


def test_experts_take_the_bytes_that_were_planned(load):
    folder = checkpoint("fp8/block", "mixtral").folder
    assert zoo.plan(folder, device="cpu").ranks[0].weight_bytes == held_bytes(load(folder))


def test_a_quantised_embedding_and_head(load):
    usual = RECIPES["compressed/packed"]
    weights = usual.config["config_groups"]["group_0"]["weights"]
    config = compressed_config("pack-quantized", [], ["Linear", "Embedding"], **weights)
    reference = quantized(plain("llama"), Recipe(config, usual.quantize), chosen=lambda _: True)
    check(load(reference.folder, tp=2), reference)
    with torch.no_grad():
        last = reference.model.model(torch.tensor([[1, 2]])).last_hidden_state[0, -1]
    assert_close(load(reference.folder, task="embed").embed([[1, 2]])[0], last / last.norm())
    # The head stays quantised in memory, and both give back the values that their codes stand for.
    model = load(reference.folder)
    assert isinstance(model.module.head.table.matrix, QuantizedMatrix)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(model.get_weight(name), reference.model.state_dict()[name])
        assert not torch.equal(model.get_weight(name), plain("llama").model.state_dict()[name])


def test_stacked_layers_may_differ_in_bits_or_be_left_out(load):
    dynamic = {r"+:.*\.k_proj": {"bits": 8, "group_size": 32}, r"-:.*\.1\.mlp\.up_proj": {}}
    usual, wide = gptq_recipe(), gptq_recipe(8, 32)
    recipe = Recipe(
        usual.config | {"dynamic": dynamic},
        lambda weight, layer: (wide if layer.endswith("k_proj") else usual).quantize(weight, layer),
    )
    reference = quantized(
        plain("llama"), recipe, chosen=lambda name: in_block(name) and "1.mlp.up" not in name
    )
    model = load(reference.folder)
    check(model, reference)
    assert zoo.plan(reference.folder, device="cpu").ranks[0].weight_bytes == held_bytes(model)


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 8, "symmetric": False}),
        ("pack-quantized", {"num_bits": 3, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [8, 8]}),
    ],
)
def test_what_compressed_tensors_writes_is_read_as_it_reads_it(load, layout, weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(layout)
    generator = torch.Generator().manual_seed(0)

    def quantize(weight, _):
        outputs, inputs = weight.shape
        grids = {
            "group": (outputs, inputs // 8),
            "channel": (outputs, 1),
            "block": (outputs // 8, inputs // 8),
        }
        grid = grids.get(weights["strategy"], (1,))
        parts = {
            "weight": weight,
            "weight_scale": (1 + torch.rand(grid, generator=generator)) / 2**arguments.num_bits,
        }
        if not arguments.symmetric:
            parts["weight_zero_point"] = torch.randint(-4, 4, grid, generator=generator, dtype=torch.int8)
        parts = compressor.compress(parts, scheme)
        return parts, compressor.decompress(parts, scheme)["weight"].float()

    config = compressed_config(layout, **arguments.model_dump(mode="json"))
    reference = quantized(plain("llama"), Recipe(config, quantize))
    check(load(reference.folder, tp=2), reference)


@pytest.mark.parametrize("bits", range(1, 9))
def test_fields_of_any_size_are_unpacked(bits):
    values = torch.randint(2**bits, (3, 45), generator=torch.Generator().manual_seed(bits), dtype=torch.uint8)
    assert torch.equal(unpack_fields(packed(values, bits, 1), bits)[:, :45], values)


@pytest.mark.parametrize(
    ("recipe", "parts", "cause"),
    [
        ("gptq", {"qzeros": None}, f"lacks {LAYER}.qzeros"),
        ("gptq", {"bias": torch.ones(48)}, f"has {LAYER}.bias"),
        ("gptq/act-order", {"g_idx": None}, f"lacks {LAYER}.g_idx"),
        ("gptq/act-order", {"g_idx": torch.full((48,), 3, dtype=torch.int32)}, "g_idx names group 3"),
        ("fp8/tensor", {"weight_scale": None}, f"{LAYER}.(weight|input_scale)"),
        ("fp8/tensor", {"weight": torch.zeros(48, 48, dtype=torch.float8_e5m2)}, "float8_e5m2"),
        ("fp8/tensor", {"weight": torch.full((48, 48), torch.nan).to(torch.float8_e4m3fn)}, "holds NaN"),
        ("compressed/packed-asymmetric", {"weight_zero_point": None}, "lacks .*weight_zero_point"),
        ("bitsandbytes/int8", {"weight_format": torch.tensor(2, dtype=torch.uint8)}, "weight_format is 2"),
    ],
)
def test_damaged_layers_are_named(load, recipe, parts, cause):
    with pytest.raises(OSError, match=cause):
        load(edited(recipe, **parts))


def test_kv_scales_pass_through(load, recwarn):
    folder = edited("fp8/tensor")
    names = [f"model.layers.{layer}.self_attn.{kind}_proj.output_scale" for layer in (0, 1) for kind in "kv"]
    tensors = load_file(folder / "model.safetensors") | {name: torch.tensor(0.02) for name in names}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert len(load(folder, kv_cache_dtype="fp8").generate([[1, 2]], max_tokens=2)[0].token_ids) == 2
    assert not [warning for warning in recwarn if "no scales" in str(warning.message)]
