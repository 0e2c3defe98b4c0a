"""Images in the engine: chunks, the prefix cache, and work that is done once."""

import pytest
import torch

import zoo
from tests.models.vision.support import (
    FAMILIES,
    check,
    check_outputs,
    continued,
    each,
    greedy,
    logits_of,
    mixed,
    random_model,
    sample,
    tiny,
    tower_of,
)
from tests.support.networks import network_of
from tests.support.on_ranks import captured_steps, engine_holdings
from tests.support.tiny import assert_close
from zoo.blocks.vision.cross import CrossAttention


def calls_of(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("case", each())
def test_an_image_of_16_tokens_is_prefilled_in_chunks_of_5_by_one_run_of_the_tower(load, case):
    model, prompts = (
        load(tiny(case).folder, chunk_tokens=5, prefix_cache=False),
        [sample(case, 3, "image", 9)],
    )
    calls = calls_of(tower_of(model))
    check_outputs(tiny(case).model, prompts * 3, greedy(model, prompts, n=3))
    assert len(calls) == 1


@pytest.mark.parametrize("case", each())
def test_the_prefix_cache_tells_images_of_one_size_apart(load, case):
    model = load(tiny(case).folder)
    prompts = [sample(case, 17, "image", 20, seed=seed) for seed in (0, 1)]
    assert torch.equal(*(inputs["input_ids"] for inputs in prompts))
    for batch in (prompts[:1], prompts[1:], prompts):
        check_outputs(tiny(case).model, batch, greedy(model, batch))


@pytest.mark.parametrize("case", each(case for case in FAMILIES if case != "mllama"))
def test_a_cached_image_needs_no_tower(load, case):
    model, first = load(tiny(case).folder), continued(sample(case, 3, "image", 4), [4] * 12)
    calls = calls_of(tower_of(model))
    for inputs in (first, continued(first, [5, 6, 7])):
        check_outputs(tiny(case).model, [inputs], greedy(model, [inputs]))
    assert len(calls) == 1


def test_a_prefix_seen_in_both_directions_is_not_shared_with_one_that_ends_otherwise(load):
    model, first = load(tiny("paligemma").folder), sample("paligemma", "image", 24)
    second = first | {"input_ids": first["input_ids"].index_fill(1, torch.tensor(35), 1)}
    plain = {"input_ids": first["input_ids"][:, 16:]}
    prompts = [first, second, plain, plain | {"token_type_ids": first["token_type_ids"][:, 16:]}]
    check(model, tiny("paligemma").model, prompts)


@pytest.mark.parametrize("images", [True, False])
def test_a_paligemma_prompt_with_no_suffix_is_all_prefix(load, images):
    inputs = sample("paligemma", *["image"] * images, 5)
    marked = inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}
    (logits,) = load(tiny("paligemma").folder).logits(
        [marked | {"token_type_ids": None} if images else marked]
    )
    assert_close(logits, logits_of(tiny("paligemma").model, marked).detach())


def test_cross_attention_keys_are_computed_once_for_a_prompt(load):
    model = load(tiny("mllama").folder, chunk_tokens=5)
    calls = [
        calls_of(module.kv) for module in network_of(model).modules() if isinstance(module, CrossAttention)
    ]
    greedy(model, [sample("mllama", 3, "image", 9)], n=2)
    assert list(map(len, calls)) == [1, 1]


@pytest.mark.parametrize("case", each(["qwen2_5_vl", "mllama", "qwen3_vl", "qwen3_5", "gemma4"]))
def test_captured_steps_serve_text_and_images_in_turn(load, case):
    model, (text, image, _) = load(tiny(case).folder), mixed(case)
    for prompts in ([text], [image], [text], [text, image] * 3):
        check_outputs(tiny(case).model, prompts, greedy(model, prompts))


@pytest.mark.parametrize(
    "case",
    each(
        [
            "qwen2_vl",
            "mllama",
            "qwen3_vl",
            "qwen3_vl_moe",
            "qwen3_5",
            "qwen3_5_moe",
            "gemma4/experts",
            "mistral3",
        ]
    ),
)
def test_sequences_that_give_way_resume_and_no_rank_keeps_their_images(load, case):
    room = 2**17 + 2**15 if case.startswith("qwen3_5") else 2**16  # its slots take half
    model = load(tiny(case).folder, 1, 2, max_length=64, cache_bytes=room, chunk_tokens=16)
    prompts = [sample(case, 2, "image", 3 + seed, seed=seed) for seed in range(3)]
    outputs = greedy(model, prompts, n=2, max_tokens=30)
    check_outputs(tiny(case).model, [inputs for inputs in prompts for _ in range(2)], outputs)
    assert model._client.call(engine_holdings) == [0, 0]


@pytest.mark.parametrize("case", ["llava", "mllama"])
def test_a_weight_update_drops_the_features_of_a_request_in_flight(load, case):
    model, other, inputs = load(tiny(case).folder, 1, 2), random_model(case, seed=1), mixed(case)[1]
    (tracked,) = model._generator.requests.for_prompts(
        [inputs], {"max_tokens": 60, "ignore_eos": True}, streamed=True
    )
    model._client.add([tracked])
    model._client.wait(lambda: tracked.builder.token_ids)
    model.update_weights(other.state_dict())
    model._client.wait(lambda: tracked.done)
    output = tracked.builder.output
    old = output.weight_versions.index(1)
    (fresh,) = greedy(model, [continued(inputs, output.token_ids[:old])], max_tokens=5)
    check_outputs(other, [continued(inputs, output.token_ids[:old])], [fresh])
    assert_close(output.logprobs[old : old + 5], fresh.logprobs)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)])
def test_decode_steps_that_attend_to_images_are_captured(load, tp, pp):
    model, (text, *images) = load(tiny("mllama").folder, tp, pp, chunk_tokens=7), mixed("mllama")
    prompts = [*images, text]
    check_outputs(tiny("mllama").model, prompts, greedy(model, prompts, max_tokens=20))
    for steps in model._client.call(captured_steps):
        assert any(image_pages for *_, image_pages in steps)


def test_images_whose_keys_do_not_fit_the_cache_are_still_attended_to(load):
    inputs, token_bytes = (
        sample("mllama", 2, "image", 3),
        zoo.plan(tiny("mllama").folder).ranks[0].token_bytes,
    )
    model = load(tiny("mllama").folder, cache_bytes=16 * token_bytes)
    check_outputs(tiny("mllama").model, [inputs] * 2, greedy(model, [inputs], n=2))
    assert model._client.call(captured_steps) == [[]]


def test_a_repetition_penalty_passes_over_a_placeholder_that_the_head_lacks(load):
    (output,) = greedy(
        load(tiny("mllama").folder), mixed("mllama")[1:2], repetition_penalty=1e6, max_tokens=5
    )
    assert len(set(output.token_ids)) == 5
