import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests.support.families import tiny
from tests.support.tiny import assert_close, random_prompts

PROMPTS = random_prompts(5, 40, 1, 17, 33, 9, 21, 2)


@pytest.fixture(scope="module")
def llama():
    return tiny("llama")


def with_generation_config(folder, into, **fields):
    shutil.copytree(folder, into, dirs_exist_ok=True)
    (into / "generation_config.json").write_text(json.dumps(fields))
    return into


def tokens(outputs):
    return [output.token_ids for output in outputs]


def test_seeded_samples_depend_on_neither_layout_nor_batch_mates(load, llama):
    options = {"max_tokens": 12, "temperature": 0.8, "top_p": 0.9, "n": 2}
    model = load(llama.folder)
    together = tokens(model.generate(PROMPTS, seed=list(range(8)), **options))
    assert len(set(map(tuple, together))) == 16
    assert tokens(model.generate([PROMPTS[3]], seed=[3], **options)) == together[6:8]
    for layout in [{"tp": 2, "pp": 2}, {"pp": 3, "chunk_tokens": 7}, {"tp": 2, "dp": 2}]:
        assert (
            tokens(load(llama.folder, **layout).generate(PROMPTS, seed=list(range(8)), **options)) == together
        )


def test_each_prompt_has_its_own_stream_and_no_seed_means_fresh_ones(load, llama):
    model = load(llama.folder)
    seeded = [tokens(model.generate([[1, 2]] * 2, temperature=1, max_tokens=20, seed=5)) for _ in range(2)]
    assert seeded[0] == seeded[1] and seeded[0][0] != seeded[0][1]
    unseeded = [tokens(model.generate([[1, 2]], temperature=1, max_tokens=20)) for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_sampled_logprobs_are_reproduced_by_scoring(load, llama):
    model = load(llama.folder, 2, 2)
    outputs = model.generate(PROMPTS, max_tokens=9, temperature=0.6, top_k=20, seed=1)
    whole = [ids + output.token_ids for ids, output in zip(PROMPTS, outputs, strict=True)]
    for ids, output, scored in zip(whole, outputs, model.logprobs(whole, temperature=0.6), strict=True):
        expected = (llama.logits(ids)[:-1] / 0.6).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert_close(scored, expected)
        assert_close(torch.tensor(output.logprobs), expected[-9:])


def test_a_cached_prefix_changes_no_result(load, llama):
    model = load(llama.folder, pp=2)
    first, again = (model.generate([PROMPTS[1]], max_tokens=5)[0] for _ in range(2))
    assert (model.stats()["cached_tokens"], model.stats()["computed_tokens"]) == (32, 2 * 44 - 32)
    assert_close(again.logprobs, first.logprobs)
    assert first.token_ids == again.token_ids == llama.greedy(PROMPTS[1], 5)
    model.release_cache()
    assert model.generate([PROMPTS[1]], max_tokens=5)[0].token_ids == first.token_ids
    assert model.stats()["cached_tokens"] == 32


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 0.1), ("float16", 0.01)])
def test_logprobs_are_near_the_reference_and_move_little_with_layout_and_batch_mates(
    load, llama, dtype, bound
):
    ids = PROMPTS[1]
    lone = load(llama.folder, dtype=dtype).logprobs([ids])[0]
    assert (lone - llama.logits(ids)[:-1].log_softmax(-1)[range(39), ids[1:]]).abs().max() <= bound
    for tp in (1, 2):
        assert (load(llama.folder, tp, dtype=dtype).logprobs(PROMPTS)[1] - lone).abs().max() <= bound


def test_every_stop_token_of_the_generation_config_ends_an_output(load, llama, tmp_path):
    greedy = [llama.greedy(ids, 6) for ids in PROMPTS[:2]]
    stops = [greedy[0][2], greedy[1][4]]
    model = load(with_generation_config(llama.folder, tmp_path, eos_token_id=stops), pp=2)
    for output, ids in zip(model.generate(PROMPTS[:2], max_tokens=6), greedy, strict=True):
        end = min(index for index, token in enumerate(ids) if token in stops)
        assert (output.token_ids, output.finish_reason) == (ids[: end + 1], "stop")
    ignoring = model.generate(PROMPTS[:2], max_tokens=6, ignore_eos=True)
    assert tokens(ignoring) == greedy and {output.finish_reason for output in ignoring} == {"length"}


def test_sampling_defaults_come_from_the_generation_config(load, llama, tmp_path):
    stored = {"temperature": 0.5, "top_k": 7, "top_p": 0.9}
    model = load(with_generation_config(llama.folder, tmp_path, do_sample=True, max_new_tokens=11, **stored))
    assert model.generate(PROMPTS, seed=3) == load(llama.folder).generate(
        PROMPTS, seed=3, max_tokens=11, **stored
    )


def test_a_repetition_penalty_is_honoured(load, llama, tmp_path):
    ids = list(PROMPTS[0])
    for _ in range(12):
        ids.append(
            RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([ids]), llama.logits(ids)[-1:]).argmax().item()
        )
    model = load(with_generation_config(llama.folder, tmp_path, repetition_penalty=1.5), pp=2)
    assert tokens(model.generate(PROMPTS[:1], max_tokens=12)) == [ids[5:]] != [llama.greedy(PROMPTS[0], 12)]


