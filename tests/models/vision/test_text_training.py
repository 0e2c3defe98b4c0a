"""Training on text alone leaves the weights that only images reach, as torch's optimizers do."""

import copy

import pytest
import torch

from tests.models.vision.support import FAMILIES, mixed, tiny
from tests.support.matrix import run

TEXT = [5, 17, 9, 4, 33]


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *(run(case, {}, quick=case == "llava") for case in FAMILIES),
        run("mllama", {"pp": 2, "dp": 2}, quick=False),
    ],
)
def test_weight_decay_spares_what_no_image_has_reached(load, case, layout):
    reference = copy.deepcopy(tiny(case).model)
    reference(input_ids=torch.tensor([TEXT]), labels=torch.tensor([TEXT])).loss.backward()
    matrices = {name: weight for name, weight in reference.named_parameters() if weight.dim() == 2}
    unreached = {name for name, weight in matrices.items() if weight.grad is None}
    model = load(tiny(case).folder, trainable=True, **layout)
    optimizer = model.optimizer(lr=0.01, weight_decay=0.1)

    def unchanged_by(*calls):
        before = {name: model.get_weight(name) for name in matrices}
        for samples in calls:
            model.forward_backward(samples, loss=lambda out, _: -out.logprobs.sum())
        optimizer.step()
        return {name for name in matrices if torch.equal(model.get_weight(name), before[name])}

    assert unreached
    assert unchanged_by(mixed(case), [{"input_ids": TEXT}]) == set()
    assert unchanged_by([{"input_ids": TEXT}]) == unreached
