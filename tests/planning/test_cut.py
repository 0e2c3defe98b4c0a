"""The automatic cut, as `zoo.plan` and `zoo plan` show it."""

import json
from itertools import combinations_with_replacement, pairwise

import pytest

import zoo
from parallel.mesh import Layout
from tests.support.command import run_zoo
from tests.support.families import tiny
from zoo.api.plan import PlanOptions, make_planner
from zoo.planning.fit import fitting_cut
from zoo.planning.memories import Hardware, Memory, memories_of
from zoo.planning.memory import CACHE_SHARE
from zoo.planning.step_memory import microbatches_in_flight
from zoo.training.pipeline.order import stage_orders

GB = 10**9
SMOLLM2 = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
# A layer has 0.44 GB, and the embedding and the head 1.05 GB each.
LARGE = {
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}


def plan(tp=1, pp=2, **options):
    return zoo.plan("llama", tp, pp, **{"config": LARGE, "device": "cpu", "kernels": "torch"} | options)


def wanted_bytes(rank):
    return rank.needed_bytes + (rank.cache_bytes or rank.longest_sequence_bytes / CACHE_SHARE)


@pytest.mark.parametrize(
    ("options", "layers"),
    [({}, [16, 14]), ({"trainable": True}, [19, 11]), ({"lora": {"target_modules": "all-linear"}}, [19, 11])],
)
def test_the_head_counts_whole_in_training_and_a_quarter_otherwise(options, layers):
    assert plan(config=SMOLLM2, **options).layers == layers


@pytest.mark.parametrize(
    "options",
    [
        {"memory": [3 * GB, 64 * GB, 64 * GB]},
        {"memory": [64 * GB, 2 * GB, 4 * GB], "cache_bytes": [None, "1GB", "100MB"]},
        {"memory": [4 * GB, 6 * GB, 80 * GB], "device": "cuda"},
        {"memory": [25 * GB, 80 * GB, 30 * GB], "trainable": True},
    ],
    ids=str,
)
def test_no_cut_with_room_to_work_and_to_cache_is_faster(options):
    planner = make_planner(
        PlanOptions("llama", config=LARGE, pp=3, **{"device": "cpu"} | options), Layout(pp=3)
    )
    costs = planner.blueprint.costs(trains="trainable" in options)

    def slowest(layout):
        times = [sum(costs.layers[layer] for layer in layers) for layers in layout.layers]
        return max(*times, times[-1] + costs.last)

    def has_room(layout):
        return all(wanted_bytes(rank) <= rank.memory for rank in planner.plan(layout).ranks)

    stops = [inner for inner in combinations_with_replacement(range(9), 2) if inner[0] < inner[1]]
    cuts = [Layout(pp=3).with_layers(range(*ends) for ends in pairwise([0, *inner, 8])) for inner in stops]
    found = fitting_cut(planner, memories_of(planner.options), is_listed=False)
    assert has_room(found) and slowest(found) == min(map(slowest, filter(has_room, cuts)))
    assert slowest(found) > min(map(slowest, cuts))


def test_a_cpu_gets_only_the_layers_that_the_gpu_cannot_hold():
    assert plan(device=["cuda:0", "cpu"], memory=["80GB", "64GB"]).layers == [8, 0]
    assert plan(pp=3, device=["cpu", "cpu", "cuda"]).layers == [0, 1, 7]
    mixed = plan(device=["cuda:0", "cpu"], memory=["7GB", "64GB"], kernels="auto")
    on_gpu, on_cpu = mixed.layers
    one_more = plan(device=["cuda:0", "cpu"], layers=[on_gpu + 1, on_cpu - 1])
    assert wanted_bytes(mixed.ranks[0]) <= 7 * GB < wanted_bytes(one_more.ranks[0])
    assert [rank.working.libraries > 0 for rank in mixed.ranks] == [True, False]


