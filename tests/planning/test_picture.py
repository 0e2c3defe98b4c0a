"""The picture of a split shows what the plan says each rank holds."""

import zoo
from zoo.planning.picture import draw_split
from zoo.planning.plan import size_text


def llama(heads, kv_heads, layers):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    return sizes | {"hidden_size": 8 * heads, "head_dim": 8, "intermediate_size": 256, "vocab_size": 64}


def test_each_rank_shows_its_uneven_share():
    plan = zoo.plan("llama", 2, 2, dp=3, config=llama(9, 3, 5))
    lines = draw_split(plan).splitlines()
    cells = [[cell.strip() for cell in line.split("│")[:-1]] for line in lines if "│" in line]
    sizes = [size_text(rank.weight_bytes) for rank in plan.ranks]
    cut = plan.ranks[0].layers.stop
    bars = ["█" * 12 + "·" * 6, "·" * 12 + "█" * 6]
    assert cells == [
        ["embedding", f"rank 0: {sizes[0]}", f"rank 1: {sizes[1]}"],
        [f"layers 0-{cut - 1}", "heads 0-5, KV 0-1", "heads 6-8, KV 2"],
        ["↓", *bars],
        ["↓", f"rank 2: {sizes[2]}", f"rank 3: {sizes[3]}"],
        [f"layers {cut}-4", "heads 0-5, KV 0-1", "heads 6-8, KV 2"],
        ["output", *bars],
    ]
    assert lines[-1].strip() == "× 3 replicas" and len(set(map(len, lines[:-1]))) == 1


def test_a_large_layout_shows_its_corners_within_a_terminal():
    picture = draw_split(zoo.plan("llama", 8, 16, config=llama(32, 8, 32)))
    lines = picture.splitlines()
    assert len(set(map(len, lines))) == 1 and len(lines[0]) <= 100 and len(lines) <= 24
    assert all(f"rank {number}:" in picture for number in (0, 7, 120, 127)) and "…" in picture


def test_the_picture_shows_cp_and_each_ranks_experts():
    plan = zoo.plan("mixtral", 2, 2, cp=3, expert_parallel=6, config=llama(4, 2, 2))
    *grid, context, experts = draw_split(plan).splitlines()
    assert [line.split()[2::3] for line in grid if "experts" in line] == 2 * [["0-1", "2-3"]]
    assert "rank 6:" in grid[6] and len(set(map(len, grid))) == 1
    assert context.strip() == "× 3 that share each sample's tokens"
    assert experts.strip() == "6 ranks of a stage divide a layer's 8 experts"