def test_a_generation_setting_that_is_not_built_is_refused_until_overridden(load, llama, tmp_path):
    folder = with_generation_config(llama.folder, tmp_path, num_beams=4)
    with pytest.raises(ValueError, match="num_beams=4"):
        load(folder).generate([[1]])
    assert load(folder, generation_config={"num_beams": None}).generate([[1]], max_tokens=1)


def test_generation_ends_at_the_longest_length(load, llama):
    output = load(llama.folder, max_length=10).generate([[1] * 7], max_tokens=10**9)[0]
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_prompts_of_every_kind_agree(load, llama):
    ids, model = PROMPTS[3], load(llama.folder, 2, 2, chunk_tokens=5)
    padded = {"input_ids": torch.tensor([[0, 0, *ids]]), "attention_mask": torch.tensor([[0, 0] + [1] * 17])}
    embedded = {"inputs_embeds": llama.model.get_input_embeddings()(torch.tensor(ids))}
    prompts = [ids, tuple(ids), torch.tensor(ids), torch.tensor(ids).numpy(), padded, embedded]
    assert tokens(model.generate(prompts, max_tokens=6)) == [llama.greedy(ids, 6)] * 6
    assert_close(model.logits([embedded])[0], llama.logits(ids))
    other = PROMPTS[1][:17]
    embedded = {"inputs_embeds": llama.model.get_input_embeddings()(torch.tensor(other))}
    assert tokens(model.generate([embedded], max_tokens=6)) == [llama.greedy(other, 6)]
    assert model.generate([]) == model.logits([]) == []


def test_hidden_states_come_from_whichever_stage_holds_them(load, llama):
    states = load(llama.folder, pp=3).hidden_states(PROMPTS[:2], layers=[2, 0, -1, 1])
    for found, ids in zip(states, PROMPTS, strict=False):
        expected = llama.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        assert_close(found, [expected[layer][0] for layer in (2, 0, 3, 1)])


BAD_REQUESTS = [
    ([[1, 101]], {}, "token id 101"),
    ([[-1]], {}, "token id -1"),
    ([[1], []], {}, "prompt 1 is empty"),
    ([[1] * 129], {}, "129 tokens.*128"),
    ([[1] * 128], {}, "128 tokens.*128"),
    ([[1.5]], {}, "1.5"),
    ([1, 2], {}, "inside a list"),
    (None, {}, "None"),
    ("text", {}, "no tokenizer"),
    ([{"input_ids": [[1], [2]]}], {}, "batch of 2"),
    ([{"input_ids": [1], "pixel_values": torch.ones(1)}], {}, "pixel_values"),
    ([{"inputs_embeds": torch.ones(2, 5)}], {}, r"\[length, 48\]"),
    ([[1]], {"temperature": -1}, "temperature.*-1"),
    ([[1]], {"temperature": float("nan")}, "temperature.*nan"),
    ([[1]], {"top_p": 0}, "top_p"),
    ([[1]], {"top_p": 1.5}, "top_p.*1.5"),
    ([[1]], {"top_k": -2}, "top_k.*-2"),
    ([[1]], {"repetition_penalty": 1e-40}, "repetition_penalty.*1e-40"),
    ([[1]], {"ignore_eos": "no"}, "ignore_eos.*'no'"),
    ([[1]], {"max_tokens": 0}, "max_tokens"),
    ([[1]], {"n": 0}, "n must"),
    ([[1]], {"seed": [1, 2]}, "2 seeds for 1"),
    ([[1]], {"stop": ""}, "empty string"),
    ([[1]], {"max_new_tokens": 3}, "max_new_tokens"),
    ([[1] * 60], {"max_tokens": 60}, "cache_bytes"),
]


def test_a_bad_request_names_its_cause_and_the_model_lives_on(load, llama):
    model = load(llama.folder, 2, 2, cache_bytes=20_000)
    for prompts, options, cause in BAD_REQUESTS:
        with pytest.raises(ValueError, match=cause):
            model.generate(prompts, **options)
    assert tokens(model.generate(PROMPTS[:1], max_tokens=4)) == [llama.greedy(PROMPTS[0], 4)]


def test_a_call_for_another_task_or_on_a_closed_model_says_so(load, llama):
    model = load(llama.folder, task="embed")
    with pytest.raises(ValueError, match="task='embed'"):
        model.generate([[1]])
    model.close()
    with pytest.raises(RuntimeError, match="closed"):
        model.embed([[1]])


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(load, llama, temperature):
    model = load(llama.folder)
    model.update_weights({"model.norm.weight": torch.full((48,), torch.nan)})
    with pytest.raises(RuntimeError, match="not finite"):
        model.generate([[1, 2]], temperature=temperature, top_p=0.5)


@pytest.mark.parametrize("pp", [1, 2])
def test_calls_from_several_threads_are_safe(load, llama, pp):
    model = load(llama.folder, pp=pp)

    def ask(ids):
        return model.generate([ids], max_tokens=8)[0].token_ids, model.logits([ids])[0]

    with ThreadPoolExecutor(4) as threads:
        for ids, (greedy, logits) in zip(PROMPTS, list(threads.map(ask, PROMPTS)), strict=True):
            assert greedy == llama.greedy(ids, 8)
            assert_close(logits, llama.logits(ids))
