"""Launched ranks that each have a folder or a Hub cache of their own, and so stand for hosts."""

import json
import shutil
import threading
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

import zoo
from parallel.launch import ByRank, Workers
from parallel.mesh import Layout
from tests.models.vision import support as vision
from tests.support import meta_files
from tests.support.adapters import adapted
from tests.support.draft_layers import with_draft_layers
from tests.support.families import LLAMA, tiny
from tests.support.gguf_files import family_model, write_gguf
from tests.support.hosts import hosts as two_hosts  # noqa: F401
from tests.support.mock_hub import mock_hub
from tests.support.on_ranks import always_draft
from tests.support.quantized import RECIPES, quantized
from tests.support.stored import shard_by_layer, sharded, stored_tensors, with_only
from tests.support.tiny import assert_close, new_folder, random_model, saved

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the checkpoint asks for quantised")]

IDS = [5, 6, 7, 8]
REPOSITORY = "maker/model"
FIRST = {"embedding", "0"}  # the shards of each stage under `layers=[1, 2]`
LAST = {"1", "2", "norm", "head"}


def _load_and_use(rank, place, use, options):
    """Runs on each worker. Those share a process group, so `zoo.load` takes them for launched ranks."""
    arch, hub_settings = place
    vars(constants).update(hub_settings)
    started = time.monotonic()
    try:
        with zoo.load(arch, **{"pp": 2, "layers": [1, 2], "device": "cpu"} | options) as model:
            outcome = use(model)
    except Exception as error:
        error.seconds = time.monotonic() - started
        outcome = error
    return rank.mesh(Layout(rank.size), "cpu").world.gather_objects(outcome)


def logits(model):
    return model.logits([IDS])[0]


def saving_to(folder, **options):
    def logits_after_saving(model):
        model.save(folder, **options)
        return logits(model)

    return logits_after_saving


@pytest.fixture(scope="module")
def on_hosts():
    """Loads each host's folder, or `REPOSITORY` from its hub. Gives each host's `use(model)` or error."""
    pools = {}

    def on_hosts(places, use=logits, **options):
        size = len(places)
        if size not in pools:
            pools[size] = Workers(size, preload=[__name__, "zoo.api.load"])
        places = [
            (REPOSITORY, place.settings) if hasattr(place, "settings") else (place, {}) for place in places
        ]
        return pools[size].call(_load_and_use, ByRank(places), use, options)

    yield on_hosts
    for pool in pools.values():
        pool.close()


@pytest.fixture
def hubs(monkeypatch):
    """Gives a hub and an empty cache for each host, in which each of the folders is `REPOSITORY`."""
    with ExitStack() as stack:

        def hubs(*folders):
            made = []
            for folder in folders:
                hub = stack.enter_context(mock_hub(monkeypatch, new_folder()))
                hub.add(REPOSITORY, folder)
                names = ["ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE", "HF_HUB_CACHE", "HF_HUB_OFFLINE"]
                hub.settings = {
                    name: getattr(constants, name) for name in [*names, "HF_HUB_DISABLE_IMPLICIT_TOKEN"]
                }
                made.append(hub)
            return made

        yield hubs


def fetched(hubs):
    return [{file.split(".")[0] for file in hub.fetched if file.endswith(".safetensors")} for hub in hubs]


def parted(folder, first=FIRST, last=LAST):
    return [with_only(folder, *first), with_only(folder, *last)]


def assert_all_close(outcomes, expected):
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        assert_close(outcome, expected)


def assert_all_refuse(outcomes, *phrases):
    for outcome in outcomes:
        assert isinstance(outcome, Exception), outcome
        assert all(phrase in str(outcome) for phrase in phrases), outcome


def assert_same_tensors(folder, tensors):
    found = stored_tensors(folder)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype and found[name].tolist() == tensor.tolist(), name


@cache
def wide_llama():
    """Its sizes suit every format, and its stray biases are too large to be sent to the other hosts."""
    return saved(random_model("llama", **LLAMA | {"intermediate_size": 264}))


