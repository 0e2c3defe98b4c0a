"""Stages on GPUs beside stages on CPUs, against transformers. Each test also runs on the stand-in."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import zoo
from tests.models.vision import support as vision
from tests.support import on_gpus, on_ranks
from tests.support.checks import PROMPTS, check, final_states
from tests.support.encoders import encoder
from tests.support.families import DISTINCT_CASES, tiny
from tests.support.hosts import hosts  # noqa: F401
from tests.support.matrix import run
from tests.support.tiny import Tiny, assert_close, randomize, saved
from tests.training.support import (
    SAMPLES,
    assert_weights,
    check_training,
    expected_for,
    mean_loss,
    reference,
    train,
)

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
TIED = "llama/tied-biased"
SCHEDULES = ("1f1b", "interleaved", "zero-bubble")
# tp, pp and dp, and a letter for each rank: G for a GPU, and c for a CPU.
MIXES = {
    "Gc": (1, 2, 1),
    "cG": (1, 2, 1),
    "GGc": (1, 3, 1),
    "GcG": (1, 3, 1),
    "GGcc": (2, 2, 1),
    "ccGG": (2, 2, 1),
    "GcGc": (1, 2, 2),
}
both_orders = pytest.mark.parametrize("mix", ["Gc", "cG"])


@pytest.fixture(scope="module", autouse=True)
def references():
    """Before the stand-in, which would slow them."""
    expected_for(TIED)


@pytest.fixture
def load_mixed(gpus):
    """The ranks that run on a CPU see no GPU on the stand-in, so anything that they ask of one raises."""
    pools = []

    def load_mixed(arch, mix, layout=None, **options):
        if mix.count("G") > torch.cuda.device_count():
            pytest.skip(f"needs {mix.count('G')} GPUs")
        if gpus.machine:
            pools.append(gpus.workers(len(mix)))
            pools[-1].call(on_gpus.show_gpus, ["0,1,2,3" if kind == "G" else "" for kind in mix])
        devices = ["cuda" if kind == "G" else "cpu" for kind in mix]
        tp, pp, dp = layout or MIXES[mix]
        if pp > 1 and "layers" not in options:
            # The automatic cut would leave a CPU no layers, since these models fit on any GPU.
            pipeline = options.get("pipeline", "1f1b")
            options["layers"] = zoo.plan(arch, tp, pp, pipeline=pipeline, device="cuda").layers
        return gpus.load(arch, tp, pp, dp, device=devices, **options)

    yield load_mixed
    for pool in pools:
        pool.call(on_gpus.show_gpus, None)


@pytest.fixture
def load(load):
    """On the CPU, with its sizes given, because a GPU's host may lack psutil to find them."""
    return partial(load, memory=2**33, cache_bytes=2**24)


@pytest.mark.parametrize(
    ("mix", "pipeline"),
    [
        run(mix, pipeline, quick=(mix, pipeline) == ("Gc", "zero-bubble"))
        for mix in MIXES
        for pipeline in SCHEDULES
        if pipeline == "1f1b" or MIXES[mix][1] == 2  # the model has too few layers for six ranges
    ],
)
def test_a_mix_generates_and_trains_with_tied_embeddings(load_mixed, mix, pipeline):
    model = load_mixed(tiny(TIED).folder, mix, pipeline=pipeline, trainable=True, cache_bytes=None)
    gpu_names = (f"cuda:{index}" for index in range(len(mix)))
    assert model._client.call(on_gpus.devices) == [next(gpu_names) if kind == "G" else "cpu" for kind in mix]
    check(model, tiny(TIED), PROMPTS[1:])
    # A GPU has every size of step. A CPU has only those that have recurred.
    for kind, steps in zip(mix, model._client.call(on_ranks.captured_steps), strict=True):
        assert steps and all(step.has_axes == (kind == "G") for step in steps)
    check_training(model, TIED, microbatch_tokens=24)


@pytest.mark.slow
@pytest.mark.parametrize("case", DISTINCT_CASES)
def test_every_kind_of_block_crosses_between_a_gpu_and_a_cpu(load_mixed, case):
    (depth,) = zoo.plan(tiny(case).folder).layers
    options = {"pipeline": "interleaved", "layers": [1, 1, depth - 2, 0], "chunk_tokens": 16}
    model = load_mixed(tiny(case).folder, "Gc", trainable=True, **options)
    check(model, tiny(case))
    check_training(model, case, microbatch_tokens=24)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "layout"), [("Gc", (1, 1, 2)), ("cG", (1, 1, 2)), ("GccG", (1, 2, 2)), ("ccGG", (2, 1, 2))]
)
def test_replicas_that_only_infer_may_differ(load_mixed, mix, layout):
    model = load_mixed(tiny("llama").folder, mix, layout, cache_bytes=None)
    for _ in range(2):
        check(model, tiny("llama"))
        model.release_cache()