def test_each_rank_is_planned_with_its_own_devices_packing():
    def sizes(device):
        return [
            rank.weight_bytes
            for rank in zoo.plan(tiny("llama").folder, 1, 2, layers=[1, 2], device=device).ranks
        ]

    assert sizes(["cuda", "cpu"]) == [sizes("cuda")[0], sizes("cpu")[1]] != sizes("cuda")


def test_an_end_gives_up_its_last_layer_only_for_lack_of_memory():
    assert plan(config=LARGE | {"vocab_size": 5_000_000}).layers == [7, 1]
    assert plan(memory=["1.2GB", "64GB"]).layers == [0, 8]
    assert plan(memory=["64GB", "1.2GB"]).layers == [8, 0]


def test_what_is_held_decides_a_refusal_and_the_estimates_do_not():
    held = [rank.held_bytes for rank in plan(layers=[2, 6], device="cuda").ranks]
    assert plan(memory=held, device="cuda").layers == [2, 6]
    with pytest.raises(ValueError, match="no other cut .* together the ranks need 5.6 GB and have 5.6 GB"):
        plan(memory=[held[0] - 1, held[1]], device="cuda")


def test_a_rank_too_small_for_any_work_does_not_cost_the_others_their_room():
    _, middle, _ = plan(pp=3, device="cuda", memory=["1.2GB", "4.5GB", "80GB"]).ranks
    assert middle.layers and wanted_bytes(middle) <= middle.memory


def test_the_one_cut_fits_every_tp_rank_of_every_replica():
    memory = [80 * GB] * 8
    memory[5] = 1_500_000_000  # a rank of the second replica's first stage
    found = plan(2, 2, dp=2, memory=memory)
    assert wanted_bytes(found.ranks[5]) <= memory[5] and found.layers[0] < plan(2, 2, dp=2).layers[0]
    assert found.ranks[1].layers == found.ranks[5].layers


def test_ranks_share_what_the_given_sizes_leave_of_their_hardware():
    options = PlanOptions("llama", config=LARGE, pp=4, device="cpu", memory=[None, None, "5GB", None])
    planner = make_planner(options, Layout(pp=4))
    small, large = Hardware("host", "a", 3_500_000_000), Hardware("host", "b", 64 * GB)
    memories = memories_of(planner.options, [small, small, large, large])
    assert memories == [
        Memory("rank", 5 * GB, [2]),
        Memory("host", small.size, [0, 1]),
        Memory("host", 59 * GB, [3]),
    ]
    ranks = planner.plan(fitting_cut(planner, memories, is_listed=False)).ranks
    assert wanted_bytes(ranks[0]) + wanted_bytes(ranks[1]) <= small.size


@pytest.mark.parametrize("pipeline", ["interleaved", "zero-bubble"])
def test_two_ranges_balance_and_fit_as_one_does(pipeline):
    even = plan(config=SMOLLM2, trainable=True, pipeline=pipeline)
    assert [len(rank.layers) for rank in even.ranks] == [19, 11]
    assert sorted([*even.layers[:3], even.layers[3] + 8]) == [9, 9, 10, 10]  # the head counts as 8 layers
    assert even.ranks[1].layers == (*even.layout.layers[1], *even.layout.layers[3])
    memory = int(wanted_bytes(even.ranks[0]) * 0.6)
    first, _ = plan(config=SMOLLM2, trainable=True, pipeline=pipeline, memory=[memory, "80GB"]).ranks
    assert 0.9 * memory < wanted_bytes(first) <= memory


def test_each_range_has_its_own_copy_of_shared_keys():
    def token_bytes(pp, layers, pipeline="1f1b"):
        ranks = zoo.plan(tiny("gemma4_text").folder, 1, pp, layers=layers, pipeline=pipeline).ranks
        return [rank.token_bytes for rank in ranks]

    apart = token_bytes(4, [2, 1, 1, 1])
    assert token_bytes(2, [2, 1, 1, 1], "interleaved") == [apart[0] + apart[2], apart[1] + apart[3]]