def fine_tune(folder):
    """The same names and shapes, with other values in the attention alone."""
    tensors = stored_tensors(folder)
    return sharded(folder, {name: value + 0.01 * ("q_proj" in name) for name, value in tensors.items()})


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("case", "options", "expected"),
    [
        ("llama", {}, [FIRST, LAST]),
        ("llama/tied-biased", {}, [FIRST, {"embedding", "1", "2", "norm"}]),
        ("llama", {"layers": [3, 0]}, [{"embedding", "0", "1", "2"}, {"norm", "head"}]),
        (
            "llama",
            {"layers": [1, 1, 1, 0], "pipeline": "interleaved"},
            [{"embedding", "0", "2"}, {"1", "norm", "head"}],
        ),
    ],
)
def test_a_host_downloads_only_its_shards(on_hosts, hubs, tmp_path, case, options, expected):
    folder = sharded(tiny(case).folder)
    hosts = hubs(folder, folder)
    assert_all_close(on_hosts(hosts, saving_to(tmp_path), **options), tiny(case).logits(IDS))
    assert fetched(hosts) == expected
    assert_same_tensors(tmp_path, stored_tensors(folder))


@pytest.mark.ci
def test_partial_folders_load_update_and_train(on_hosts, tmp_path):
    llama = tiny("llama")
    name = "model.layers.2.mlp.up_proj.weight"

    def use(model):
        model.update_weights({name: model.get_weight(name) * 2})
        model.save(tmp_path)
        model.update_weights({name: model.get_weight(name) / 2})
        return torch.tensor(float(model.forward_backward([{"input_ids": IDS, "labels": IDS}])))

    loss = llama.model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.detach()
    assert_all_close(on_hosts(parted(sharded(llama.folder)), use, trainable=True), loss)
    tensors = stored_tensors(llama.folder)
    assert_same_tensors(tmp_path, tensors | {name: tensors[name] * 2})


@pytest.mark.parametrize("options", [{"tp": 2}, {"dp": 2}])
def test_four_ranks_have_the_shards_of_their_stages(on_hosts, tmp_path, options):
    made = quantized(tiny("llama"), RECIPES["gptq"])
    first, last = parted(sharded(made.folder))
    folders = [first, first, last, last] if "tp" in options else [first, last, first, last]
    assert_all_close(on_hosts(folders, saving_to(tmp_path), **options), made.logits(IDS))
    assert_same_tensors(tmp_path, stored_tensors(made.folder))


@pytest.mark.ci
def test_a_shard_that_a_host_lacks_or_cannot_read_is_named_on_all(on_hosts):
    folder = sharded(tiny("llama").folder)
    outcomes = on_hosts(parted(folder, last=LAST - {"2"}))
    assert_all_refuse(outcomes, "lacks 2.safetensors", "rank 1 on", "layers 1 to 2 and the head")
    assert_all_refuse(on_hosts([folder, folder / "typo"]), "there is no folder")

    first, last = parted(folder)
    (first / "2.safetensors").write_text("half a download")  # harmless, since only the other host needs it
    assert_all_close(on_hosts([first, last]), tiny("llama").logits(IDS))
    (last / "2.safetensors").write_text("half a download")
    assert_all_refuse(on_hosts([first, last]), "2.safetensors is not a whole safetensors file")


@pytest.mark.ci
def test_a_failed_download_ends_a_host_that_is_still_downloading(on_hosts, hubs):
    folder = sharded(tiny("llama").folder)
    slow, failing = hubs(folder, folder)
    released = threading.Event()

    class Stalling(set):
        def add(self, file):
            if file == "0.safetensors":
                released.wait(60)

    class Refusing(set):
        def add(self, file):
            if file.endswith(".safetensors"):
                failing.gated.add(REPOSITORY)

    slow.fetched = Stalling()
    failing.fetched = Refusing()
    outcomes = on_hosts([slow, failing])
    released.set()
    assert_all_refuse(outcomes, "rank 1 on", "could not download", "2.safetensors", "layers 1 to 2")
    assert outcomes[0].seconds < 60  # it has not waited for its own download
    assert_all_close(on_hosts(parted(folder)), tiny("llama").logits(IDS))