@pytest.mark.slow
@pytest.mark.parametrize(
    "cache_bytes", [[2**20, None], [None, 2**20]], ids=["given-to-the-gpu", "given-to-the-cpu"]
)
def test_only_some_ranks_may_have_cache_bytes(load_mixed, cache_bytes):
    model = load_mixed(tiny("llama").folder, "Gc", cache_bytes=cache_bytes)
    for _ in range(2):
        check(model, tiny("llama"), PROMPTS[1:])
        model.release_cache()


@pytest.mark.slow
@both_orders
@pytest.mark.parametrize("layers", [[0, 3], [3, 0]], ids=str)
def test_a_stage_may_hold_only_an_end(load_mixed, mix, layers):
    model = load_mixed(tiny(TIED).folder, mix, layers=layers, trainable=True, cache_bytes=None)
    check(model, tiny(TIED), PROMPTS[1:])
    check_training(model, TIED, microbatch_tokens=24)


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["Gc", "cG", "GGcc", "GcGc"])
def test_a_run_steps_saves_and_resumes(load_mixed, mix, tmp_path):
    expected = reference(TIED)
    options = {"lr": 0.01, "eps": 1e-3}
    theirs = torch.optim.AdamW(expected.parameters(), **options)
    for folder in tiny(TIED).folder, tmp_path:
        model = load_mixed(folder, mix, trainable=True)
        optimizer = model.optimizer(resume=tmp_path if folder == tmp_path else None, **options)
        loss = model.forward_backward(SAMPLES, microbatch_tokens=24, activation_checkpointing=True)
        assert_close((loss, optimizer.step(max_grad_norm=0.5)), train(expected, theirs, SAMPLES, 0.5))
        model.save(tmp_path, optimizer=optimizer)
    assert_weights(model, expected)
    stored = load_file(tmp_path / "model.safetensors")
    assert_close(stored, {name: expected.state_dict()[name] for name in stored})
    check(model, Tiny(None, expected), PROMPTS[1:2])


@pytest.mark.slow
@both_orders
def test_a_loss_of_the_callers_and_whole_tensors_move_between_the_devices(load_mixed, mix, load):
    samples = [{"input_ids": ids, "weights": torch.linspace(0, 1, len(ids) - 1)} for ids in PROMPTS[1:]]
    name = "model.layers.2.mlp.down_proj.weight"
    found = []
    for model in load_mixed(tiny(TIED).folder, mix, trainable=True), load(tiny(TIED).folder, trainable=True):
        optimizer = model.optimizer(torch.optim.Adafactor)
        loss = model.forward_backward(samples, loss=on_ranks.weighted)
        found.append((loss, model.get_gradient(name), optimizer.step(), model.get_weight(name)))
    assert_close(*found)


@pytest.fixture(scope="module")
def tuned():
    """Made before the stand-in is, which PEFT's optional imports would take for a real GPU."""
    pytest.importorskip("peft")
    from tests.support.adapters import adapted

    return adapted(tiny("mixtral"), target_modules="all-linear")


@pytest.mark.slow
@both_orders
def test_an_adapter_trains(tuned, load_mixed, mix):
    loss = mean_loss(tuned.model, SAMPLES).item()
    model = load_mixed(tiny("mixtral").folder, mix, trainable=True, lora=tuned.folder, pipeline="zero-bubble")
    check(model, tuned)
    optimizer = model.optimizer(lr=0.01)
    assert_close(model.forward_backward(SAMPLES), loss)
    optimizer.step()
    assert model.evaluate(SAMPLES) < loss


@pytest.mark.slow
@both_orders
def test_an_adapter_comes_and_goes_between_captures(tuned, load_mixed, mix):
    model = load_mixed(tiny("mixtral").folder, mix, cache_bytes=None)
    check(model, tiny("mixtral"), PROMPTS[1:2])
    model.add_adapter("tuned", tuned.folder)
    assert model.generate(PROMPTS[1:2], adapter="tuned", **GREEDY)[0].token_ids == tuned.greedy(PROMPTS[1], 8)
    model.remove_adapter("tuned")
    check(model, tiny("mixtral"), PROMPTS[1:2])


@pytest.mark.parametrize("mix", ["cG", run("Gc", quick=False), run("GcGc", quick=False)])
def test_an_update_from_a_gpu_reaches_both_kinds_of_stage(load_mixed, mix):
    model = load_mixed(tiny(TIED).folder, mix)
    model.generate(PROMPTS[1:2], **GREEDY)
    other = Tiny(None, randomize(copy.deepcopy(tiny(TIED).model), seed=1))
    model.update_weights({name: weight.cuda() for name, weight in other.model.state_dict().items()})
    check(model, other, PROMPTS[1:2])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the draft .* is too large")
@both_orders
@pytest.mark.parametrize("draft", ["ngram", "checkpoint"])
def test_drafts_change_no_token(load_mixed, mix, draft):
    folder = tiny("llama").folder
    model = load_mixed(folder, mix, draft=folder if draft == "checkpoint" else draft, cache_bytes=None)
    model._client.call(on_ranks.always_draft)
    prompt = PROMPTS[1] * 3
    (output,) = model.generate([prompt], **GREEDY | {"max_tokens": 20})
    assert output.token_ids == tiny("llama").greedy(prompt, 20)
    assert model.stats()["drafted_tokens"]


