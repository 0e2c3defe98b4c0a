"""Scoring, when the cp ranks share each prompt's tokens."""

import pytest
import torch
import transformers

from parallel.mesh import Layout, Mesh
from tests.support.checks import final_states
from tests.support.encoders import SEQUENCES, encoder
from tests.support.families import LLAMA, tiny
from tests.support.matrix import run
from tests.support.tiny import assert_close, random_model, random_prompts, saved
from zoo.engine.scoring import _microbatches

PROMPTS = random_prompts(1, 37, 2, 7)


@pytest.mark.parametrize(
    "layout",
    [
        run({"cp": 3}, quick=True),
        run({"cp": 2, "pp": 2}, quick=False),
        run({"cp": 2, "dp": 2}, quick=False),
        run({"cp": 2, "tp": 2}, quick=False),
    ],
    ids=str,
)
def test_a_language_model_scores_as_transformers_does(load, layout):
    reference = tiny("gemma2")
    model = load(reference.folder, **layout)
    for prompts in PROMPTS, PROMPTS[:1]:  # a lone token leaves the other ranks with fillers
        assert_close(model.logits(prompts), [reference.logits(ids) for ids in prompts])
        states = [final_states(reference.model, ids) for ids in prompts]
        assert_close([layers[0] for layers in model.hidden_states(prompts, layers=[-1])], states)
        for ids, (logprobs, top_ids, _) in zip(prompts, model.logprobs(prompts, top=2), strict=True):
            expected = reference.logits(ids)[:-1].log_softmax(-1)
            assert_close(logprobs, expected[range(len(ids) - 1), ids[1:]])
            assert torch.equal(top_ids, expected.topk(2).indices)

    ids = PROMPTS[1]
    embeds = reference.model.get_input_embeddings()(torch.tensor(ids)).detach()
    assert_close(model.logits([{"inputs_embeds": embeds}]), [reference.logits(ids)])
    logprobs = reference.logits(ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    for start, stop in (1, 2), (36, 37), (9, 37):
        ((total, _),) = model.loglikelihoods([(ids[:start], ids[start:stop])])
        assert_close(total, logprobs[start - 1 : stop - 1].sum().item())


def test_a_classifier_scores_the_same_token(load):
    reference = saved(random_model("llama", SEQUENCES, **LLAMA, pad_token_id=7))
    model = load(reference.folder, cp=3)
    for prompts in [[1, 7, 2, *[7] * 9], [1, 2], [7, 7], [*range(10, 30)]], [[3]]:
        assert_close(model.score(prompts), torch.stack([reference.logits(ids) for ids in prompts]))
        last_values = torch.stack([values[-1] for values in model.values(prompts)])
        assert_close(model.score(prompts, skip_padding=False), last_values)


def test_a_classifier_pools_over_the_whole_prompt(load):
    reference = saved(encoder("modernbert", SEQUENCES, classifier_pooling="mean"))
    model = load(reference.folder, cp=3)
    for prompts in PROMPTS, PROMPTS[:1]:
        scores = [reference.logits(ids) for ids in prompts]
        assert_close(model.score(prompts), torch.stack(scores))
        rows = [score.expand(len(ids), -1) for ids, score in zip(prompts, scores, strict=True)]
        assert_close(model.values(prompts), rows)


@pytest.mark.parametrize("kind", ["roberta", "mpnet", run("bert", quick=False)])
def test_an_encoder_embeds_as_transformers_does(load, kind):
    reference = saved(encoder(kind, transformers.AutoModel))
    model = load(reference.folder, cp=3, pooling="mean")
    padded = [5, 1, 6, 7, 1, 1, 8, 9, 10, 11]  # RoBERTa's positions skip the padding, which is 1
    for prompts in [*PROMPTS, padded], PROMPTS[:1]:
        means = torch.stack([final_states(reference.model, ids).mean(0) for ids in prompts])
        vectors = model.embed(prompts)
        assert_close(vectors / vectors.norm(dim=1, keepdim=True), means / means.norm(dim=1, keepdim=True))


def test_calibration_leaves_out_the_fillers(load, tmp_path):
    folder = tiny("llama").folder
    for cp in 1, 3:
        load(folder, cp=cp).calibrate([[5]], tmp_path / str(cp))
    assert (tmp_path / "3").read_text() == (tmp_path / "1").read_text()


@pytest.mark.parametrize(
    ("ep", "expected"), [(1, [[[0], [3]], [[1, 4]], [[2]]]), (3, [[[0], [3]], [[1, 4], []], [[2], []]])]
)
def test_replicas_that_trade_tokens_run_equally_many_passes(ep, expected):
    for rank in range(3):
        microbatches = _microbatches([9, 4, 1, 9, 4], Mesh.unconnected(Layout(dp=3, ep=ep), rank), 10)
        assert [list(indices) for indices in microbatches] == expected[rank]
