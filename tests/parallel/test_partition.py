"""How heads, columns and layers are divided among ranks."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel.partition import Heads, split, split_columns, split_layers


@given(st.integers(1, 300_000), st.integers(1, 64), st.sampled_from([split, split_columns]))
def test_parts_tile_the_whole_and_are_nearly_even(extra, parts, divide):
    total = parts - 1 + extra
    spans = [divide(total, parts, index) for index in range(parts)]
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), total]
    assert all(spans) and max(map(len, spans)) <= total / parts * 1.07 + 1


@given(st.integers(1, 12), st.integers(1, 9), st.data())
def test_each_query_head_has_one_rank_which_also_holds_its_kv_head(kv, group, data):
    heads = Heads(kv * group, kv, 8)
    tp = data.draw(st.integers(1, heads.query))
    shards = [heads.shard(tp, rank) for rank in range(tp)]
    assert [head for query, _ in shards for head in query] == list(range(heads.query))
    for query, kv_heads in shards:
        local_group = len(query) // len(kv_heads)
        used_kv_heads = [kv_heads[index // local_group] for index in range(len(query))]
        assert used_kv_heads == [head // group for head in query]
    for (_, one), (_, other) in combinations(shards, 2):
        assert one == other or not set(one) & set(other)


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=9), st.integers(0, 90), st.integers(0, 90), st.data()
)
def test_no_other_split_has_a_lower_highest_cost(costs, first, last, data):
    count = len(costs)
    pp = data.draw(st.integers(1, count))

    def highest_cost(ends):
        return max(sum(costs[a:b]) + first * (a == 0) + last * (b == count) for a, b in pairwise(ends))

    stages = split_layers(costs, pp, first, last)
    assert len(stages) == pp and all(stages)
    assert [layer for stage in stages for layer in stage] == list(range(count))
    best = min(highest_cost([0, *cuts, count]) for cuts in combinations(range(1, count), pp - 1))
    assert highest_cost([0, *(stage.stop for stage in stages)]) == best


def test_equal_layers_are_spread_evenly():
    assert sorted(map(len, split_layers([7] * 10, 4))) == [2, 2, 3, 3]


def test_what_cannot_be_split_is_refused_with_the_numbers():
    with pytest.raises(ValueError, match="tp=10 .* 9 attention heads"):
        Heads(9, 3, 64).shard(10, 0)
    with pytest.raises(ValueError, match="pp=6 .* 5 layers"):
        split_layers([1] * 5, 6)
    with pytest.raises(ValueError, match="7 query heads .* 2 KV heads"):
        Heads(7, 2, 64)
