"""Gradients through towers, projectors and cross-attention."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.models.vision.gradients import assert_gradients, backward, labelled
from tests.models.vision.support import (
    CONFIGS,
    THOROUGH,
    each,
    logits_of,
    mixed,
    tiny,
)
from tests.support.matrix import run
from tests.support.tiny import assert_close

TOWER = r"vision_tower|vision_model|visual|embed_vision"


RUNS = [
    *(
        run(
            case,
            {"tp": 2, "pp": 2},
            {"microbatch_tokens": 30},
            quick=case.split("/")[0] in (*THOROUGH, "qwen3_vl"),
        )
        for case in CONFIGS
    ),
    *(
        run(case, {"tp": 4}, {}, quick=False)
        for case in ["qwen3_vl", "qwen3_5_moe", "gemma4", "gemma4/experts", "mistral3"]
    ),
    *(
        run(case, {"tp": 3, "expert_parallel": True}, {}, quick=False)
        for case in ["qwen3_vl_moe", "gemma4/experts"]
    ),
    run("qwen3_vl", {"pp": 4}, {"activation_checkpointing": True}, quick=False),
    *(
        run(case, {"pp": 2, "dp": 2}, {"activation_checkpointing": True}, quick=False)
        for case in ["qwen3_vl", "gemma4"]
    ),
    ("qwen2_5_vl", {"tp": 4}, {}),
    ("mllama", {"tp": 4}, {}),
    ("mllama", {"pp": 2, "dp": 2}, {"activation_checkpointing": True}),
    ("llava", {"dp": 2}, {"activation_checkpointing": True}),
]


@pytest.mark.parametrize(("case", "layout", "options"), RUNS, ids=str)
@pytest.mark.after_quick
def test_gradients_match_transformers(load, case, layout, options):
    reference, loss = backward(case)
    model = load(tiny(case).folder, trainable=True, **layout)
    assert_close(model.evaluate(labelled(case)), loss)
    assert_close(model.forward_backward(labelled(case), **options), loss)
    assert_gradients(model, reference.named_parameters())


@pytest.mark.parametrize("case", each())
def test_a_frozen_tower_stays_while_the_rest_learns(load, case):
    reference, _ = backward(case)
    model = load(tiny(case).folder, 1, 2 if case == "mllama" else 1, trainable=True)
    optimizer = model.optimizer(torch.optim.SGD, lr=0.1, frozen=TOWER)
    model.forward_backward(labelled(case))
    optimizer.step()
    torch.optim.SGD(
        [weight for name, weight in reference.named_parameters() if "vis" not in name], 0.1
    ).step()
    for name, weight in reference.named_parameters():
        if "vis" in name:
            assert torch.equal(model.get_weight(name), weight), name
        else:
            assert_close(model.get_weight(name), weight.detach())


def test_a_loss_function_sees_the_logprobs_of_scoring(load):
    model, inputs = load(tiny("mllama").folder, trainable=True), mixed("mllama")[2]
    total = model.evaluate([inputs], loss=lambda out, sample: out.logprobs.sum())
    assert_close(total, model.logprobs([inputs])[0].sum().item())


@pytest.mark.parametrize("case", [run(case, quick=case in ("llava", "mllama")) for case in CONFIGS])
def test_a_lora_on_every_linear_layer_trains_as_in_peft_and_shares_a_batch_with_the_base(
    case, load, tmp_path
):
    from peft import PeftModel

    settings = {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False}
    model = load(tiny(case).folder, 2, 2, trainable=True, lora=settings, chunk_tokens=64)
    model.save(tmp_path)
    reference = PeftModel.from_pretrained(copy.deepcopy(tiny(case).model), tmp_path, is_trainable=True).eval()
    logits = torch.cat([logits_of(reference, inputs)[:-1] for inputs in mixed(case)])
    loss = F.cross_entropy(logits, torch.cat([sample["labels"][0, 1:] for sample in labelled(case)]))
    loss.backward()
    assert_close(model.forward_backward(labelled(case)), loss.item())
    assert_gradients(model, reference.named_parameters())
    asked = [(inputs, adapter) for inputs in mixed(case) for adapter in (None, False)]
    requests = [model.submit(inputs, adapter=adapter, max_tokens=4) for inputs, adapter in asked]
    for (inputs, adapter), request in zip(asked, requests, strict=True):
        with torch.no_grad():
            expected = logits_of(tiny(case).model if adapter is False else reference, inputs)[-1]
        assert_close(request.result().logprobs[0], expected.log_softmax(-1).max().item())
