"""Biases, penalties, top log-probs and constraints, for each request of a shared batch."""

import json
import re
from functools import cache
from typing import Literal

import pydantic
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import vocabularies
from tests.support.families import LLAMA
from tests.support.on_ranks import always_draft, plan_ahead
from tests.support.tiny import assert_close, random_model, random_prompts, saved
from tests.support.worded import worded

PROMPT = random_prompts(9, vocabulary=100)[0]
ADJUSTED = [
    {},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.4, "presence_penalty": 2, "repetition_penalty": 1.3},
    {"logit_bias": {3: 2.5, 7: 100}, "stop": [7], "min_tokens": 11},
    {"logit_bias": dict.fromkeys(range(90), -torch.inf), "frequency_penalty": 0.3},
]


def by_the_formulas(options, count):
    """Greedy tokens with vLLM's meaning of each option, and the log-probs of the model alone."""
    ids, rows, stops = [], [], options.get("stop", [])
    while len(ids) < count and not set(ids[-1:]) & set(stops):
        logits = worded().logits(PROMPT + ids)[-1]
        rows.append(logits.log_softmax(-1))
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        if len(ids) < options.get("min_tokens", 0):
            logits[stops] = -torch.inf
        for token in set(PROMPT + ids):
            logits[token] *= options.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
        for token in set(ids):
            logits[token] -= options.get("presence_penalty", 0)
            logits[token] -= options.get("frequency_penalty", 0) * ids.count(token)
        ids.append(int(logits.argmax()))
    return ids, torch.stack(rows)


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2, "cache_bytes": 20_000, "max_length": 64}])
def test_each_request_of_a_batch_has_its_own_adjustments_and_top_logprobs(load, layout):
    model = load(worded().folder, **layout)
    with model._client.turn():
        requests = [
            model.submit(PROMPT, max_tokens=30, top_logprobs=k, **own) for k, own in enumerate(ADJUSTED)
        ]
    for k, (request, options) in enumerate(zip(requests, ADJUSTED, strict=True)):
        output, (ids, logprobs) = request.result(), by_the_formulas(options, 30)
        assert output.token_ids == ids
        assert_close(torch.tensor(output.logprobs), logprobs[range(len(ids)), ids])
        if k:
            assert [list(top) for top in output.top_logprobs] == logprobs.topk(k).indices.tolist()
            assert_close(
                torch.tensor([[*top.values()] for top in output.top_logprobs]), logprobs.topk(k).values
            )
            assert [top for delta in request for top in delta.top_logprobs] == output.top_logprobs
    assert requests[0].result().top_logprobs is None and len(requests[3].result().token_ids) == 12

    scored, best = model.logprobs([PROMPT, [1]], top=3, temperature=0.5), (worded().logits(PROMPT)[:-1] * 2)
    assert_close(scored[0].logprobs, model.logprobs([PROMPT], temperature=0.5)[0])
    assert torch.equal(scored[0].top_ids, best.topk(3).indices) and scored[1].top_ids.shape == (0, 3)
    assert_close(scored[0].top_logprobs, best.log_softmax(-1).topk(3).values)


def test_a_stop_text_counts_only_after_min_tokens(load):
    output = load(worded().folder).generate([PROMPT], logit_bias={7: 100}, stop="7", min_tokens=3)[0]
    assert (output.token_ids, output.text.count("7"), output.finish_reason) == ([7] * 4, 3, "stop")