@pytest.mark.ci
def test_the_strict_check_covers_the_shards_of_all_hosts(on_hosts):
    llama = tiny("llama")
    tensors = stored_tensors(llama.folder)
    name = "model.layers.2.mlp.up_proj.weight"
    for changed, phrase in [
        (tensors | {name: tensors[name][1:]}, f"{name} has shape [50, 48]"),
        ({key: value for key, value in tensors.items() if key != name}, f"lacks {name}"),
        (tensors | {"model.layers.7.stray": torch.ones(1)}, "has model.layers.7.stray"),
    ]:
        assert_all_refuse(on_hosts(parted(sharded(llama.folder, changed))), phrase)

    tied = tiny("llama/tied-biased")
    tensors = stored_tensors(tied.folder)
    table = tensors["model.embed_tokens.weight"]
    same, other = (sharded(tied.folder, tensors | {"lm_head.weight": head}) for head in (table, table + 1))
    assert_all_close(on_hosts(parted(same, last=LAST | {"embedding"})), tied.logits(IDS))
    assert_all_refuse(on_hosts(parted(other, last=LAST | {"embedding"})), "their values differ")


@pytest.mark.ci
def test_different_weights_are_caught(on_hosts, hubs):
    base = sharded(tiny("llama").folder)
    tuned = fine_tune(base)
    hosts = ["rank 0 on", "rank 1 on"]
    assert_all_refuse(on_hosts([base, tuned]), *hosts, "other values in model.layers.0.self_attn.q_proj")
    assert_all_refuse(on_hosts([with_only(base, *FIRST), tuned]), *hosts, "other values")
    assert_all_refuse(on_hosts([tiny("llama").folder, tuned]), *hosts, "other values")

    commits = hubs(base, tuned)
    assert_all_refuse(on_hosts(commits), *hosts, "the Hub commit is")
    assert fetched(commits) == [set(), set()]

    first, last = parted(base)
    edit_config(last, rms_norm_eps=0.5)
    assert_all_refuse(on_hosts([first, last]), *hosts, "the config's rms_norm_eps", "0.5")

    resharded = sharded(base, shard_of=lambda name: shard_by_layer(name).replace("norm", "head"))
    assert_all_refuse(on_hosts([first, with_only(resharded, *LAST)]), *hosts, "the index")
    for same_weights in resharded, tiny("llama").folder:
        assert_all_close(on_hosts([base, same_weights]), tiny("llama").logits(IDS))


@pytest.mark.ci
def test_a_save_is_right_when_the_hosts_list_the_tensors_in_different_orders(on_hosts, tmp_path):
    first, last = parted(sharded(tiny("llama").folder))
    file = last / "model.safetensors.index.json"
    index = json.loads(file.read_text())
    file.write_text(json.dumps(index | {"weight_map": dict(reversed(index["weight_map"].items()))}))
    assert_all_close(on_hosts([first, last], saving_to(tmp_path)), tiny("llama").logits(IDS))
    assert_same_tensors(tmp_path, stored_tensors(tiny("llama").folder))


