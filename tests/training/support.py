"""Samples, and what transformers makes of them one at a time."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from peft import PeftModel

from tests.support.families import tiny, to_stored
from tests.support.tiny import assert_close, random_prompts


def labelled(*lengths, seed=0):
    """Samples with some labels masked, and one that is not the token itself."""
    samples = []
    for ids in random_prompts(*lengths, seed=seed):
        labels = [-100 if place % 5 == 2 else token for place, token in enumerate(ids)]
        samples.append({"input_ids": ids, "labels": [*labels[:-1], 100]})
    return samples


SAMPLES = labelled(2, 13, 1, 23, 6)


def reference(case):
    """A transformers model that may be trained."""
    return copy.deepcopy(tiny(case).model)


def logits_of(model, sample):
    return model(torch.tensor([sample["input_ids"]])).logits[0]


def mean_loss(model, samples):
    logits = torch.cat([logits_of(model, sample)[:-1] for sample in samples])
    return F.cross_entropy(
        logits, torch.tensor([label for sample in samples for label in sample["labels"][1:]])
    )


def gradients(model, case="llama"):
    by_name = {name: weight.grad for name, weight in model.named_parameters()}
    return to_stored(case, by_name)


def norm_of(tensors):
    return float(torch.cat([tensor.flatten() for tensor in tensors.values()]).double().norm())


def assert_gradients(model, expected):
    assert_close({name: model.get_gradient(name) for name in expected}, expected)


def weights(model, names):
    return {name: model.get_weight(name) for name in names}


def assert_weights(model, expected):
    expected = {name: weight.detach() for name, weight in expected.named_parameters()}
    assert_close(weights(model, expected), expected)


def train(expected, optimizer, samples, max_norm=torch.inf):
    """One step of the transformers model. Returns its loss and norm."""
    loss = mean_loss(expected, samples)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(expected.parameters(), max_norm)
    optimizer.step()
    expected.zero_grad()
    return loss.item(), norm.item()


@cache
def expected_for(case):
    model = reference(case)
    loss = mean_loss(model, SAMPLES)
    loss.backward()
    return loss.item(), gradients(model, case)


def check_training(model, case, **options):
    loss, expected = expected_for(case)
    assert_close(model.forward_backward(SAMPLES, **options), loss)
    assert_gradients(model, expected)
    assert_close(model.optimizer(torch.optim.SGD).step(), norm_of(expected))


ALL = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}


def as_peft(reference, folder):
    return PeftModel.from_pretrained(copy.deepcopy(reference.model), folder, is_trainable=True).eval()