@cache
def spelling():
    """A model whose tokens are the bytes, a few pairs, and an end. It has more rows than tokens."""
    reference = saved(
        random_model("llama", **LLAMA, vocab_size=270, eos_token_id=259, max_position_embeddings=512)
    )
    merges = [("1", "2"), ('"', ":"), ("a", "b")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(reference.folder / "tokenizer.json"))
    (reference.folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return reference


class Tide(pydantic.BaseModel, extra="forbid"):
    kind: Literal["high", "low"]
    metres: int = pydantic.Field(ge=0, le=12)


CHOICES = ["oui", 'non "merci"', "peut-être\n", "a|b."]
CONSTRAINTS = [
    ({"regex": r"\d{3}-[a-c]{2,5}"}, re.compile(r"\d{3}-[a-c]{2,5}").fullmatch),
    ({"choices": CHOICES, "min_tokens": 20}, CHOICES.__contains__),
    ({"json_schema": Tide}, Tide.model_validate_json),
    ({"json_schema": {"enum": [[1, 2], "ab"]}}, lambda text: json.loads(text) in ([1, 2], "ab")),
    ({"grammar": 'start: "(" /[xy]/ ")" "!"?'}, re.compile(r"\([xy]\)!?").fullmatch),
]


@pytest.mark.parametrize(
    ("layout", "setup"),
    [({"tp": 2, "pp": 2}, None), ({"max_sequences": 3}, plan_ahead), ({"draft": "ngram"}, always_draft)],
)
def test_constrained_and_free_requests_share_a_batch_through_a_change_of_weights(load, layout, setup):
    model, alone = load(spelling().folder, **layout), load(spelling().folder)
    if setup:
        model._client.call(setup)
    options = {"max_tokens": 400, "temperature": 1.5, "seed": 3}
    requests = [model.submit("12ab", **options, **own) for own, _ in CONSTRAINTS]
    free = model.submit("12ab", max_tokens=9, ignore_eos=True)
    next(iter(requests[2]))
    model.update_weights(spelling().model.state_dict())
    for request, (own, accepts) in zip(requests, CONSTRAINTS, strict=True):
        output = request.result()
        assert output.finish_reason == "stop" and accepts(output.text)
        assert output.token_ids == alone.generate("12ab", **options, **own)[0].token_ids
        unmasked = alone.logprobs([output.prompt_token_ids + output.token_ids], temperature=1.5)[0]
        assert_close(torch.tensor(output.logprobs), unmasked[-len(output.token_ids) :])
    assert free.result().token_ids == spelling().greedy(free.result().prompt_token_ids, 9)


@pytest.mark.parametrize("write", [vocabularies.write_sentencepiece, vocabularies.write_llama3])
def test_a_bare_vocabulary_can_be_constrained(load, tmp_path, write):
    end = 2 if write is vocabularies.write_sentencepiece else 263
    random_model("llama", **LLAMA, vocab_size=520, eos_token_id=end).save_pretrained(tmp_path)
    write(tmp_path / "tokenizer.model")
    outputs = load(tmp_path).generate("the", regex="( the| é|1234){3}", temperature=2, n=8, seed=0)
    assert all(re.fullmatch("( the| é|1234){3}", output.text) for output in outputs)


def test_bad_options_are_refused_by_name_and_a_grammar_that_gets_stuck_fails_alone(load):
    model = load(spelling().folder)
    for options, cause in [
        ({"regex": "(a"}, "regex"),
        ({"regex": "a" * 2**21}, "limit"),
        ({"regex": "((a{900}){900}){900}b", "choices": ["a"]}, "one constraint"),
        ({"grammar": "start: missing"}, "missing"),
        ({"choices": "yes"}, "choices"),
        ({"choices": []}, "choices"),
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "file:///schema.json"}}, "json_schema"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"logit_bias": {270: 1}}, "logit_bias"),
        ({"logit_bias": {1: torch.nan}}, "logit_bias"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"top_logprobs": 271}, "top_logprobs"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.submit("a", **options)
    good = model.submit("a", max_tokens=5, ignore_eos=True)
    wide = " | ".join(f'"b" r{index}' for index in range(3000))
    rules = "".join(f'\nr{index}: "c" "{index}"' for index in range(3000))
    with pytest.raises(RuntimeError, match="grammar cannot go on"):
        model.submit("a", grammar=f"start: /[xy]/ /[xy]/ rest\nrest: {wide}{rules}").result()
    assert len(good.result().token_ids) == 5

    with pytest.raises(ValueError, match="end-of-sequence"):
        load(spelling().folder, generation_config={"eos_token_id": []}).generate("a", regex="a")