@pytest.mark.ci
def test_disjoint_shards_of_different_weights_are_caught_by_what_else_the_folders_have(on_hosts, hubs, load):
    tied = tiny("llama/tied-biased").folder
    other = sharded(tied, {name: value + 0.01 for name, value in stored_tensors(tied).items()})
    folders = [with_only(sharded(tied), *FIRST), with_only(other, *LAST, "embedding")]
    assert_all_refuse(on_hosts(folders), "other values in model.embed_tokens.weight")

    base = sharded(tiny("llama").folder)
    for uses_cache in True, False:
        folders = []
        for folder, shards in (base, FIRST), (fine_tune(base), LAST):
            hubs(folder)
            patterns = ["*.json", *(f"{shard}.safetensors" for shard in shards)]
            local_dir = None if uses_cache else new_folder()
            folders.append(
                huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=patterns, local_dir=local_dir)
            )
        assert_all_refuse(on_hosts(folders), "the Hub commit is")

    saves = [new_folder(), new_folder()]
    for folder, save in zip([base, fine_tune(base)], saves, strict=True):
        load(folder).save(save, shard_bytes=1)
    weight_map = json.loads((saves[0] / "model.safetensors.index.json").read_text())["weight_map"]
    first, last = (
        {file.split(".")[0] for name, file in weight_map.items() if shard_by_layer(name) in shards}
        for shards in (FIRST, LAST)
    )
    assert_all_close(on_hosts(parted(saves[0], first, last)), tiny("llama").logits(IDS))
    mixed = [with_only(saves[0], *first), with_only(saves[1], *last)]
    assert_all_refuse(on_hosts(mixed), "the index")
    shutil.copy(saves[0] / "model.safetensors.index.json", mixed[1])
    assert_all_refuse(on_hosts(mixed), "holds other weights than were saved with")


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(
            name, marks=pytest.mark.ci if name in ("gptq", "bitsandbytes/fp4", "compressed/packed") else ()
        )
        for name in RECIPES
    ],
)
def test_a_quantised_checkpoint_with_scales_in_other_shards_loads_and_saves(on_hosts, hubs, tmp_path, recipe):
    made = quantized(wide_llama(), RECIPES[recipe])

    def shard_of(name):
        is_codes = name.endswith(("weight", "weight_packed"))
        return shard_by_layer(name) + ("" if is_codes else "_scales")

    folder = sharded(made.folder, shard_of=shard_of)
    hosts = hubs(folder, folder)
    assert_all_close(on_hosts(hosts, saving_to(tmp_path)), made.logits(IDS))
    assert fetched(hosts) == [FIRST | {"0_scales"}, LAST | {"1_scales", "2_scales"}]
    assert_same_tensors(tmp_path, stored_tensors(folder))


@pytest.mark.ci
@pytest.mark.parametrize("case", ["llama", "mixtral"])
def test_quantize_gives_and_saves_what_one_rank_does(on_hosts, load, case):
    alone = load(tiny(case).folder, quantize="int8", activations="float")
    expected, found = new_folder(), new_folder()
    alone.save(expected)
    outcomes = on_hosts(
        parted(sharded(tiny(case).folder)), saving_to(found), quantize="int8", activations="float"
    )
    assert_all_close(outcomes, logits(alone))
    assert_same_tensors(found, stored_tensors(expected))


