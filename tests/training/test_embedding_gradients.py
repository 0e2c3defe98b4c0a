"""A padding id that no mask removes has the gradient that it has in transformers."""

import copy

import pytest
import torch
import transformers

from tests.support.encoders import encoder
from tests.support.families import MAIN_CASES, tiny
from tests.support.matrix import run
from tests.support.tiny import assert_close, saved

PADDING = 1
IDS = [5, PADDING, 9, 4, PADDING, 8]


def assert_embedding_gradients(model, reference):
    tables = [
        (name, part) for name, part in reference.named_modules() if isinstance(part, torch.nn.Embedding)
    ]
    assert tables
    for name, table in tables:
        assert_close(model.get_gradient(f"{name}.weight"), table.weight.grad)


@pytest.mark.parametrize("case", [run(case, quick=case in ("llama", "qwen3", "gpt2")) for case in MAIN_CASES])
def test_in_a_decoder(load, case):
    original = tiny(case).model
    if original.config.model_type != case:
        pytest.skip("transformers lacks this family")
    config = copy.deepcopy(original.config)
    config.pad_token_id = PADDING
    reference = type(original)(config).eval()
    reference.load_state_dict(original.state_dict())
    model = load(saved(reference).folder, trainable=True)
    model.forward_backward([{"input_ids": IDS, "labels": IDS}])
    logits = reference(torch.tensor([IDS]), use_cache=False).logits[0]
    torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(IDS[1:])).backward()
    assert_embedding_gradients(model, reference)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "mpnet", "distilbert", "modernbert"])
def test_in_an_encoder(load, model_type):
    reference = encoder(model_type, transformers.AutoModelForSequenceClassification)
    model = load(saved(reference).folder, trainable=True)
    model.forward_backward([{"input_ids": IDS}], loss=lambda out, sample: out.score[0])
    reference(torch.tensor([IDS])).logits[0, 0].backward()
    assert_embedding_gradients(model, reference)