@pytest.mark.slow
@both_orders
def test_embeddings_and_hidden_states(load_mixed, mix):
    bert = saved(encoder())
    model = load_mixed(bert.folder, mix, pooling="mean")
    states = [final_states(bert.model, ids) for ids in PROMPTS]
    assert_close(model.embed(PROMPTS), F.normalize(torch.stack([each.mean(0) for each in states])))
    assert_close([found[0] for found in model.hidden_states(PROMPTS, layers=[-1])], states)


@pytest.mark.slow
@both_orders
@pytest.mark.parametrize("case", vision.FAMILIES)
def test_every_vision_family_generates(load_mixed, mix, case):
    model = load_mixed(vision.tiny(case).folder, mix)
    vision.check(model, vision.tiny(case).model, vision.mixed(case))


@pytest.mark.slow
@both_orders
def test_quantised_weights_meet_float_activations_on_every_stage(load_mixed, mix, load):
    folder = tiny("llama").folder
    model = load_mixed(folder, mix, quantize="int8")
    assert_close(model.logits(PROMPTS), load(folder, quantize="int8", activations="float").logits(PROMPTS))
    with pytest.raises(ValueError, match="activations='int8' needs"):
        load_mixed(folder, mix, quantize="int8", activations="int8")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the FP8 cache has no scales")
@both_orders
def test_an_fp8_cache_rounds_as_on_one_rank(load_mixed, mix, load):
    """A value on a boundary may round either way, so the gap is held to a part of FP8's own effect."""
    folder = tiny("llama").folder
    outputs = load_mixed(folder, mix, kv_cache_dtype="fp8").generate(PROMPTS, **GREEDY)
    texts = [ids + output.token_ids for ids, output in zip(PROMPTS, outputs, strict=True)]

    def on_one_rank(**options):
        scored = load(folder, kernels="torch", **options).logprobs(texts)
        return torch.stack([values[-GREEDY["max_tokens"] :] for values in scored])

    actual = torch.tensor([output.logprobs for output in outputs])
    rounded = on_one_rank(kv_cache_dtype="fp8")
    assert (actual - rounded).abs().mean() < (on_one_rank() - rounded).abs().mean() / 4


@pytest.mark.parametrize(
    ("layout", "options", "cause"),
    [
        ((2, 1, 1), {}, "the tp=2 ranks of a stage must all be on CPUs or all on GPUs"),
        ((1, 1, 2), {"trainable": True}, "same kind of device in all dp=2 replicas"),
        ((1, 2, 1), {"exact": True}, "exact=True cannot mix CPUs and GPUs"),
        ((1, 1, 2), {"exact": True}, "exact=True cannot mix CPUs and GPUs"),
    ],
)
def test_mixes_that_cannot_work_are_refused(stand_in, layout, options, cause):
    with pytest.raises(ValueError, match=f"{cause}.*rank 0 is on cuda:0 and rank 1 is on cpu"):
        stand_in.load(tiny("llama").folder, *layout, device=["cuda:0", "cpu"], **options)


def test_exact_bits_are_refused_on_two_models_of_gpu(stand_in):
    workers = stand_in.workers(2)
    workers.call(on_gpus.name_gpus, ["A100", "H100"])
    try:
        with pytest.raises(ValueError, match="one model of GPU, but rank 0 has A100 and rank 1 has H100"):
            stand_in.load(tiny("llama").folder, 1, 2, exact=True)
    finally:
        workers.call(on_gpus.name_gpus, ["a stand-in"] * 2)


@pytest.mark.parametrize(("mix", "threads"), [("Gc", [4, 7]), ("cG", [7, 4]), ("cc", [4, 4])])
def test_ranks_on_cpus_get_the_cores_that_ranks_on_gpus_leave(stand_in, mix, threads):
    devices = ["cuda:0" if kind == "G" else "cpu" for kind in mix]
    assert stand_in.workers(2).call(on_gpus.threads_with_eight_cores, devices) == threads


@pytest.mark.slow
@pytest.mark.ci
def test_a_host_without_cuda_runs_its_stage_beside_a_gpu(hosts):  # noqa: F811
    """Only the first host has the stand-in. The second also has other instructions and more threads."""
    prompt = PROMPTS[1]
    loss, _ = expected_for(TIED)
    expected = {"prompt": prompt, "tokens": tiny(TIED).greedy(prompt, 8), "samples": SAMPLES, "loss": loss}
    program = [Path(__file__).with_name("mixed_program.py"), tiny(TIED).folder, json.dumps(expected)]
    common = {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    own = [{}, {"ZOO_CPU_ISA": "portable", "OMP_NUM_THREADS": "2"}]
    ranks = [
        hosts.python(host, *program, env=hosts.variables(host, 2) | common | own[host]) for host in range(2)
    ]
    for rank in ranks:
        output, _ = rank.communicate(timeout=120)
        assert rank.returncode == 0 and "passed" in output, output