@pytest.mark.ci
def test_adapters_merge_and_record_the_digest_of_the_whole_base(on_hosts, load, tmp_path):
    tied = tiny("llama/tied-biased")
    adapter = adapted(tied, target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    folders = parted(sharded(tied.folder), last=LAST | {"embedding"})
    assert_all_close(on_hosts(folders, adapter=adapter.folder), adapter.logits(IDS))

    whole, parts = tmp_path / "whole", tmp_path / "parts"
    load(tied.folder, lora={"r": 2}).save(whole)
    assert_all_close(on_hosts(folders, saving_to(parts), lora={"r": 2}), tied.logits(IDS))
    digests = [json.loads((folder / "zoo_base.json").read_text())["digest"] for folder in (whole, parts)]
    assert digests[0] == digests[1]

    # Each host has its own copy of the adapter, which names that host's part of the base.
    copies = [shutil.copytree(parts, tmp_path / str(host)) for host in range(2)]

    def name_bases(bases):
        for copy, base in zip(copies, bases, strict=True):
            file = copy / "adapter_config.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(base)}))

    name_bases(folders)
    assert_all_close(on_hosts(copies), tied.logits(IDS))
    assert_all_refuse(on_hosts([copies[0], folders[1]]), "the adapter is")
    name_bases(parted(fine_tune(tied.folder), last=LAST | {"embedding"}))
    assert_all_refuse(on_hosts(copies), "was trained on other weights")


def drafted(model):
    model._client.call(always_draft)
    (output,) = model.generate([IDS], max_tokens=8)
    return torch.tensor([*output.token_ids, model.stats()["drafted_tokens"] > 0])


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:the draft .* is too large")
def test_only_the_host_that_samples_needs_a_draft(on_hosts, hubs, tmp_path):
    with_draft_layers("deepseek_v3", tmp_path)
    folder = sharded(tmp_path)
    hosts = hubs(folder, folder)
    expected = torch.tensor([*tiny("deepseek_v3").greedy(IDS, 8), True])
    assert_all_close(on_hosts(hosts, drafted, draft="mtp"), expected)
    assert fetched(hosts) == [FIRST, LAST | {"embedding", "3"}]

    llama = tiny("llama")
    folder = sharded(llama.folder)
    hosts = hubs(folder, folder)
    for hub in hosts:
        hub.add("maker/draft", llama.folder)
    assert_all_close(
        on_hosts(hosts, drafted, draft="maker/draft"), torch.tensor([*llama.greedy(IDS, 8), True])
    )
    assert fetched(hosts) == [FIRST, LAST | {"model"}]


@pytest.mark.ci
def test_a_shard_that_no_rank_reads_is_fetched_only_for_a_save_or_for_training(on_hosts, hubs, tmp_path):
    with_draft_layers("deepseek_v3", tmp_path)
    folder = sharded(tmp_path)
    tensors = stored_tensors(folder)
    expected = tiny("deepseek_v3").logits(IDS)
    hosts = hubs(folder, folder)
    assert_all_close(on_hosts(hosts), expected)
    assert fetched(hosts) == [FIRST, LAST]
    for places in hosts, parted(folder, last=LAST | {"3"}):
        output = new_folder()
        assert_all_close(on_hosts(places, saving_to(output)), expected)
        assert_same_tensors(output, tensors)

    hosts = hubs(folder, folder)
    assert_all_close(on_hosts(hosts, trainable=True), expected)
    assert fetched(hosts) == [FIRST | {"3"}, LAST]

    assert_all_refuse(on_hosts(parted(folder), trainable=True), "lacks 3.safetensors", "training")
    output = new_folder()
    assert_all_refuse(on_hosts(parted(folder), saving_to(output)), "no host had 3.safetensors", "layers.3.")
    assert_same_tensors(output, {name: value for name, value in tensors.items() if ".layers.3." not in name})


@pytest.mark.ci
def test_the_dtype_the_value_head_and_kv_scales_come_from_the_hosts_that_have_them(on_hosts, hubs, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    made = saved(random_model("llama", auto, **LLAMA, num_labels=3))
    tensors = {name: value.bfloat16() for name, value in stored_tensors(made.folder).items()}
    tensors |= {f"model.layers.{layer}.self_attn.k_scale": torch.tensor(layer + 0.5) for layer in range(3)}
    folder = sharded(made.folder, tensors)
    edit_config(folder, dtype=None, torch_dtype=None)
    hosts = hubs(folder, folder)

    def use(model):
        model.save(tmp_path)
        return model.dtype, model.blueprint.task.labels

    assert on_hosts(hosts, use) == [(torch.bfloat16, 3)] * 2
    assert fetched(hosts) == [FIRST, LAST]
    assert_same_tensors(tmp_path, tensors)

    table = "model.embed_tokens.weight"
    folder = sharded(folder, tensors | {table: tensors[table].float()})
    assert_all_refuse(on_hosts(parted(folder)), "the config names no dtype", "pass dtype=")


@pytest.mark.parametrize("case", ["qwen3_vl", "gemma4"])
def test_only_the_first_host_needs_the_tower_and_none_does_without_vision(on_hosts, hubs, tmp_path, case):
    made = vision.tiny(case)
    inputs = vision.mixed(case)[2]
    folder = sharded(made.folder)
    hosts = hubs(folder, folder)
    outcomes = on_hosts(hosts, lambda model: model.logits([inputs])[0], layers=None)
    assert_all_close(outcomes, vision.logits_of(made.model, inputs).detach())
    assert ["tower" in shards for shards in fetched(hosts)] == [True, False]

    hosts = hubs(folder, folder)
    assert_all_close(on_hosts(hosts, vision=False, layers=None), made.logits(IDS))
    assert ["tower" in shards for shards in fetched(hosts)] == [False, False]
    assert_all_close(on_hosts(hosts, saving_to(tmp_path), vision=False, layers=None), made.logits(IDS))
    assert_same_tensors(tmp_path, stored_tensors(folder))


def test_shards_of_pickles_are_divided_too(on_hosts):
    llama = tiny("llama")
    folders = parted(sharded(llama.folder))
    for folder in folders:
        for file in folder.glob("*.safetensors"):
            torch.save(stored_tensors(with_only(folder, file.stem)), file.with_suffix(".bin"))
            file.unlink()
        index = folder / "model.safetensors.index.json"
        (folder / "pytorch_model.bin.index.json").write_text(
            index.read_text().replace(".safetensors", ".bin")
        )
        index.unlink()
    assert_all_close(on_hosts(folders), llama.logits(IDS))


def test_only_the_host_with_a_stray_bias_looks_at_it_and_all_hear_of_one_that_is_not_zero(on_hosts):
    made = quantized(wide_llama(), RECIPES["gptq"])
    name = "model.layers.2.mlp.up_proj.bias"
    zeros, ones = (
        parted(sharded(made.folder, stored_tensors(made.folder) | {name: torch.full([264], value)}))
        for value in (0.0, 1.0)
    )
    assert_all_close(on_hosts(zeros), made.logits(IDS))
    assert_all_refuse(on_hosts(ones), f"has {name}")


def test_a_misplaced_quantization_config_is_judged_without_the_shards(on_hosts):
    made = quantized(wide_llama(), RECIPES["compressed/packed"])
    section = RECIPES["compressed/packed"].config
    for reference in made, wide_llama():
        folder = sharded(reference.folder)
        edit_config(folder, quantization_config=None, compression_config=section, torch_dtype="float32")
        assert_all_close(on_hosts(parted(folder)), reference.logits(IDS))


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:.*the weights are random")
def test_checkpoints_without_an_index_are_opened_whole_and_compared(on_hosts, tmp_path):
    gguf, other_gguf = (write_gguf(family_model("llama", seed=seed)) for seed in (0, 1))
    floats = {"dtype": "float32", "layers": None}
    assert_all_close(on_hosts([gguf.folder] * 2, activations="float", **floats), gguf.logits(IDS))
    assert_all_refuse(on_hosts([gguf.folder, other_gguf.folder], **floats), "other values")

    meta_files.write_meta(tmp_path, files=3)
    assert_all_close(on_hosts([tmp_path] * 2, **floats), meta_files.llama().logits(IDS))

    first, last = on_hosts(["llama"] * 2, layers=None)
    assert_close(first, last)
    assert_all_refuse(on_hosts(["llama", "gpt_neox"], layers=None), "different options: family is")


@pytest.mark.ci
def test_two_hosts_under_torchrun_divide_the_shards_by_a_measured_cut(two_hosts, load, tmp_path):  # noqa: F811
    plain = sharded(tiny("llama").folder)
    made = quantized(wide_llama(), RECIPES["bitsandbytes/fp4"])
    parts = new_folder()
    for rank, folder in enumerate(parted(sharded(made.folder))):
        folder.rename(parts / str(rank))
    program = Path(__file__).with_name("shards_program.py")
    with_tests = {"PYTHONPATH": str(Path(__file__).parents[2])}  # the program imports the mock of the Hub
    for process in two_hosts.torchrun(program, plain, parts, fine_tune(plain), tmp_path, env=with_tests):
        printed = process.stdout.read()
        assert process.wait() == 0, printed

    for rank, ends in enumerate([["embedding"], ["head", "norm"]]):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["tokens"] == tiny("llama").greedy(IDS, 5)
        assert found["fetched"] == [*map(str, found["layers"]), *ends]
        assert "lacks 1.safetensors" in found["lacking"] and "other values" in found["different"]
    assert_same_tensors(tmp_path / "quantized", stored_tensors(made.folder))
    load(made.folder, lora={"r": 2}).save(tmp_path / "alone")
    records = [(tmp_path / name / "zoo_base.json").read_text() for name in ("adapter", "alone")]
    assert records[0] == records[1]
