"""The layouts that `zoo plan --train` recommends."""

import json
from dataclasses import replace

import pytest
import transformers

import zoo
from tests.support.command import run_zoo
from tests.support.sizes import LLAMA_8B, SMALL_MIXTRAL
from zoo.api.plan import PlanOptions, make_planner
from zoo.api.preparation import choose_layout
from zoo.planning.layouts import Axes, layouts_of, plans_of

GB = 10**9
LLAMA = LLAMA_8B | {"num_hidden_layers": 4}
AXES = ["tp", "cp", "pp", "dp", "expert_parallel"]


def command(config, *flags):
    status, printed, complaint = run_zoo("plan", config["model_type"], "--config", json.dumps(config), *flags)
    assert status == 0, complaint
    return printed


def search(config, *flags):
    return json.loads(command(config, "--train", "--json", *flags))


def plan_again(config, answer, **options):
    options |= answer["recommended"] | answer["step"] | {"trainable": True, "device": "cuda"}
    return zoo.plan(config["model_type"], config=config, **options)


def test_screening_finds_what_planning_every_layout_finds():
    flags = ["--gpus", 12, "--gpus-per-host", 4, "--memory", "22GB", "--no-activation-checkpointing"]
    answer = search(SMALL_MIXTRAL, *flags)
    options = PlanOptions(
        "mixtral", config=SMALL_MIXTRAL, dp=12, trainable=True, device="cuda", memory="22GB", gpus_per_host=4
    )
    planner = make_planner(options, choose_layout(options))
    layouts = [layout for layout in layouts_of(planner, 12, Axes()) if 4 % layout.tp == 0]
    evenly_cut = plans_of(planner, layouts, memory=10**6 * GB)
    plans = list(
        plans_of(planner, [replace(at.layout, layers=()) for at in evenly_cut if at.peak_bytes < 22 * GB])
    )
    roomy = [plan for plan in plans if plan.peak_bytes <= 0.9 * 22 * GB]
    best = min(roomy, key=lambda plan: plan.time.total)
    assert len(layouts) > len(roomy) > len(answer["layouts"]) == 5
    assert answer["recommended"] == {axis: getattr(best, axis) for axis in AXES}
    assert plan_again(SMALL_MIXTRAL, answer, memory="22GB", gpus_per_host=4).ranks == best.ranks


def test_flags_pin_their_axes_and_the_json_hides_no_rank():
    answer = search(SMALL_MIXTRAL, "--gpus", 12, "--cp", 2, "--expert-parallel", 3)
    assert {(layout["cp"], layout["expert_parallel"]) for layout in answer["layouts"]} == {(2, 3)}
    listed = {
        number: (range(*experts), entry["total_bytes"])
        for entry in answer["layouts"][0]["ranks"]
        for number, experts in zip(entry["numbers"], entry["experts"], strict=True)
    }
    ranks = plan_again(SMALL_MIXTRAL, answer, memory="80GB").ranks
    assert listed == {number: (rank.experts, rank.total_bytes) for number, rank in enumerate(ranks)}
    assert len(answer["layouts"][0]["ranks"]) < 12


def test_the_search_says_when_it_turns_checkpointing_on_and_what_would_help_if_it_may_not():
    flags = ["--gpus", 2, "--microbatch-tokens", 2**18]
    answer = search(LLAMA, *flags)
    assert (
        answer["step"]["activation_checkpointing"]
        and "without activation checkpointing" in answer["notes"][0]
    )
    assert plan_again(LLAMA, answer).peak_bytes < 80 * GB
    refused = search(LLAMA, *flags, "--no-activation-checkpointing")
    assert refused["recommended"] is None
    assert refused["reason"].endswith("one would with --activation-checkpointing, or on 4 GPUs")


def test_offloading_is_advised_where_only_that_fits():
    verdict = command(LLAMA_8B, "--train").splitlines()[0]
    assert "no layout fits, even with activation checkpointing; one would with --offload optimizer" in verdict
    assert "in its host's memory" in command(LLAMA_8B, "--train", "--offload", "optimizer")


@pytest.mark.parametrize("training", [[], ["--train"]])
def test_tp_stays_within_a_host_unless_it_is_pinned(training):
    flags = [*training, "--gpus", 8, "--gpus-per-host", 2]
    assert max(layout["tp"] for layout in json.loads(command(LLAMA, *flags, "--json"))["layouts"]) == 2
    assert "tp crosses between hosts of 2 ranks" in command(LLAMA, *flags, "--tp", 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--microbatch-tokens", 8], "--microbatch-tokens is for training; pass --train"),
        (["--offload", "optimizer"], "--offload is for training; pass --train"),
        (["--train", "--gpus", 8, "--cp", 3], "--gpus 8 is not a multiple of cp=3"),
        (["--train", "--gpus", 8, "--expert-parallel", 3], "expert_parallel=3 must divide"),
    ],
)
def test_the_command_refuses_flags_that_it_cannot_follow(flags, cause):
    status, _, complaint = run_zoo("plan", "mixtral", *flags)
    assert status == 1 and cause in complaint


@pytest.mark.ci
@pytest.mark.slow
@pytest.mark.parametrize("gpus", [512, 2048])
def test_deepseek_v3_gets_a_layout_that_fits_and_that_a_load_accepts(tmp_path, gpus):
    transformers.DeepseekV3Config(dtype="bfloat16").save_pretrained(tmp_path)
    printed = run_zoo("plan", tmp_path, "--train", "--gpus", gpus, "--json")[1]
    answer = json.loads(printed)
    assert (
        answer["recommended"]["tp"] <= 8 < answer["recommended"]["expert_parallel"] and len(printed) < 10**6
    )
    # With a `memory`, a plan is refused as a load is.
    plan = zoo.plan(
        tmp_path, trainable=True, device="cuda", memory="80GB", **answer["recommended"], **answer["step"]
    )
    assert len(plan.ranks) == gpus and plan.fits and plan.layers == answer["layouts"][0]["layers"]
