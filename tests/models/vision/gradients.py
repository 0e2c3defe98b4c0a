"""Samples with images, and transformers' gradients for them."""

import copy

import torch
import torch.nn.functional as F

from tests.models.vision.support import (
    IMAGE,
    logits_of,
    mixed,
    tiny,
)


def labelled(case):
    samples = []
    for inputs in mixed(case):
        masked = inputs["input_ids"] >= IMAGE
        if case.startswith("paligemma") and "token_type_ids" in inputs:
            masked |= inputs["token_type_ids"] == 0
        samples.append(inputs | {"labels": inputs["input_ids"].masked_fill(masked, -100)})
    return samples


def backward(case):
    """A copy of the reference with its gradients, and its loss."""
    reference = copy.deepcopy(tiny(case).model)
    logits = torch.cat([logits_of(reference, inputs)[:-1] for inputs in mixed(case)])
    loss = F.cross_entropy(logits, torch.cat([sample["labels"][0, 1:] for sample in labelled(case)]))
    loss.backward()
    return reference, loss.item()


def assert_gradients(model, weights):
    for name, weight in weights:
        if weight.grad is not None:
            torch.testing.assert_close(
                model.get_gradient(name),
                weight.grad,
                atol=3e-5,
                rtol=1e-4,
                msg=lambda text, name=name: f"{name}: {text}",
            )
