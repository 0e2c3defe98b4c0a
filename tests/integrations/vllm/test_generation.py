"""Our definitions inside real vLLM, against transformers and against vLLM's own Llama."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.integrations.vllm.support import (
    NEW_TOKENS,
    PROMPTS,
    assert_matches,
    changed,
    generate,
    lacking_in,
    serving_classes,
)
from tests.support.families import CASES, LLAMA, tiny
from tests.support.quantized import gptq_recipe, quantized
from tests.support.tiny import assert_close, random_model, saved
from zoo.kernels.cpu.library import supported_levels

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def even_llama():
    """A Llama that vLLM's own model can split. Our split of its vocabulary is uneven."""
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
    return saved(random_model("llama", **sizes, tie_word_embeddings=True))


@pytest.mark.parametrize("case", CASES)
def test_every_family_matches_transformers(engine, case):
    if need := lacking_in(tiny(case).folder):
        pytest.skip(f"left to vLLM's own definition, since it needs {need}")
    llm = engine(tiny(case).folder, max_num_batched_tokens=16, max_num_seqs=4)  # prompts come in chunks
    assert serving_classes(llm) == ["ZooForCausalLM"]
    prompts = [ids for ids in PROMPTS if len(ids) + NEW_TOKENS <= llm.model_config.max_model_len]
    assert_matches(generate(llm, prompts), tiny(case), prompts)


def test_vllm_keeps_its_own_model_unless_asked(engine, even_llama):
    llm = engine(even_llama.folder, config_format="auto", enforce_eager=True)
    assert serving_classes(llm) == ["LlamaForCausalLM"]


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_match_vllms_own_llama(engine, even_llama, split):
    ours = engine(even_llama.folder, enforce_eager=True, **{split: 2})
    assert serving_classes(ours) == ["ZooForCausalLM"] * 2
    results = generate(ours)
    assert_matches(results, even_llama)

    # vLLM's own stages fail on a CPU if eager. Tracing with no compiler behind it is the quickest way round.
    tracing = {"mode": 2, "backend": "eager"}
    theirs = engine(even_llama.folder, config_format="auto", compilation_config=tracing, **{split: 2})
    assert serving_classes(theirs) == ["LlamaForCausalLM"] * 2
    for (tokens, logprobs), (their_tokens, their_logprobs) in zip(results, generate(theirs), strict=True):
        assert tokens == their_tokens
        assert_close(logprobs, their_logprobs)


def test_a_family_is_built_under_torchs_usual_defaults(engine):
    llm = engine(tiny("llama").folder, dtype="bfloat16")
    (rotaries,) = llm.apply_model(lambda model: model.blueprint.rotaries)
    assert {rotary.frequencies.table.dtype for rotary in rotaries} == {torch.float32}


def test_overrides_reach_the_family(engine):
    rope = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
    reference = saved(random_model("llama", **LLAMA, rope_parameters=rope, rms_norm_eps=0.1))
    llm = engine(tiny("llama").folder, hf_overrides={"rope_parameters": rope, "rms_norm_eps": 0.1})
    assert_matches(generate(llm), reference)


def test_rotary_that_depends_on_length_stops_where_it_is_stable(engine, monkeypatch):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    reference = saved(random_model("llama", **LLAMA, rope_parameters=rope, max_position_embeddings=48))
    llm = engine(reference.folder)
    assert llm.model_config.max_model_len == 48
    assert_matches(generate(llm), reference)
    with pytest.raises(ValueError, match="max_model_len is 49, but .* only up to 48"):
        engine(reference.folder, max_model_len=49, hf_overrides={"model_max_length": 192})


@pytest.mark.skipif("avx512" not in supported_levels(), reason="vLLM has no FP8 cache on this CPU")
@pytest.mark.parametrize("place", ["checkpoint", "file"])
def test_kv_scales_bring_large_values_into_an_fp8_cache(engine, even_llama, tmp_path, place):
    folder = changed(even_llama.folder)
    tensors = load_file(folder / "model.safetensors")
    gain = 2.0**12  # the same model, but with values far past the 448 that FP8 holds
    for layer in range(3):
        at = f"model.layers.{layer}.self_attn"
        for name, factor in {"q": 1 / gain, "k": gain, "v": gain, "o": 1 / gain}.items():
            tensors[f"{at}.{name}_proj.weight"] *= factor
        if place == "checkpoint":
            tensors |= {f"{at}.{name}_scale": torch.tensor(gain) for name in "kv"}
    save_file(tensors, folder / "model.safetensors")
    cache = {"dtype": "float8_e4m3fn", "scaling_factor": {0: dict.fromkeys(range(3), gain)}}
    (tmp_path / "scales.json").write_text(json.dumps({"model_type": "llama", "kv_cache": cache}))
    additional_config = {"kv_scales": str(tmp_path / "scales.json")} if place == "file" else {}

    fp8 = {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    ones = {"dtype": "float8_e4m3fn", "scaling_factor": {0: dict.fromkeys(range(3), 1.0)}}
    (tmp_path / "ones.json").write_text(json.dumps({"model_type": "llama", "kv_cache": ones}))
    unit_scales = {"kv_scales": str(tmp_path / "ones.json")}
    expected = generate(engine(even_llama.folder, additional_config=unit_scales, **fp8))
    results = generate(engine(folder, additional_config=additional_config, **fp8))
    for (tokens, logprobs), (plain_tokens, plain_logprobs) in zip(results, expected, strict=True):
        assert tokens == plain_tokens
        assert_close(logprobs, plain_logprobs)


def test_a_quantised_checkpoint_is_read_by_our_loader(engine, even_llama):
    reference = quantized(even_llama, gptq_recipe())
    assert_matches(generate(engine(reference.folder)), reference)


def test_a_missing_tensor_is_named(engine):
    folder = changed(tiny("llama").folder, attention_bias=True)
    with pytest.raises(OSError, match=r"lacks model\.layers\.0\.self_attn\.q_proj\.bias"):
        engine(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "It takes tp=1, 3, 6"),
        ({"quantization": "fp8"}, "quantization='fp8'"),
        ({"load_format": "dummy"}, "load_format='dummy'"),
        ({"enable_lora": True}, "enable_lora"),
        ({"enable_prompt_embeds": True}, "enable_prompt_embeds"),
        ({"disable_sliding_window": True}, "disable_sliding_window"),
        ({"convert": "classify"}, "convert='classify'"),
        ({"additional_config": {"kv_scales": "scales.json"}}, "kv_scales are for an FP8 cache"),
    ],
)
def test_options_that_would_not_be_honoured_are_refused(engine, options, message):
    with pytest.raises(ValueError, match=message):
        engine(tiny("llama").folder, **options)
