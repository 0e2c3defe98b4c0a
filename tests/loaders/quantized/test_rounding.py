"""`quantize=`: what the codes are, and that they are what runs, what is planned and what is saved."""

import pytest
import torch
import transformers

import zoo
from tests.support.checks import PROMPTS, check
from tests.support.command import run_zoo
from tests.support.encoders import TEXTS, old_folder
from tests.support.families import MAIN_CASES, tiny
from tests.support.matrix import run
from tests.support.tiny import Tiny, assert_close, new_folder, random_model, saved
from tests.training.support import SAMPLES, mean_loss

FLOATS = {"dtype": "float32", "activations": "float"}


def widened(model):
    model.save(folder := new_folder(), dtype="float32")
    return folder


def in_transformers(model):
    return Tiny(folder := widened(model), transformers.AutoModelForCausalLM.from_pretrained(folder))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.008), ("int4", 0.1)])
def test_every_matrix_is_rounded_alike_at_any_layout(load, quantize, bound):
    reference = tiny("llama")  # no group divides its widths
    alone, split = (load(reference.folder, *at, quantize=quantize, **FLOATS) for at in [(1, 1), (2, 2)])
    rounded = in_transformers(alone)
    weights, others = rounded.model.state_dict(), in_transformers(split).model.state_dict()
    for key, plain in reference.model.state_dict().items():
        assert torch.equal(weights[key], others[key])
        assert 0 < error(weights[key], plain) < bound if plain.dim() > 1 else torch.equal(weights[key], plain)
    check(split, rounded)


@pytest.mark.parametrize("case", [run(case, quick=case in ("gpt2", "gpt_oss")) for case in MAIN_CASES])
def test_a_family_computes_with_its_codes(load, case):
    folder = tiny(case).folder
    split = load(folder, 2, 2, quantize="int4", **FLOATS)
    before = load(folder, dtype="float32").logits(PROMPTS[1:2])[0]
    expected = load(widened(load(folder, quantize="int4", **FLOATS))).logits(PROMPTS[1:2])[0]
    assert_close(split.logits(PROMPTS[1:2])[0], expected)
    assert error(expected, before) > 1e-3
    integers = load(folder, quantize="int4", dtype="float32")
    assert 0 < error(integers.logits(PROMPTS[1:2])[0][0], expected[0]) < 0.15


def test_with_integers_a_request_does_not_depend_on_its_batch(load):
    model = load(tiny("mixtral").folder, quantize="int8", dtype="bfloat16", exact=True)
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    together = model.generate(PROMPTS, **options)
    assert [own.logprobs for own in together] == [
        model.generate([ids], **options)[0].logprobs for ids in PROMPTS
    ]


@pytest.mark.parametrize("activations", ["int8", "float"])
def test_the_plan_counts_the_bytes_that_are_held(load, activations):
    options = {"quantize": "int4", "activations": activations, "dtype": "bfloat16"}
    folder = saved(random_model("llama", hidden_size=192, intermediate_size=256, vocab_size=128)).folder
    matrices = [own.packed for own in load(folder, **options).module.modules() if hasattr(own, "packed")]
    planned, norms = zoo.plan(folder, device="cpu", **options).ranks[0].weight_bytes, 7 * 192 * 2
    assert planned == sum(matrix.nbytes for matrix in matrices) + norms


@pytest.mark.parametrize(
    ("model_type", "fields", "quantize"),
    [
        run("llama", {"intermediate_size": 80}, "int4", quick=True),
        run("llama", {"intermediate_size": 51, "tie_word_embeddings": True}, "int8", quick=True),
        run(
            "qwen3",
            {"intermediate_size": 64, "num_key_value_heads": 3, "tie_word_embeddings": True},
            "int4",
            quick=False,
        ),
        run("mixtral", {"intermediate_size": 64, "num_key_value_heads": 3}, "int4", quick=True),
    ],
)
def test_an_export_has_the_same_values_in_transformers_and_in_zoo(
    load, tmp_path, model_type, fields, quantize
):
    pytest.importorskip("compressed_tensors")
    folder = saved(random_model(model_type, **fields)).folder
    assert run_zoo("export", folder, tmp_path, "--quantize", quantize)[0] == 0
    reference = in_transformers(load(folder, quantize=quantize, **FLOATS))
    check(load(tmp_path, 2, **FLOATS), reference, PROMPTS[1:2])
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for name, weight in [*reference.model.named_parameters(), *peer.named_parameters()]:
        if ".experts." in name:  # transformers holds these in the type of their scales
            weight.data = weight.bfloat16().float()
    assert_close(Tiny(tmp_path, peer).logits(PROMPTS[1]), reference.logits(PROMPTS[1]))
    assert (tmp_path / "model.safetensors").stat().st_size < (folder / "model.safetensors").stat().st_size


def test_a_save_names_what_it_cannot_keep_packed(load, tmp_path):
    model = load(tiny("gpt2").folder, quantize="int8", **FLOATS)
    with pytest.warns(UserWarning, match=r"no packed form for .*c_attn\.weight"):
        model.save(tmp_path)
    check(model, Tiny(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)))


def test_an_encoder(load):
    folder = old_folder()
    found, expected = (load(folder, **options).embed(TEXTS) for options in ({"quantize": "int8"}, {}))
    assert 0 < error(found, expected) < 0.03


def test_a_lora_trains_on_the_codes(load):
    model = load(tiny("llama").folder, 2, quantize="int4", trainable=True, lora={"r": 2}, **FLOATS)
    reference = in_transformers(load(tiny("llama").folder, quantize="int4", **FLOATS))
    optimizer, loss = model.optimizer(lr=0.01), model.forward_backward(SAMPLES)
    assert_close(loss, mean_loss(reference.model, SAMPLES).item())
    optimizer.step()
    assert model.evaluate(SAMPLES) < loss


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "quantize.*int8"),
        ({"activations": "int8"}, "pass quantize="),
        ({"quantize": "int8", "activations": "int8", "kernels": "torch"}, "needs all ranks on CPUs"),
        ({"quantize": "int8", "trainable": True}, "lora"),
    ],
)
def test_what_cannot_be_done_is_refused(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny("llama").folder, **options)


def test_a_weight_that_is_not_finite_is_named(load):
    model = random_model("llama", intermediate_size=32)
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj.*not finite"):
        load(saved(model).folder, quantize="int4")