@pytest.mark.parametrize("pipeline", ["1f1b", "interleaved", "zero-bubble"])
@pytest.mark.parametrize("pp", [2, 3, 5])
def test_the_plan_counts_the_microbatches_that_the_schedule_holds(pipeline, pp):
    layout = Layout(pp=pp, pipeline=pipeline)
    freeing = "weights" if pipeline == "zero-bubble" else "backward"
    for stage, order in enumerate(stage_orders(pipeline, pp, 6 * pp)):
        held = dict.fromkeys(layout.range_numbers(stage), 0)
        moments = []
        for action in order:
            held[action.range] += (action.kind == "forward") - (action.kind == freeing)
            moments.append(tuple(held.values()))
        for sizes in (1, 0), (0, 1), (1, 1), (2, 7), (7, 2):

            def peak(moments, sizes=sizes):
                return max(sum(map(int.__mul__, sizes, counts)) for counts in moments)

            assert peak(microbatches_in_flight(layout, stage)) == peak(moments)


def command(*flags):
    return run_zoo("plan", "llama", "--config", json.dumps(LARGE), *flags)


def test_the_command_shows_empty_and_double_ranges_and_each_ranks_memory():
    printed = command("--layers", "0, 8", "--memory", "8GB,64GB", "--device", "cuda:0,cpu")[1]
    first, second = (line for line in printed.splitlines() if line.endswith(("GPU", "CPU")))
    assert first.split()[:2] == ["0", "none"] and first.endswith("8.0 GB GPU")
    assert second.split()[:2] == ["1", "0-7"] and second.endswith("64.0 GB CPU")
    assert "no layers " in printed
    printed = command("--layers", "3,2,2,1", "--pipeline", "interleaved")[1]
    assert "layers 0-2, 5-6 " in printed and "layers 3-4, 7 " in printed


def test_the_json_has_the_cut_and_what_each_rank_has_left():
    flags = ["--layers", "[3,2,3,0]", "--pipeline", "zero-bubble", "--memory", "8GB,64GB", "--json"]
    document = json.loads(command(*flags)[1])
    (layout,) = document["layouts"]
    assert (document["version"], document["memory"], layout["layers"]) == (2, 8 * GB, [3, 2, 3, 0])
    last = layout["ranks"][1]
    assert (last["layers"], last["ranges"]) == (None, [[3, 5], [8, 8]])
    assert last["free_bytes"] == 64 * GB - last["weight_bytes"]


def test_the_command_finds_the_layout_for_unequal_machines():
    flags = ["--memory", "7GB,64GB", "--device", "cuda,cpu", "--json"]
    layouts = json.loads(command(*flags)[1])["layouts"]
    assert [(layout["tp"], layout["pp"]) for layout in layouts] == [(1, 1), (1, 2)]
    assert layouts[1]["layers"] == plan(device=["cuda", "cpu"], memory=["7GB", "64GB"]).layers


def test_a_rank_without_layers_does_not_limit_the_cache():
    found = plan(layers=[0, 8], memory=["1.1GB", "64GB"])
    assert found.cache_tokens() == found.ranks[1].cache_tokens() > 10**6


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--layers", "measured"], "model.plan"),
        (["--layers", "4,x"], "--layers must be numbers of layers"),
        (["--layers", "4,,4"], "--layers must be numbers of layers"),
        (["--layers", "4,4", "--pp", 3], "length of 2, but pp=3 needs 3"),
        (["--memory", "8GB,auto"], "each size with a unit"),
        (["--memory", "8GB,8GB", "--gpus", 4], "memory lists 2 sizes, but the layout has 4 ranks"),
        (["--memory", "8GB,8GB,8GB", "--tp", 2], "listed ranks, 3, is not a multiple of tp=2"),
    ],
)
def test_the_command_refuses_a_wrong_list(flags, cause):
    status, _, complaint = command(*flags)
    assert status == 1 and cause in complaint
