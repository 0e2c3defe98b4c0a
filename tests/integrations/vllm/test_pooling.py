"""Embeddings and classifiers inside real vLLM, against transformers."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from tests.integrations.vllm.support import PROMPTS, as_requests, serving_classes, with_words
from tests.support import encoders
from tests.support.families import LLAMA, tiny
from tests.support.tiny import assert_close, saved

pytestmark = pytest.mark.vllm


def embed(llm):
    return torch.tensor([out.outputs.embedding for out in llm.embed(as_requests(PROMPTS), use_tqdm=False)])


@torch.no_grad()
def states(model):
    return [model.base_model(torch.tensor([ids])).last_hidden_state[0] for ids in PROMPTS]


def with_modules(folder, **configs):
    """A copy of a checkpoint in which these sentence-transformers modules follow the transformer."""
    folder = with_words(folder)
    modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        modules.append({"type": f"sentence_transformers.models.{name}", "path": name})
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def test_a_generator_embeds_under_the_pooling_runner(engine):
    llm = engine(with_words(tiny("llama").folder), runner="pooling")
    assert serving_classes(llm) == ["ZooForEmbedding"]
    assert_close(embed(llm), F.normalize(torch.stack([rows[-1] for rows in states(tiny("llama").model)])))


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert"])
def test_an_encoder_follows_its_sentence_transformers_folder(engine, model_type):
    encoder = saved(encoders.encoder(model_type))
    dense = torch.nn.Linear(48, 20).requires_grad_(False)
    sizes = {"in_features": 48, "out_features": 20, "activation_function": "torch.nn.modules.activation.Tanh"}
    folder = with_modules(encoder.folder, Pooling={"pooling_mode": "mean"}, Dense=sizes, Normalize={})
    save_file(dense.state_dict(prefix="linear."), folder / "Dense/model.safetensors")
    llm = engine(folder)
    assert serving_classes(llm) == ["ZooForEmbedding"]
    means = torch.stack([rows.mean(0) for rows in states(encoder.model)])
    assert_close(embed(llm), F.normalize(dense(means).tanh()))


def test_a_pooling_that_vllm_lacks_is_refused_unless_replaced(engine):
    from vllm.config import PoolerConfig

    folder = with_modules(tiny("llama").folder, Pooling={"pooling_mode": "max"})
    with pytest.raises(ValueError, match=r"pooling=\('max',\)"):
        engine(folder)
    llm = engine(folder, pooler_config=PoolerConfig(pooling_type="MEAN"))
    assert_close(embed(llm), torch.stack([rows.mean(0) for rows in states(tiny("llama").model)]))


@pytest.mark.parametrize("model_type", ["llama", "modernbert"])
def test_a_value_head_classifies(engine, model_type):
    auto = transformers.AutoModelForSequenceClassification
    fields = LLAMA if model_type == "llama" else {"classifier_pooling": "mean"}
    reference = saved(encoders.encoder(model_type, auto, **fields, num_labels=3))
    outputs = engine(reference.folder).classify(as_requests(PROMPTS), use_tqdm=False)
    expected = torch.stack([reference.logits(ids) for ids in PROMPTS]).softmax(-1)
    assert_close(torch.tensor([out.outputs.probs for out in outputs]), expected)


def test_a_classifier_is_read_before_its_padding(engine):
    auto = transformers.AutoModelForSequenceClassification
    reference = saved(encoders.encoder("llama", auto, **LLAMA, num_labels=3))
    # The last is repeated, as a prefix cache would like, and its padding fills whole chunks.
    prompts = [[*PROMPTS[1], 1], [5, 1, 6], *[[*PROMPTS[2], *[1] * 40]] * 2]
    llm = engine(reference.folder, max_num_batched_tokens=32, max_num_seqs=4)
    outputs = llm.classify(as_requests(prompts), use_tqdm=False)
    expected = torch.stack([reference.logits(ids) for ids in prompts]).softmax(-1)
    assert_close(torch.tensor([out.outputs.probs for out in outputs]), expected)


@pytest.mark.hub
def test_a_cross_encoder_scores_pairs(engine):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "What do bees make?"
    texts = ["Bees make honey and wax.", "The night train leaves at ten."]
    outputs = engine(name).score(query, texts, use_tqdm=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    with torch.no_grad():
        expected = reference(**tokenizer([query] * 2, texts, padding=True, return_tensors="pt")).logits[:, 0]
    assert_close(torch.tensor([out.outputs.score for out in outputs]), expected)
