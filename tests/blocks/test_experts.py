"""Experts in each form that they are stored in, and whole on the ranks."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import zoo
from tests.support.cases import experts
from tests.support.checks import check
from tests.support.families import tiny, to_stored
from tests.support.matrix import run
from tests.support.stored import assert_saves, with_tensors
from tests.support.tiny import assert_close, new_folder, random_model, saved
from tests.training.support import SAMPLES, assert_gradients, check_training, gradients, reference, train
from zoo.verification.comparison import compare


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_are_read_and_saved_in_either_orientation(load, tmp_path, transposed):
    # Gate and up together are square, so only the down stack shows the orientation.
    made = saved(
        random_model(
            "qwen3_moe", num_key_value_heads=3, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=24
        )
    )
    state = made.model.state_dict()
    tensors = {name: value.mT if transposed and value.dim() == 3 else value for name, value in state.items()}
    model = load(with_tensors(made, tensors).folder, 2)
    check(model, made)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(model.get_weight(name), tensors[name])
    for update in (state, {name: tensors[name]}):
        model.update_weights(update)
        assert_saves(model, tensors, tmp_path)


def test_a_save_keeps_draft_layers_and_float32_routers(load, tmp_path):
    tensors = load_file(tiny("glm4_moe").folder / "model.safetensors")
    tensors = {name: value if ".gate." in name else value.bfloat16() for name, value in tensors.items()}
    tensors["model.layers.3.eh_proj.weight"] = torch.randn(48, 96).bfloat16()
    assert_saves(load(with_tensors(tiny("glm4_moe"), tensors).folder, 2, dtype="bfloat16"), tensors, tmp_path)


WHOLE = {"expert_parallel": True}


@pytest.mark.parametrize(
    ("case", "tp", "pp", "dp"),
    [
        run("gpt_oss", 2, 2, 1, quick=True),
        run("olmoe/one", 2, 1, 1, quick=True),
        *(run(case, 3, 1, 1, quick=False) for case in experts.CASES),
        run("gpt_oss", 2, 1, 2, quick=False),
        run("olmoe/one", 2, 1, 2, quick=False),
    ],
)
def test_whole_experts_match_transformers(load, case, tp, pp, dp):
    model = load(tiny(case).folder, tp, pp, dp=dp, trainable=True, **WHOLE)
    check(model, tiny(case))
    check_training(model, case, microbatch_tokens=24)


def test_whole_experts_are_dealt_out():
    def held(tp, **options):
        plan = zoo.plan(tiny("olmoe").folder, tp, kernels="torch", **options)
        return [rank.weight_bytes for rank in plan.ranks]

    # In each of 3 layers, the ranks hold 3 and 2 of 5 experts in place of 2.5.
    half = 3 * (3 * 48 * 52 * 4) // 2
    assert [whole - cut for whole, cut in zip(held(2, **WHOLE), held(2), strict=True)] == [half, -half]
    with pytest.raises(ValueError, match="needs experts, and this LlamaForCausalLM has none"):
        zoo.plan("llama", 2, **WHOLE)


@pytest.mark.parametrize("case", ["gpt_oss", run("glm4_moe", quick=False)])
def test_a_run_moves_between_columns_and_whole_experts(load, tmp_path, case):
    expected, folder = reference(case), tiny(case).folder
    settings = {"lr": 0.01, "eps": 1e-3}  # a small eps would magnify the rounding of small gradients
    adam = torch.optim.AdamW(expected.parameters(), **settings)
    for tp, options in [(2, {}), (3, WHOLE), (2, {})]:
        model = load(folder, tp, trainable=True, **options)
        optimizer = model.optimizer(
            torch.optim.AdamW, weight_decay=0.01, resume=None if folder != tmp_path else folder, **settings
        )
        assert_close(model.forward_backward(SAMPLES), train(expected, adam, SAMPLES)[0])
        optimizer.step()
        model.save(folder := tmp_path, optimizer=optimizer)
        model.close()
    assert_close(load_file(folder / "model.safetensors"), to_stored(case, expected.state_dict()))


@pytest.mark.parametrize(
    ("case", "tp", "pp", "dp"), [("minimax_m2", 2, 2, 1), run("gpt_oss", 1, 2, 2, quick=False)]
)
def test_the_configs_balancing_loss_and_the_load_are_those_of_transformers(load, case, tp, pp, dp):
    expected, sample, choices = reference(case), SAMPLES[3], {}
    for name, module in expected.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs, name=name: choices.update({name: inputs[1]}))
    tensors = {name: torch.tensor([values]) for name, values in sample.items()}
    output = expected(**tensors, output_router_logits=True)
    output.loss.backward()
    model = load(tiny(case).folder, tp, pp, dp=dp, trainable=True, **WHOLE)
    loss = model.forward_backward(
        [sample] * 3, router_loss="config", microbatch_tokens=24, activation_checkpointing=True
    )
    assert_close((loss, model.metrics["router_loss"]), (output.loss.item(), output.aux_loss.item()))
    assert_gradients(model, gradients(expected, case))
    counts = [(3 * chosen.flatten().bincount(minlength=5)).tolist() for chosen in choices.values()]
    assert [load.tolist() for load in model.expert_load.values()] == counts
    assert next(iter(model.expert_load)).startswith("model.layers.0.")


def test_a_config_without_a_balancing_loss_refuses_it(load):
    with pytest.raises(ValueError, match="has no router_aux_loss_coef"):
        load(tiny("glm4_moe").folder, trainable=True).evaluate(SAMPLES, router_loss="config")


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in experts.CASES if "/" not in case])
def test_real_sizes_have_the_parameters_of_transformers(case):
    config = transformers.AutoConfig.for_model(case, **{"head_dim": 128} if case == "glm4_moe" else {})
    with torch.device("meta"):
        count = sum(
            value.numel()
            for value in transformers.AutoModelForCausalLM.from_config(config).state_dict().values()
        )
    config.save_pretrained(folder := new_folder())
    assert zoo.plan(folder, dtype="float32", kernels="torch").peak_bytes == 4 * count


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in experts.CASES if "/" not in case])
def test_verify_and_save(load, tmp_path, case):
    report = compare(str(tiny(case).folder), 2, 2, **WHOLE)
    assert all(difference.matches for difference in report.differences)
    assert_saves(
        load(tiny(case).folder, 4, **WHOLE), load_file(tiny(case).folder / "model.safetensors"), tmp_path
    )
